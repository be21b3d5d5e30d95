"""A synthetic dataset: one of ten shapes, among clutter, at 32x32 pixels."""

import numpy as np

# Each shape is the set of points (x, y) in [-1, 1] x [-1, 1] that pass its test.
_SHAPES = {
    "disc": lambda x, y: np.hypot(x, y) < 1,
    "ring": lambda x, y: abs(np.hypot(x, y) - 0.8) < 0.2,
    "square": lambda x, y: np.maximum(abs(x), abs(y)) < 0.9,
    "frame": lambda x, y: np.maximum(abs(x), abs(y)) > 0.65,
    "triangle": lambda x, y: 2 * abs(x) < y + 1,
    "plus": lambda x, y: np.minimum(abs(x), abs(y)) < 0.22,
    "cross": lambda x, y: abs(abs(x) - abs(y)) < 0.3,
    "rows": lambda x, y: np.cos(2.5 * np.pi * y) > 0,
    "columns": lambda x, y: np.cos(2.5 * np.pi * x) > 0,
    "dots": lambda x, y: np.hypot(abs(x) - 0.6, abs(y) - 0.6) < 0.38,
}
CLASS_NAMES = tuple(_SHAPES)


def generate(count: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns uint8 NHWC images and their labels, equally many of each class."""
    random = np.random.default_rng(seed)
    labels = np.arange(count, dtype=np.int32) % len(_SHAPES)
    rows, columns = np.mgrid[:32, :32].astype(np.float32)

    def uniform(low: float, high: float) -> np.ndarray:
        return random.uniform(low, high, (count, 1, 1)).astype(np.float32)

    def colours(low: int, high: int) -> np.ndarray:
        return random.integers(low, high, (count, 1, 1, 3), dtype=np.uint8)

    images = colours(20, 110)
    for _ in range(4):
        blot = np.hypot(columns - uniform(0, 32), rows - uniform(0, 32)) < uniform(1.5, 3.5)
        images = np.where(blot[..., None], colours(20, 235), images)

    radius, angle = uniform(7, 11), uniform(-0.25, 0.25)
    right, down = (columns - uniform(11, 21)) / radius, (rows - uniform(11, 21)) / radius
    x = right * np.cos(angle) + down * np.sin(angle)
    y = down * np.cos(angle) - right * np.sin(angle)
    inside = np.maximum(abs(x), abs(y)) < 1
    for label, contains in enumerate(_SHAPES.values()):
        chosen = labels == label
        inside[chosen] &= contains(x[chosen], y[chosen])
    images = np.where(inside[..., None], colours(110, 235), images)
    return images - 20 + random.integers(0, 41, images.shape, dtype=np.uint8), labels
