"""A run's folder: its lock, checkpoints, CSV, events and curves."""

import contextlib
import itertools
import json
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import filelock
import numpy as np

from hyper_parameters import UserError, run_folder
from trainkit import checkpoints, plots
from trainkit.events import EventWriter
from trainkit.files import write_atomically
from trainkit.history import History
from trainkit.runtime import tf

TIMED_CHECKPOINTS_KEPT = 2
_SETTINGS_FILE = "settings.json"  # For people to read. It also marks the folder as ours.
_OUTPUTS = ("*.index", "*.ckpt*", "checkpoint", "*_error.csv", "curves.png", _SETTINGS_FILE)


class Run:
    """While it is open, this process alone writes to logs_<version>/."""

    def __init__(self, version: str) -> None:
        self.version = version
        self.folder = Path(run_folder(version))
        self._csv = self.folder / f"{version}_error.csv"
        self._cleanup = contextlib.ExitStack()

    def __enter__(self) -> "Run":
        if self._is_foreign():
            raise UserError(
                f"{self.folder} holds another program's run, which stays as it is.\n"
                f"To start a new run, add --version={self.unused_version()}. To continue that one, "
                f"also add --is_use_ckpt --ckpt_path={self.folder}."
            )
        self.folder.mkdir(exist_ok=True)
        try:
            self._cleanup.enter_context(filelock.FileLock(self.folder / ".lock", timeout=0))
        except filelock.Timeout:
            raise UserError(
                f"Another process is training in {self.folder}. Stop it, or add "
                f"--version={self.unused_version()}."
            ) from None
        self._cleanup.callback(self._remove_if_unused)
        return self

    def __exit__(self, *exception: object) -> None:
        self._cleanup.close()

    def _is_foreign(self) -> bool:
        with contextlib.suppress(OSError, ValueError):
            if "cifar10_train_format" in json.loads((self.folder / _SETTINGS_FILE).read_bytes()):
                return False
        if newest := self.newest_checkpoint():
            return not checkpoints.read_description(newest)
        return any(any(self.folder.glob(pattern)) for pattern in _OUTPUTS)

    def _remove_if_unused(self) -> None:
        if [path.name for path in self.folder.iterdir()] == [".lock"]:
            with contextlib.suppress(OSError):
                (self.folder / ".lock").unlink()
                self.folder.rmdir()

    def unused_version(self) -> str:
        names = (f"{self.version}_{number}" for number in itertools.count(2))
        return next(name for name in names if not Path(run_folder(name)).exists())

    def newest_checkpoint(self) -> Path | None:
        return next(reversed(checkpoints.in_folder(self.folder)), None)

    def begin(
        self, step: int, description: dict[str, Any], history: History, graph: tf.Graph
    ) -> None:
        """Takes the CSV and the events back to the checkpoint that training starts from."""
        self._description, self._history = description, history
        readable = {"cifar10_train_format": checkpoints.FORMAT_VERSION, **description["settings"]}
        write_atomically(self.folder / _SETTINGS_FILE, json.dumps(readable, indent=2).encode())
        write_atomically(self._csv, history.csv().encode())
        self._events = EventWriter(self.folder, step, graph)
        self._cleanup.callback(self._events.close)
        self._saved_at = self._drawn_at = time.monotonic()

    def record(self, step: int, scalars: Mapping[str, float], summaries: bytes) -> None:
        """Writes the history's last row, and the summaries that go with it."""
        with self._csv.open("a") as file:
            file.write(self._history.csv_line(len(self._history.rows) - 1))
        self._events.add(step, scalars, summaries)
        if time.monotonic() - self._drawn_at > 60:  # Drawing costs as much as a few steps.
            self.draw_curves()

    def draw_curves(self) -> None:
        picture = plots.curves(self._history.rows, self._description["title"])
        write_atomically(self.folder / "curves.png", picture)
        self._drawn_at = time.monotonic()

    def seconds_since_save(self) -> float:
        return time.monotonic() - self._saved_at

    def save(self, step: int, variables: checkpoints.Arrays, *, timed: bool) -> Path:
        """Writes the checkpoint that follows the update of `step`, and prunes timed ones."""
        if broken := [name for name, array in variables.items() if not np.isfinite(array).all()]:
            raise diverged(f"{broken[0]} is not finite after step {step}")
        prefix = self.folder / f"model.ckpt-{step}"
        counter = {checkpoints.NEXT_STEP: np.array(step + 1, np.int32)}
        # With the name stored, a copy that a user makes under another name is not ours to prune.
        description = {**self._description, "timed": prefix.name if timed else ""}
        checkpoints.write(prefix, variables | counter | self._history.arrays(), description)
        # For tf.train.latest_checkpoint and TensorBoard. Relative, so that the folder can move.
        state = f'model_checkpoint_path: "{prefix.name}"\n'
        write_atomically(self.folder / "checkpoint", state.encode())
        prunable = [old for old in checkpoints.in_folder(self.folder) if self._is_timed(old)]
        for old in prunable[:-TIMED_CHECKPOINTS_KEPT]:
            checkpoints.remove(old)
        self._saved_at = time.monotonic()
        return prefix

    def _is_timed(self, prefix: Path) -> bool:
        try:
            description = checkpoints.read_description(prefix)
        except UserError:
            return False
        same_run = description.get("run_id") == self._description["run_id"]
        return same_run and description["timed"] == prefix.name


def diverged(cause: str) -> UserError:
    return UserError(
        f"Training diverged: {cause}. The checkpoints so far are kept.\n"
        "Try a lower --init_lr, with --is_use_ckpt or a new --version."
    )
