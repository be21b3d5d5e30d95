"""Gives batch norm the statistics of the present weights, before they are validated or saved.

Moving averages would lag behind the weights. The sample is the run's first batches, so resuming
stays exact. They must be augmented: the network has learnt to expect their statistics, and black
padding alone changes those enough to add points of error (see benchmarks/batch_norm.py).
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator

import numpy as np

from trainkit.console import note
from trainkit.data.batches import Batch, Step
from trainkit.errors import UserError
from trainkit.nn.layers import Measured
from trainkit.nn.statistics import measure
from trainkit.runtime import tf
from trainkit.training.start import Start

BatchOf = Callable[[Step], Batch]

_FEWEST_IN_A_BATCH = 32
_MOST = 5000


def setter(variable: tf.Variable) -> tuple[tf.Tensor, tf.Operation]:
    """A placeholder, and the op that gives its value to the variable on every local replica."""
    value = tf.placeholder(variable.dtype, variable.shape)
    return value, variable.assign(value, read_value=False)


class FreshStatistics:
    """`layers` are those of a copy of the network on `images`, which normalises by the batch."""

    def __init__(
        self, start: Start, images: tf.Tensor, layers: list[Measured], batch_of: BatchOf
    ) -> None:
        settings, dataset = start.settings, start.dataset
        self._settings, self._available = settings, len(dataset.train.labels)
        self._batch_of = batch_of
        self._images, self._layers, self._last = images, layers, (-1, 0)
        self._setters = dict(setter(variable) for layer in layers for variable in layer.stored)
        # Two batches cost less than one step. Small images give few values each, and cost little.
        self._quick = max(2 * settings.train_batch_size, _FEWEST_IN_A_BATCH)
        self._careful = max(self._quick, 256 if dataset.input_size <= 64 else 64)
        worthwhile = settings.train_steps * settings.train_batch_size // 50
        if start.first.description.first_weights:  # Good weights would show a small sample's noise.
            worthwhile = max(worthwhile, len(dataset.validation.labels))
        self._final = max(min(worthwhile, _MOST), self._careful)
        # In memory, so that a run can still be saved when its photos have gone.
        held = min(self._careful, self._available) if layers else 0
        self._held = list(itertools.islice(self._first_images(), held))

    def refresh(self, session: tf.Session, steps_done: int, *, careful: bool) -> None:
        count = self._careful if careful else self._quick
        if steps_done == self._settings.train_steps:
            try:
                return self._measure(session, steps_done, self._final)
            except UserError as error:
                note(f"Measuring batch norm's statistics on fewer images, because of {error}")
                self._final = count
        self._measure(session, steps_done, count)

    def _measure(self, session: tf.Session, steps_done: int, count: int) -> None:
        if not self._layers or self._last == (steps_done, count):
            return
        total = min(count, self._available)
        size = max(self._settings.train_batch_size, _FEWEST_IN_A_BATCH)
        images = iter(self._held) if total <= len(self._held) else self._first_images()
        parts = np.array_split(np.arange(total), max(total // size, 1))
        batches = (np.stack([next(images) for _ in part]) for part in parts)
        values = measure(session, self._layers, self._images, batches)
        session.run([*self._setters.values()], dict(zip(self._setters, values, strict=True)))
        self._last = steps_done, count

    def _first_images(self) -> Iterator[np.ndarray]:
        for step in itertools.count():
            yield from self._batch_of(Step(self._settings.seed, step, for_statistics=True)).inputs
