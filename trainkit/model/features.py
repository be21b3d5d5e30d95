"""Passes images through a body that does not learn, once, and keeps what comes out."""

import hashlib
import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from trainkit.console import progress
from trainkit.data.batches import index_batches, prefetched
from trainkit.data.cache import FeatureCache
from trainkit.data.dataset import Images
from trainkit.data.folder import Photos
from trainkit.model.classifier import Classifier
from trainkit.nn import behaviour, layers
from trainkit.nn.weights import BODY
from trainkit.runs.checkpoint import Checkpoint
from trainkit.runtime import tf

_PIXELS_IN_A_BATCH = 8 * 299**2  # Larger batches fall out of the processor's cache.
_PREPARATION = 1  # Raise it when a change in decoding would alter the features.


class FrozenBody:
    """Gives each image a row: the averages of all `stages`, or without any the head's input.

    A network that ends early gives the start of the same row, so the two share a `key`.
    """

    def __init__(
        self, classifier: Classifier, checkpoint: Checkpoint, cache: FeatureCache, pooled: bool
    ) -> None:
        self._classifier, self._cache, outputs = classifier, cache, classifier.outputs
        self.stages = classifier.network.end_points_by_grid(outputs.end_points) if pooled else []
        names = [name for stage in self.stages for name in stage]
        widths = [outputs.end_points[name].shape[-1] for name in names]
        ends = itertools.accumulate(widths)
        self._columns = {
            n: range(end - w, end) for n, w, end in zip(names, widths, ends, strict=True)
        }
        with classifier.graph.as_default():
            rows = (
                layers.pooled([outputs.end_points[n] for n in names])
                if pooled
                else outputs.features
            )
            self.width = math.prod(rows.shape[1:])
            self._rows = tf.reshape(rows, [-1, self.width])
        self.key = checkpoint.description.features_key or self._key(checkpoint)
        self.computed, self._held = 0, dict[str, np.ndarray]()

    def _key(self, checkpoint: Checkpoint) -> str:
        """The weights, and the row of a fixed image, which shows any edit of the network."""
        probe = self._run(behaviour.fixed_images(checkpoint.description.input_size, 1))
        digest = hashlib.sha256(probe.tobytes())
        for _, array in sorted(checkpoint.part(BODY).items()):
            digest.update(array.tobytes())
        return digest.hexdigest()[:24]

    def _run(self, pixels: np.ndarray) -> np.ndarray:
        return np.asarray(
            self._classifier.session.run(self._rows, {self._classifier.images: pixels})
        )

    def columns(self, names: Sequence[str]) -> np.ndarray:
        return np.concatenate([self._columns[n] for n in names]) if names else np.arange(self.width)

    def first_block_from(self, end_point: str) -> int:
        """The index of the first block whose output depends on that end point's weights."""
        order = list(self._classifier.outputs.end_points)
        earlier = order[: order.index(end_point)] if end_point in order else []
        return min(sum(name in earlier for name in self._columns), len(self._columns) - 1)

    def _keys(self, images: Images, indices: np.ndarray) -> list[str]:
        if isinstance(images, Photos):
            return [f"{self.key} {_PREPARATION} {images.fit} {images.digests[i]}" for i in indices]
        return [
            f"{self.key} {hashlib.sha256(x.tobytes()).hexdigest()}" for x in images.plain(indices)
        ]

    def rows(
        self, images: Images, indices: np.ndarray, *, hold: bool
    ) -> Iterator[tuple[int, np.ndarray]]:
        """Yields each index with its row, in any order. With `hold`, rows also stay in memory."""
        missing: dict[int, str] = {}
        for batch in index_batches(indices, 256):
            keys = self._keys(images, batch)
            found = self._cache.get([key for key in keys if key not in self._held]) | self._held
            for index, key in zip(batch.tolist(), keys, strict=True):
                if len(found.get(key, ())) >= self.width:
                    yield index, found[key]
                else:
                    missing[index] = key

        size = min(max(_PIXELS_IN_A_BATCH // self._classifier.network.image_size**2, 1), 256)
        batches = index_batches(np.array(list(missing), int), size)
        with progress(total=len(missing), desc="Features", unit=" images", delay=1) as bar:
            for batch, pixels in zip(batches, prefetched(images.plain, batches), strict=True):
                rows = dict(zip(batch.tolist(), self._run(pixels), strict=True))
                by_key = {missing[index]: row for index, row in rows.items()}
                self._cache.put(by_key)
                self._held |= by_key if hold else {}
                self.computed += len(rows)
                bar.update(len(rows))
                yield from rows.items()
