"""A run: its folder, its lock, and what training saves and reports there."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import json
import math
import os
import re
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import filelock
import numpy as np

from trainkit.console import note
from trainkit.data.dataset import Dataset
from trainkit.errors import Damaged, UserError, WorkerLost
from trainkit.files import write_atomically
from trainkit.metrics import Score
from trainkit.runs import record, reports, tensor_files
from trainkit.runs.checkpoint import NEXT_STEP, Checkpoint
from trainkit.runs.history import History
from trainkit.runs.progress import Progress
from trainkit.runs.signals import Stopped
from trainkit.runtime import tf

MILESTONE_STEPS = 10_000
TIMED_CHECKPOINTS_KEPT = 2
SAVES_IN_A_RUN = 12  # So that even kill -9, in the middle of a save, costs less than a tenth.
SECONDS_NOT_WORTH_A_SAVE = 5
_STATE_FILE = "checkpoint"  # Names the newest, for tf.train.latest_checkpoint and TensorBoard.


class Diverged(UserError):
    def __init__(self, cause: str) -> None:
        super().__init__(
            f"Training diverged: {cause}. Any checkpoints so far are kept.\n"
            "Try a lower --init_lr, with --is_use_ckpt or a new --version."
        )


def folder_of(version: str) -> Path:
    return Path(f"logs_{version}")


class Run:
    """Among workers, only the chief `writes`. The others keep the history and show progress."""

    def __init__(self, version: str, *, writes: bool) -> None:
        self.version, self.folder, self._writes = version, folder_of(version), writes
        self._damaged: list[Path] = []
        self._cleanup, self._opened_at = contextlib.ExitStack(), time.monotonic()

    def __enter__(self) -> Run:
        """Makes sure that this process alone writes to the folder."""
        if not self._writes:
            return self
        if self._is_foreign():
            raise UserError(
                f"{self.folder} holds another program's run, which stays as it is.\n"
                f"To start a new run, add --version={self.unused_version()}. To continue that one, "
                f"also add --is_use_ckpt --ckpt_path={self.folder}."
            )
        self._lock()
        self._cleanup.callback(self._remove_if_unused)
        return self

    def _lock(self) -> None:
        self.folder.mkdir(exist_ok=True)
        try:
            self._cleanup.enter_context(filelock.FileLock(self.folder / ".lock", timeout=0))
        except filelock.Timeout:
            raise UserError(
                f"Another process is training in {self.folder}. Stop it, or add "
                f"--version={self.unused_version()}."
            ) from None
        self._lock_file = (self.folder / ".lock").stat()

    def _is_ours(self, folder: Path) -> bool:
        try:
            return os.path.samestat((folder / ".lock").stat(), self._lock_file)
        except OSError:
            return False

    def _follow_folder(self) -> None:
        """It may have been renamed or removed meanwhile, and another run may have its name."""
        if self._is_ours(self.folder):
            return
        old, renamed = self.folder, next(filter(self._is_ours, Path().iterdir()), None)
        self.folder = renamed or (folder_of(self.unused_version()) if old.exists() else old)
        self._reports.folder = self.folder
        if not renamed:
            self._lock()
            self._reports.begin()
        note(f"{old} has been moved or removed. This run goes on in {self.folder}.")

    def __exit__(self, *exception: object) -> None:
        self._cleanup.close()

    def _is_foreign(self) -> bool:
        with contextlib.suppress(OSError, ValueError):
            settings = json.loads((self.folder / reports.SETTINGS_FILE).read_bytes())
            if "cifar10_train_format" in settings:
                return False
        for prefix in reversed(tensor_files.in_folder(self.folder)):
            with contextlib.suppress(Damaged):
                return not tensor_files.read_description(prefix)
        outputs = ("*.index", "*.ckpt*", _STATE_FILE, *reports.PATTERNS)
        return any(any(self.folder.glob(pattern)) for pattern in outputs)

    def _remove_if_unused(self) -> None:
        with contextlib.suppress(OSError):
            if [path.name for path in self.folder.iterdir()] == [".lock"]:
                (self.folder / ".lock").unlink()
                self.folder.rmdir()

    def unused_version(self) -> str:
        names = (f"{self.version}_{number}" for number in itertools.count(2))
        return next(name for name in names if not folder_of(name).exists())

    def newest_checkpoint(self, load: Callable[[Path], Checkpoint]) -> Checkpoint | None:
        """Passes over damaged ones. If there is none, the folder must hold no run's history."""
        for prefix in reversed(tensor_files.in_folder(self.folder)):
            try:
                return load(prefix)
            except Damaged as error:
                note(f"{error}\nIt is kept. Trying the checkpoint before it.")
                self._damaged.append(prefix)
        tables = (csv.read_bytes() for csv in self.folder.glob("*_error.csv"))
        if self._damaged or self._last_saved() > 0 or any(t.count(b"\n") > 2 for t in tables):
            raise UserError(
                f"{self.folder} holds the history of a run, which stays as it is, but no usable "
                f"checkpoint.\nPut its checkpoints back, or add --version={self.unused_version()}."
            )
        return None

    def _last_saved(self) -> int:
        """The steps that the newest checkpoint had had, even if it has gone."""
        state = self.folder / _STATE_FILE
        found = state.is_file() and re.search(rb'-(\d+)"', state.read_bytes())
        return int(found[1]) + 1 if found else 0

    def begin(
        self, first: Checkpoint, data: Dataset, work_from: Callable[[int], float], graph: tf.Graph
    ) -> None:
        """`work_from` gives the cost of the steps from a given one on."""
        self._settings, self._work_from = first.settings, work_from
        self._steps_done = self._steps_saved = first.next_step
        self._saved_at = time.monotonic()
        self._history = History(first.state, first.settings["train_ema_decay"])
        title = f"{first.description.network().title} on {data.short_title}"
        csv = self.folder / f"{self.version}_error.csv"
        self._reports = reports.Reports(
            csv, title, self._history, first, graph, data.validation_name
        )
        if self._writes:
            if self._last_saved() > first.next_step:
                archive = reports.pack_away(self.folder)
                note(f"Some saved steps will run again. Their reports are kept in {archive}.")
            for prefix in self._damaged:
                tensor_files.set_aside(prefix)
            self._reports.begin()
            self._cleanup.callback(self._close_reports)
        steps = range(first.next_step, first.settings["train_steps"])
        batch_size = first.settings["train_batch_size"]
        self._progress = Progress(steps, batch_size, work_from, data.validation_name)
        self._cleanup.callback(self._progress.close)

    def _close_reports(self) -> None:
        if self._is_ours(self.folder):
            self._reports.close()

    def add_step(self, step: int, loss: float, error: float) -> None:
        if not math.isfinite(loss):
            raise Diverged(f"the loss is {loss} at step {step}")
        self._history.add_step(step, loss, error)
        self._steps_done = step + 1
        self._progress.step_done(step)

    def report(self, step: int, score: Score, more: Mapping[str, float], summaries: bytes) -> None:
        """Writes a validation beside the latest step's loss and error."""
        closing = step == self._settings["train_steps"]
        if closing and not math.isfinite(score.loss):
            raise Diverged(f"the validation loss is {score.loss} after the last step")
        if self._writes:
            self._follow_folder()
        scalars = {**self._history.add_row(step, score, closing=closing), **more}
        self._progress.report(step, scalars)
        if self._writes:
            self._reports.add(step, scalars, summaries)
            if not closing:  # The last picture waits for the last checkpoint.
                self._reports.draw()

    def is_save_due(self) -> bool:
        seconds = time.monotonic() - self._saved_at
        at_stake = self._work_from(self._steps_saved) - self._work_from(self._steps_done)
        is_much = (
            at_stake >= self._work_from(0) / SAVES_IN_A_RUN and seconds > SECONDS_NOT_WORTH_A_SAVE
        )
        is_time = seconds >= self._settings["checkpoint_secs"]
        return self._writes and (is_much or is_time or self._is_milestone())

    def _is_milestone(self) -> bool:
        is_end = self._steps_done == self._settings["train_steps"]
        return is_end or (self._steps_done - 1) % MILESTONE_STEPS == 0

    def save(self, now: Checkpoint) -> Checkpoint:
        """Writes the checkpoint that follows the latest step, and prunes those that were timed."""
        step, arrays = self._steps_done - 1, now.weights | now.state
        if broken := [name for name, array in arrays.items() if not np.isfinite(array).all()]:
            raise Diverged(f"{broken[0]} is not finite after step {step}")
        if self._writes:
            self._follow_folder()
        prefix = self.folder / f"model.ckpt-{step}"
        timed = "" if self._is_milestone() else prefix.name
        if (seconds := now.description.seconds) is not None:
            seconds = round(seconds + time.monotonic() - self._opened_at, 1)
        saved = dataclasses.replace(
            now.described(timed=timed, seconds=seconds),
            source=str(prefix),
            state=now.state | {NEXT_STEP: np.array(step + 1, np.int32)} | self._history.arrays(),
        )
        if self._writes:
            saved.write(prefix)
            with self._reports.attempt(_STATE_FILE):
                state = f'model_checkpoint_path: "{prefix.name}"\n'  # Relative: folders move.
                write_atomically(self.folder / _STATE_FILE, state.encode())
                self._prune(now.description.run_id)
            with self._reports.attempt(record.FILE):
                write_atomically(self.folder / record.FILE, record.Record.of(saved).to_json())
            self._reports.draw(now=step > 0 and not (self.folder / "curves.png").exists())
        self._steps_saved, self._saved_at = step + 1, time.monotonic()
        return saved

    @contextlib.contextmanager
    def saved_if_cut_short(self, checkpoint: Callable[[], Checkpoint]) -> Iterator[None]:
        """Whatever ends training inside this block, its last good step is saved first."""
        try:
            yield
        except (Diverged, WorkerLost):
            raise
        except BaseException as cause:
            try:
                is_unsaved = self._writes and self._steps_done > self._steps_saved
                # If the two counts differ, an update was cut off from its record.
                if is_unsaved and (now := checkpoint()).next_step == self._steps_done:
                    self.save(now)
            except (UserError, OSError) as error:
                if isinstance(cause, Stopped):
                    raise
                if str(error) != str(cause):
                    note(str(error))
            if self._writes and self._steps_saved:
                is_all = self._steps_saved == self._steps_done
                lead = "Saved" if is_all else "The later steps are lost. The last save was"
                step = self._steps_saved - 1
                moved = self.folder != folder_of(self.version)
                how = f", with --version={self.folder.name.removeprefix('logs_')}," * moved
                note(f"{lead} after step {step:,}. The same command{how} continues the run.")
            raise

    def _prune(self, run_id: str) -> None:
        timed = []
        for prefix in tensor_files.in_folder(self.folder):
            with contextlib.suppress(Damaged):
                stored = tensor_files.read_description(prefix)
                if (stored.get("run_id"), stored.get("timed")) == (run_id, prefix.name):
                    timed.append(prefix)
        for prefix in timed[:-TIMED_CHECKPOINTS_KEPT]:
            tensor_files.remove(prefix)
