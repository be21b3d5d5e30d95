"""Fits a photo to the square that a model takes."""

import dataclasses
import itertools
import math
import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TypeVar

import numpy as np
from PIL import Image

from trainkit.console import note
from trainkit.data import decoding, levels
from trainkit.data.tree import Source

Item = TypeVar("Item")
Result = TypeVar("Result")


class Crop(NamedTuple):
    area: float  # As a part of the photo's.
    aspect: float  # Width over height.
    across: float  # From 0 at the left edge to 1 at the right.
    down: float


@dataclasses.dataclass(frozen=True)
class Fit:
    """How one model takes its photos, in training and in use."""

    size: int
    crop_fraction: float | None = None  # The part of the short side to keep. None keeps all.
    white_level: float = 0  # Of deep images. With 0, each file has its own.
    levels_said: set[float] = dataclasses.field(default_factory=set, compare=False, repr=False)

    def plain(self, source: Source) -> np.ndarray:
        if not self.crop_fraction:
            return self._resized(self._read(source, 2 * self.size), None)
        image = self._read(source, 4 * self.size)
        side = self.crop_fraction * min(image.size)
        left, top = (image.width - side) / 2, (image.height - side) / 2
        return self._resized(image, (left, top, left + side, top + side))

    def cropped(self, source: Source, crop: Crop) -> np.ndarray:
        image = self._read(source, 2 * self.size)
        area = crop.area * image.width * image.height
        width = min(math.sqrt(area * crop.aspect), image.width)
        height = min(math.sqrt(area / crop.aspect), image.height)
        left, top = crop.across * (image.width - width), crop.down * (image.height - height)
        return self._resized(image, (left, top, left + width, top + height))

    def _resized(
        self, image: Image.Image, box: tuple[float, float, float, float] | None
    ) -> np.ndarray:
        return np.asarray(image.resize((self.size, self.size), Image.Resampling.BICUBIC, box))

    def _read(self, source: Source, enough: int) -> Image.Image:
        image, level, *_ = decoding.read(source, enough, self.white_level)
        if level not in (0, self.white_level, *self.levels_said):
            self.levels_said.add(level)
            used = levels.describe(levels.in_use(level, self.white_level))
            held = levels.describe(self.white_level) if self.white_level else "none"
            note(
                f"{source} fits {levels.describe(level)}. Files like it are read as {used}; "
                f"the model's white level is {held}."
            )
        return image

    def describe(self) -> str:
        kept = "The whole photo"
        if self.crop_fraction == 1:
            kept = "The central square"
        elif self.crop_fraction:
            kept = f"The central square, {self.crop_fraction:.1%} of the short side wide,"
        return f"{kept} is resized to {self.size} x {self.size} px"


def in_parallel(work: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """Decoders work without Python's lock, so threads are enough."""
    results, waiting = list[Result](), iter(items)
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
        while chunk := list(itertools.islice(waiting, 256)):  # Or Ctrl-C would wait for all.
            results += pool.map(work, chunk)
    return results
