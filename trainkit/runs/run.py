"""A run: its folder, its lock, and all that training writes and reports."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import json
import math
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np

from trainkit import plots
from trainkit.data.dataset import Dataset
from trainkit.errors import UserError
from trainkit.files import write_atomically
from trainkit.metrics import Score
from trainkit.runs import tensor_files
from trainkit.runs.checkpoint import FORMAT_VERSION, NEXT_STEP, PRIVATE_FILE, Checkpoint
from trainkit.runs.events import EventWriter
from trainkit.runs.history import History
from trainkit.runs.progress import Progress
from trainkit.runtime import tf

MILESTONE_STEPS = 10_000
TIMED_CHECKPOINTS_KEPT = 2
_SETTINGS_FILE = "settings.json"  # For people to read. It also marks the folder as ours.
_OUTPUTS = ("*.index", "*.ckpt*", "checkpoint", "*_error.csv", "curves.png", _SETTINGS_FILE)


def folder_of(version: str) -> Path:
    return Path(f"logs_{version}")


class Run:
    """Among workers, only the chief `writes`. The others keep the history and show progress."""

    def __init__(self, version: str, *, writes: bool) -> None:
        self.version, self.folder, self._writes = version, folder_of(version), writes
        self._csv = self.folder / f"{version}_error.csv"
        self._cleanup = contextlib.ExitStack()

    def __enter__(self) -> Run:
        """Makes sure that this process alone writes to the folder."""
        import filelock  # Here, because it would double the time of --help.

        if not self._writes:
            return self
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
            return not tensor_files.read_description(newest)
        return any(any(self.folder.glob(pattern)) for pattern in _OUTPUTS)

    def _remove_if_unused(self) -> None:
        if [path.name for path in self.folder.iterdir()] == [".lock"]:
            with contextlib.suppress(OSError):
                (self.folder / ".lock").unlink()
                self.folder.rmdir()

    def unused_version(self) -> str:
        names = (f"{self.version}_{number}" for number in itertools.count(2))
        return next(name for name in names if not folder_of(name).exists())

    def newest_checkpoint(self) -> Path | None:
        return next(reversed(tensor_files.in_folder(self.folder)), None)

    def begin(
        self, first: Checkpoint, data: Dataset, work_from: Callable[[int], float], graph: tf.Graph
    ) -> None:
        """Takes the CSV and the events back to the checkpoint that training starts from."""
        self._settings = first.settings
        self._title = f"{first.description.network().title} on {data.title}"
        steps, size = (
            range(first.next_step, first.settings["train_steps"]),
            first.settings["train_batch_size"],
        )
        self._progress = Progress(steps, size, work_from, data.validation_name)
        self._history = History(first.state, first.settings["train_ema_decay"])
        self._saved_at = self._drawn_at = time.monotonic()
        self._cleanup.callback(self._progress.close)
        if not self._writes:
            return
        readable = {"cifar10_train_format": FORMAT_VERSION, **first.settings}
        write_atomically(self.folder / _SETTINGS_FILE, json.dumps(readable, indent=2).encode())
        write_atomically(
            self.folder / PRIVATE_FILE, first.private.to_json(first.description.run_id)
        )
        write_atomically(self._csv, self._history.csv().encode())
        self._events = EventWriter(self.folder, first.next_step, graph)
        self._cleanup.callback(self._events.close)

    def add_step(self, step: int, loss: float, error: float) -> None:
        if not math.isfinite(loss):
            raise _diverged(f"the loss is {loss} at step {step}")
        self._loss, self._error = loss, error
        self._history.add_step(step, loss, error)
        self._progress.step_done(step)

    def report(self, step: int, score: Score, more: Mapping[str, float], summaries: bytes) -> None:
        """Writes a validation beside the latest step's loss and error."""
        closing = step == self._settings["train_steps"]
        if closing and not math.isfinite(score.loss):
            raise _diverged(f"the validation loss is {score.loss} after the last step")
        scalars = {
            **self._history.add_row(step, self._error, score.loss, score.error, closing=closing),
            **more,
            "train_loss": self._loss,
            "train_top1_error": self._error,
            "val_loss": score.loss,
            "val_top1_error": score.error,
            **({"full_validation_error": score.error} if score.is_full else {}),
        }
        self._progress.report(step, scalars)
        if not self._writes:
            return
        with self._csv.open("a") as file:
            file.write(self._history.csv_line(len(self._history.rows) - 1))
        self._events.add(step, scalars, summaries)
        if closing or time.monotonic() - self._drawn_at > 60:  # Drawing costs a few steps' time.
            picture = plots.curves(self._history.rows, self._title)
            write_atomically(self.folder / "curves.png", picture)
            self._drawn_at = time.monotonic()

    def is_save_due(self, step: int) -> bool:
        is_time = time.monotonic() - self._saved_at >= self._settings["checkpoint_secs"]
        return self._writes and (is_time or step % MILESTONE_STEPS == 0)

    def save(self, step: int, now: Checkpoint, *, keep: bool = False) -> Checkpoint:
        """Writes the checkpoint that follows the update of `step`, and prunes timed ones."""
        arrays = now.weights | now.state
        if broken := [name for name, array in arrays.items() if not np.isfinite(array).all()]:
            raise _diverged(f"{broken[0]} is not finite after step {step}")
        prefix = self.folder / f"model.ckpt-{step}"
        timed = "" if keep or step % MILESTONE_STEPS == 0 else prefix.name
        saved = dataclasses.replace(
            now,
            source=str(prefix),
            description=dataclasses.replace(now.description, timed=timed),
            state=now.state | {NEXT_STEP: np.array(step + 1, np.int32)} | self._history.arrays(),
        )
        if self._writes:
            saved.write(prefix)
            # For tf.train.latest_checkpoint and TensorBoard. Relative, so that the folder can move.
            state = f'model_checkpoint_path: "{prefix.name}"\n'
            write_atomically(self.folder / "checkpoint", state.encode())
            self._prune(now.description.run_id)
        self._saved_at = time.monotonic()
        return saved

    def _prune(self, run_id: str) -> None:
        timed = []
        for prefix in tensor_files.in_folder(self.folder):
            with contextlib.suppress(UserError):
                stored = tensor_files.read_description(prefix)
                if (stored.get("run_id"), stored.get("timed")) == (run_id, prefix.name):
                    timed.append(prefix)
        for prefix in timed[:-TIMED_CHECKPOINTS_KEPT]:
            tensor_files.remove(prefix)


def _diverged(cause: str) -> UserError:
    return UserError(
        f"Training diverged: {cause}. The checkpoints so far are kept.\n"
        "Try a lower --init_lr, with --is_use_ckpt or a new --version."
    )
