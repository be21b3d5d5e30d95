"""TensorBoard's event files, written so that a resumed run shows no step twice."""

from __future__ import annotations

import contextlib
import time
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path

from trainkit.files import publish
from trainkit.runtime import tf

_SUFFIX = ".cifar10-train"  # Marks the files that are ours to trim.


class EventWriter:
    """Unlike tf.summary.FileWriter, it has written an event by the time that it returns."""

    def __init__(self, folder: Path, first_step: int, graph: tf.Graph) -> None:
        for path in folder.glob(f"events.out.tfevents.*{_SUFFIX}"):
            _trim(path, first_step)
        name = f"events.out.tfevents.{time.time():.6f}.{uuid.uuid4().hex[:6]}{_SUFFIX}"
        self._file = tf.io.TFRecordWriter(str(folder / name))
        self._write(file_version="brain.Event:2")
        for _ in range(2):  # An open TensorBoard forgets later steps only on its second START.
            self._write(step=first_step, session_log=tf.SessionLog(status=tf.SessionLog.START))
        if first_step == 0 or len(list(folder.glob(f"events.*{_SUFFIX}"))) == 1:
            self._write(graph_def=graph.as_graph_def().SerializeToString())

    def _write(self, **fields: object) -> None:
        self._file.write(tf.Event(wall_time=time.time(), **fields).SerializeToString())
        self._file.flush()

    def add(self, step: int, scalars: Mapping[str, float], summaries: bytes = b"") -> None:
        others = [v for v in tf.Summary.FromString(summaries).value if v.tag not in scalars]
        summary = tf.Summary(value=others)
        for tag, value in scalars.items():
            summary.value.add(tag=tag, simple_value=value)
        self._write(step=step, summary=summary)

    def close(self) -> None:
        with contextlib.suppress(tf.errors.OpError):  # A failed write has been reported already.
            self._file.close()


def _records(path: Path) -> Iterator[bytes]:
    with contextlib.suppress(tf.errors.DataLossError):  # A kill can cut the last record short.
        yield from tf.io.tf_record_iterator(str(path))


def _trim(path: Path, first_step: int) -> None:
    """Drops the steps that came after the checkpoint, and that will now be run again."""
    if first_step == 0:
        path.unlink()
    elif any(tf.Event.FromString(record).step >= first_step for record in _records(path)):
        partial = path.with_name(".trimming")
        with tf.io.TFRecordWriter(str(partial)) as file:
            for record in _records(path):
                if tf.Event.FromString(record).step < first_step:
                    file.write(record)
        publish(partial, path)
