"""Deep images have more than 8 bits a sample, and seldom say which value is white."""

import numpy as np
from PIL import Image

UNIT = 1.0  # The white level of floats that run from 0 to 1.
ALL = (UNIT, *(2.0**bits - 1 for bits in (8, 10, 12, 14, 16, 20, 24, 32)))
_OVERSHOOT = 0.25  # Resizing and sharpening push floats a little past black and white.


def _colours(pixels: np.ndarray) -> np.ndarray:
    return pixels[..., : 1 if pixels.shape[-1] < 3 else 3]


def fitting(pixels: np.ndarray) -> float:
    """The smallest white level that holds these pixels, or 0 if they are bytes."""
    if pixels.dtype == np.uint8:
        return 0.0
    if pixels.dtype.kind not in "buif":
        raise ValueError(f"its samples are of the type {pixels.dtype}")
    low, peak = (float(f.reduce(_colours(pixels), axis=None)) for f in (np.fmin, np.fmax))
    margin = 1 + _OVERSHOOT * (pixels.dtype.kind == "f")
    choices = ALL if pixels.dtype.kind in "bf" else ALL[1:]
    level = next((level for level in choices if peak <= margin * level), 0.0)
    if not level or low < -_OVERSHOOT / 2 * level:
        raise ValueError(
            f"its values run from {low:g} to {peak:g}, so black and white are unknown. "
            "Scale it to run from 0 to 255"
        )
    return level


def in_use(level: float, white: float) -> float:
    """What counts as white in a file of this `level`, for a model whose white level is `white`."""
    # A model's level would turn fractions black, and a file of far more bits white.
    is_of_another_kind = level == UNIT or level > 5 * white
    return level if is_of_another_kind or not level else white


def describe(level: float) -> str:
    return "0 to 1" if level == UNIT else f"{int(level).bit_length()} bits (0 to {level:,.0f})"


def opaque(alpha: np.ndarray) -> float:
    return 1 if alpha.dtype.kind in "bf" else np.iinfo(alpha.dtype).max


def to_8_bits(pixels: np.ndarray, white: float) -> Image.Image:
    if white:
        whites = np.full(pixels.shape[-1], white, np.float32)
        if pixels.shape[-1] in (2, 4) and pixels[..., -1].max() > white:
            whites[-1] = opaque(pixels)
        scaled = np.nan_to_num(pixels.astype(np.float32) * (255 / whites), copy=False)
        pixels = np.rint(scaled.clip(0, 255)).astype(np.uint8)
    return Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)
