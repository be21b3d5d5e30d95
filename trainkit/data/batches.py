"""Training batches. Each depends on the seed and the step alone, so a run can resume anywhere."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TypeVar

import numpy as np

from trainkit.data.dataset import RANDOM_NUMBERS_PER_IMAGE, Images

Key = TypeVar("Key")
Value = TypeVar("Value")

# Separate streams of random numbers.
_ORDER, _AUGMENTATION, _FIRST_FLIP, _VALIDATION = range(4)


class Batch(NamedTuple):
    inputs: np.ndarray
    labels: np.ndarray


@functools.lru_cache(maxsize=4)
def _permutation(seed: int, stream: int, epoch: int, size: int) -> np.ndarray:
    return np.random.default_rng([seed, stream, epoch]).permutation(size)


@dataclasses.dataclass(frozen=True)
class Batches:
    """Cuts an endless series of shuffled epochs into batches."""

    images: Images
    batch_size: int
    seed: int
    alternate_flips: bool = False
    share: slice = dataclasses.field(default_factory=lambda: slice(None))  # This worker's rows.

    def at(self, step: int) -> Batch:
        size = len(self.images.labels)
        epochs, places = np.divmod(step * self.batch_size + np.arange(self.batch_size), size)
        indices = np.concatenate(
            [
                _permutation(self.seed, _ORDER, int(epoch), size)[places[epochs == epoch]]
                for epoch in np.unique(epochs)
            ]
        )
        random = np.random.default_rng([self.seed, _AUGMENTATION, step])
        chance = random.random((self.batch_size, RANDOM_NUMBERS_PER_IMAGE))
        if self.alternate_flips:
            flips = (_permutation(self.seed, _FIRST_FLIP, 0, size)[indices] + epochs) % 2 == 1
        else:
            flips = random.random(self.batch_size) < 0.5
        indices, chance, flips = indices[self.share], chance[self.share], flips[self.share]
        return Batch(self.images.augmented(indices, chance, flips), self.images.labels[indices])


def validation_sample(size: int, batch_size: int, seed: int, step: int) -> np.ndarray:
    return np.random.default_rng([seed, _VALIDATION, step]).permutation(size)[:batch_size]


def prefetched(load: Callable[[Key], Value], keys: Iterable[Key]) -> Iterator[Value]:
    """Like map, but loads the next value while the caller works on this one."""
    with ThreadPoolExecutor(max_workers=1) as pool:
        pending = None
        for key in keys:
            ready, pending = pending, pool.submit(load, key)
            if ready:
                yield ready.result()
        if pending:
            yield pending.result()
