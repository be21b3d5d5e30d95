"""A network's logits on fixed images. They tell whether its code has changed since."""

from collections.abc import Callable

import numpy as np

Answer = Callable[[np.ndarray], np.ndarray]  # From pixels to logits.

# Far above what other hardware rounds differently, even with a GPU's shortened floats.
TOLERANCE = 0.01
_CLASSES_KEPT = 32


def fixed_images(size: int, count: int = 3) -> np.ndarray:
    """Lopsided patterns of unequal contrast. Integers alone, so that every machine agrees."""
    image, y, x, colour = np.indices((count, size, size, 3))
    y, x = 32 * y // size, 32 * x // size
    ramps = (5 + 2 * colour) * x + (3 + image) * y + 40 * colour + (x * y) // (3 + colour + image)
    return (abs(ramps % 400 - 200) // (1 + image % 3) + 20 * (image % 3)).astype(np.uint8)


def observe(answer: Answer, size: int, count: int = 3) -> list[list[float]]:
    logits = answer(fixed_images(size, count))[:, :_CLASSES_KEPT]
    return logits.tolist() if np.isfinite(logits).all() else []


def differs(before: list[list[float]], now: list[list[float]]) -> bool:
    if not before or not now:
        return bool(before)
    distance = np.linalg.norm(np.subtract(before, now))
    return bool(distance > TOLERANCE * (np.linalg.norm(before) + 1e-4))
