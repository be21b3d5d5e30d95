"""The files that show how a run went. None of them is worth ending the run for."""

from __future__ import annotations

import contextlib
import itertools
import json
import time
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path

from trainkit import plots
from trainkit.console import note
from trainkit.files import write_atomically
from trainkit.runs import record
from trainkit.runs.checkpoint import FORMAT_VERSION, PRIVATE_FILE, Checkpoint
from trainkit.runs.events import EventWriter
from trainkit.runs.history import History
from trainkit.runtime import tf

SETTINGS_FILE = "settings.json"  # For people to read. It also marks the folder as ours.
PATTERNS = ("*_error.csv", "curves.png", SETTINGS_FILE, PRIVATE_FILE, record.FILE)
_SECONDS_BETWEEN_PICTURES = 60  # Drawing costs as much as a few steps.


class Reports:
    def __init__(
        self, csv: Path, title: str, history: History, first: Checkpoint, graph: tf.Graph, part: str
    ) -> None:
        self.folder, self._csv_name, self._title = csv.parent, csv.name, title
        self._history, self._first, self._graph, self._part = history, first, graph, part
        self._failing: set[str] = set()
        self._events: EventWriter | None = None
        self._drawn_at, self._rows_drawn = time.monotonic(), 0

    @property
    def _csv(self) -> Path:
        return self.folder / self._csv_name

    @contextlib.contextmanager
    def attempt(self, name: str) -> Iterator[None]:
        try:
            yield
            self._failing.discard(name)
        except Exception as error:
            if name not in self._failing:
                cause = getattr(error, "strerror", None) or str(error).strip().split("\n")[0]
                note(f"Could not write {name} in {self.folder}: {cause}. Training is not affected.")
            self._failing.add(name)

    def begin(self) -> None:
        """Takes the CSV and the events back to the checkpoint that training starts from."""
        first = self._first
        readable = {"cifar10_train_format": FORMAT_VERSION, **first.settings}
        for name, content in {
            SETTINGS_FILE: json.dumps(readable, indent=2).encode(),
            PRIVATE_FILE: first.private.to_json(first.description.run_id),
        }.items():
            with self.attempt(name):
                write_atomically(self.folder / name, content)
        self._rewrite_csv()
        with self.attempt("the events"):
            self._events = EventWriter(self.folder, first.next_step, self._graph)

    def _rewrite_csv(self) -> None:
        with self.attempt(self._csv_name):
            write_atomically(self._csv, self._history.csv().encode())

    def add(self, step: int, scalars: Mapping[str, float], summaries: bytes) -> None:
        """Writes the history's last row, and the summaries that go with it."""
        if self._csv_name in self._failing or not self._csv.exists():
            self._rewrite_csv()
        else:
            with self.attempt(self._csv_name), self._csv.open("a") as file:
                file.write(self._history.csv_line(len(self._history.rows) - 1))
        if self._events:
            with self.attempt("the events"):
                self._events.add(step, scalars, summaries)

    def draw(self, *, now: bool = False) -> None:
        is_due = now or time.monotonic() - self._drawn_at > _SECONDS_BETWEEN_PICTURES
        if is_due and len(self._history.rows) > self._rows_drawn:
            with self.attempt("curves.png"):
                picture = plots.curves(
                    [(p.step, p.train_error, p.error) for p in self._history.curve],
                    self._title,
                    self._part,
                )
                write_atomically(self.folder / "curves.png", picture)
                self._rows_drawn = len(self._history.rows)
            self._drawn_at = time.monotonic()

    def close(self) -> None:
        if self._csv_name in self._failing:
            self._rewrite_csv()
        self.draw(now=True)
        if self._events:
            self._events.close()


def pack_away(folder: Path) -> Path:
    """Keeps a copy of the reports, in a form that TensorBoard does not show."""
    paths = (folder / f"earlier_reports_{number}.zip" for number in itertools.count(1))
    path = next(path for path in paths if not path.exists())
    with zipfile.ZipFile(path, "x", zipfile.ZIP_DEFLATED) as archive:
        for pattern in (*PATTERNS, "events.*"):
            for file in folder.glob(pattern):
                archive.write(file, file.name)
    return path
