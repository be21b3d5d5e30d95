"""The learning rate and the image size at each step."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from trainkit.flags import Limit

if TYPE_CHECKING:
    from hyper_parameters import Settings


def in_steps(settings: Settings, step: int) -> float:
    drops = (step > settings.decay_step0) + (step > settings.decay_step1)
    return settings.init_lr * settings.lr_decay_factor**drops


def linear(settings: Settings, step: int) -> float:
    return settings.init_lr * (1 - step / settings.train_steps)


def hold_linear(settings: Settings, step: int) -> float:
    """The full rate for the first 30% of the run, and then a straight line to zero."""
    return min(settings.init_lr, linear(settings, step) / 0.7)


def cosine(settings: Settings, step: int) -> float:
    return settings.init_lr * (1 + math.cos(math.pi * step / settings.train_steps)) / 2


SCHEDULES: dict[str, Callable[[Settings, int], float]] = {
    "steps": in_steps,
    "linear": linear,
    "hold_linear": hold_linear,
    "cosine": cosine,
}


def learning_rate(settings: Settings, step: int) -> float:
    rate = SCHEDULES[settings.schedule](settings, step)
    return rate / 10 if step < settings.warmup_steps else rate


def rate_depends_on(settings: Settings) -> set[str]:
    """The settings that the schedule reads. It is watched, so a new one needs no second list."""
    names = set()

    class Watched:
        def __getattr__(self, name: str) -> Any:
            names.add(name)
            return getattr(settings, name)

    for step in (0, settings.train_steps // 2, settings.train_steps):
        learning_rate(Watched(), step)  # type: ignore[arg-type]
    return names


def depends_on_length(settings: Settings) -> bool:
    """Whether a longer run would already differ in its earlier steps."""
    return bool(
        settings.epochs or settings.small_images or "train_steps" in rate_depends_on(settings)
    )


PHASES = Limit(
    "empty, or pairs of fractions such as 0.3:0.5,0.6:0.75",
    lambda text: (
        re.fullmatch(r"((0?\.\d+|1(\.0)?):(0?\.\d+|1(\.0)?)(,(?!$)|$))*", text) is not None
    ),
)


SMALLEST_SIZE = 16


def asked_sizes(settings: Settings) -> list[tuple[float, int]]:
    """--small_images, in steps and pixels."""
    pairs = [map(float, pair.split(":")) for pair in settings.small_images.split(",") if pair]
    return [(a * settings.train_steps, round(settings.image_size * b)) for a, b in pairs]


def _phases(settings: Settings) -> list[tuple[float, int]]:
    """Until which step each image size holds. Early steps may see small images, which cost less."""
    least = min(settings.image_size, SMALLEST_SIZE)  # Only a run in format 1 can ask for less.
    small = [(end, max(size, least)) for end, size in asked_sizes(settings)]
    return [*sorted(small), (settings.train_steps, settings.image_size)]


def image_size(settings: Settings, step: int) -> int:
    return next((size for end, size in _phases(settings) if step < end), settings.image_size)


def image_sizes(settings: Settings) -> list[int]:
    """Every size that occurs, largest first."""
    return sorted({size for _, size in _phases(settings)}, reverse=True)


def work_from(settings: Settings, step: int) -> float:
    """The cost of the steps from this one on, in steps at the full image size."""
    work = 0.0
    for until, size in _phases(settings):
        end = max(math.ceil(until), step)
        work, step = work + (end - step) * (size / settings.image_size) ** 2, end
    return work
