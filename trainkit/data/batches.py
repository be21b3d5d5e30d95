"""The chance in a batch. It depends on the seed and the step alone, so a run resumes anywhere."""

import contextlib
import contextvars
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TypeVar

import numpy as np

from trainkit.data.dataset import Images
from trainkit.data.skipping import Choice, Skipping
from trainkit.nn.randomness import numpy_seeded

Key = TypeVar("Key")
Value = TypeVar("Value")

# Separate streams of random numbers.
_ORDER, _AUGMENTATION, _FIRST_FLIP, _VALIDATION, _EDITS, _STATISTICS, _CUTOUT, _MIXUP = range(8)


class Batch(NamedTuple):
    inputs: np.ndarray
    labels: np.ndarray
    partners: np.ndarray | None = None  # With mixup: the labels of the images that were blended in.
    share: float = 1  # The part of each image that is its own.
    choice: Choice | None = None  # With --skip_learnt.


@dataclasses.dataclass
class Step:
    """Crops and flips are drawn for the whole batch, so that they do not depend on the workers."""

    seed: int
    number: int
    worker: int = 0
    workers: int = 1
    skipping: Skipping | None = None
    for_statistics: bool = False
    alternate_flips: bool = False
    choice: Choice | None = None
    crops: list[np.ndarray] = dataclasses.field(default_factory=list)
    flips: list[bool] = dataclasses.field(default_factory=list)
    cutouts: list[np.ndarray] = dataclasses.field(default_factory=list)

    @contextlib.contextmanager
    def drawing(self) -> Iterator[None]:
        """Inside, the functions below and np.random give this step's numbers."""
        token = _STEP.set(self)
        try:
            with numpy_seeded(self.seed, _EDITS, self.number, self.worker):
                yield
        finally:
            _STEP.reset(token)


_STEP: contextvars.ContextVar[Step | None] = contextvars.ContextVar("step", default=None)


@functools.lru_cache(maxsize=4)
def _permutation(seed: int, stream: int, epoch: int, size: int) -> np.ndarray:
    return np.random.default_rng([seed, stream, epoch]).permutation(size)


def rows(size: int, count: int) -> np.ndarray:
    """This step's `count` of `size` images, from an endless series of shuffled epochs."""
    if (step := _STEP.get()) is None:
        return np.random.permutation(size)[:count]
    whole = count * step.workers
    skipping = step.skipping if step.skipping and len(step.skipping.confidence) == size else None
    offered = skipping.offer_size(whole) if skipping else whole
    epochs, places = np.divmod(step.number * offered + np.arange(offered), size)
    indices = np.concatenate(
        [
            _permutation(step.seed, _ORDER, int(epoch), size)[places[epochs == epoch]]
            for epoch in np.unique(epochs)
        ]
    )
    if skipping:
        chosen = skipping.least_learnt(indices, whole)
        step.choice = Choice(indices, indices[chosen])
        indices, epochs = indices[chosen], epochs[chosen]
    random = np.random.default_rng([step.seed, _AUGMENTATION, step.number])
    crops, flips = random.random((whole, 4)), random.random(whole) < 0.5
    if step.alternate_flips:
        flips = (_permutation(step.seed, _FIRST_FLIP, 0, size)[indices] + epochs) % 2 == 1
    mine = slice(step.worker * count, (step.worker + 1) * count)
    step.crops, step.flips = list(crops[mine][::-1]), list(flips[mine][::-1])
    cutouts = np.random.default_rng([step.seed, _CUTOUT, step.number]).random((whole, 2))
    step.cutouts = list(cutouts[mine][::-1])
    return indices[mine]


def crop_chance() -> np.ndarray:
    """Four numbers, uniform in [0, 1), for the next image's crop."""
    step = _STEP.get()
    return step.crops.pop() if step and step.crops else np.random.random(4)


def cutout_chance() -> np.ndarray:
    step = _STEP.get()
    return step.cutouts.pop() if step and step.cutouts else np.random.random(2)


def mixup_chance() -> float:
    """One number for the whole batch."""
    step = _STEP.get()
    return np.random.default_rng([step.seed, _MIXUP, step.number] if step else None).random()


def is_for_statistics() -> bool:
    """Whether this batch is made to measure batch norm's statistics, and not to train on."""
    step = _STEP.get()
    return bool(step and step.for_statistics)


def coin(axis: int) -> bool:
    """True half of the time. With --augmentation=alternating, in every other epoch."""
    step = _STEP.get()
    return step.flips.pop() if step and step.flips and axis == 1 else np.random.random() < 0.5


def validation_sample(size: int, batch_size: int, seed: int, step: int) -> np.ndarray:
    return np.random.default_rng([seed, _VALIDATION, step]).permutation(size)[:batch_size]


def statistics_sample(size: int, seed: int) -> np.ndarray:
    return np.random.default_rng([seed, _STATISTICS]).permutation(size)


def index_batches(indices: np.ndarray, batch_size: int) -> list[np.ndarray]:
    return [indices[start : start + batch_size] for start in range(0, len(indices), batch_size)]


def mixed_batches(images: Images, batch_size: int, most: int | None = None) -> list[np.ndarray]:
    """Batches fit for batch norm. Photos are sorted by class; other images keep their order."""
    size = len(images.labels)
    if np.count_nonzero(np.diff(images.labels)) >= len(np.unique(images.labels)):
        return index_batches(np.arange(size)[:most], batch_size)
    indices = statistics_sample(size, 0)[:most]
    return np.array_split(indices, -(-len(indices) // batch_size))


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
