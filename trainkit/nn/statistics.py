"""Measures batch norm's statistics for the weights as they are."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from trainkit.nn.layers import Measured
from trainkit.runtime import tf


def measure(
    session: tf.Session, layers: list[Measured], images: tf.Tensor, batches: Iterable[np.ndarray]
) -> list[np.ndarray]:
    """Returns each layer's mean and variance over all the batches, in one flat list."""
    fetches = [(layer.mean, layer.variance) for layer in layers]
    totals, count = [np.zeros((3, *layer.mean.shape)) for layer in layers], 0
    for batch in batches:
        count += len(batch)
        for total, moments in zip(totals, session.run(fetches, {images: batch}), strict=True):
            mean, variance = np.array(moments, np.float64)
            total += len(batch) * np.array([mean, mean**2, variance])
    values = []
    for mean, square, variance in (total / count for total in totals):
        # The spread within the batches, plus that between them.
        values += [mean, variance + np.maximum(square - mean**2, 0)]
    return [value.astype(np.float32) for value in values]
