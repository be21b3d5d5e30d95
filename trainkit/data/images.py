"""The one image reader: any ordinary file to upright 8-bit RGB, at the size that a model takes."""

import math
import os
import stat
import warnings
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from trainkit.errors import UserError

MAX_PIXELS = 500_000_000  # Pixel-shift cameras reach 400 million.
_FORMATS = ("JPEG", "PNG", "GIF", "BMP", "WEBP", "TIFF", "PPM", "AVIF")
# HEIC cannot be read. It is listed so that such photos are reported, not passed over.
_SUFFIXES = ".jpg .jpeg .jpe .jfif .png .gif .bmp .webp .tif .tiff .ppm .pgm .avif .heic .heif"

Item = TypeVar("Item")
Result = TypeVar("Result")


def is_clutter(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def find_images(folder: Path, _ancestors: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Yields the image files below a folder, sorted by name. Follows links, but not in circles.

    A folder that cannot be listed is yielded itself, so that read_image reports it.
    """
    if (real := folder.resolve()) in _ancestors:
        return
    try:
        entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
    except OSError:
        yield folder
        return
    for entry in (entry for entry in entries if not is_clutter(entry.name)):
        path = folder / entry.name
        if os.path.isdir(path) if entry.is_symlink() else entry.is_dir():
            yield from find_images(path, _ancestors | {real})
        elif path.suffix.lower() in _SUFFIXES.split():
            yield path


def read_image(path: Path, enough: int | None = None) -> Image.Image:
    """Decodes a file. A JPEG may come out smaller, but with `enough` pixels on its short side."""
    Image.MAX_IMAGE_PIXELS = MAX_PIXELS // 2  # Pillow refuses at twice its limit, and warns at it.
    warnings.filterwarnings("ignore", module=r"PIL\.")
    try:
        if not stat.S_ISREG(mode := path.stat().st_mode):  # Opening a pipe would wait for ever.
            raise OSError("it cannot be listed" if stat.S_ISDIR(mode) else "it is no ordinary file")
        with Image.open(path, formats=_FORMATS) as image:
            if enough:
                image.draft(None, (enough, enough))
            return _to_rgb(image)
    except Image.DecompressionBombError as error:
        raise UserError(f"{path}: it has more than {MAX_PIXELS:,} pixels.") from error
    except UnidentifiedImageError as error:
        raise UserError(f"{path}: it is not a {', '.join(_FORMATS)} image.") from error
    except Exception as error:  # Decoders raise many types on a damaged file.
        raise UserError(f"{path}: {getattr(error, 'strerror', None) or error}.") from error


def _to_rgb(image: Image.Image) -> Image.Image:
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith("I"):  # 16-bit grey, which convert() would clip to white.
        levels = np.asarray(image)
        levels = np.where(levels == image.info.get("transparency", -1), 65535, levels)
        image = Image.fromarray((levels.clip(0, 65535) >> 8).astype(np.uint8))
    elif image.mode == "F":  # Floating-point TIFF runs from 0 to 1.
        image = image.point(lambda level: level * 255 + 0.5)
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image.convert("RGB")


def _resized(image: Image.Image, size: int, box: tuple[float, float, float, float]) -> np.ndarray:
    return np.asarray(image.resize((size, size), Image.Resampling.BICUBIC, box))


def centre_crop(path: Path, size: int, fraction: float) -> np.ndarray:
    """The central square, `fraction` of the short side wide, resized to `size`."""
    image = read_image(path, enough=4 * size)
    side = fraction * min(image.size)
    left, top = (image.width - side) / 2, (image.height - side) / 2
    return _resized(image, size, (left, top, left + side, top + side))


class Crop(NamedTuple):
    area: float  # As a part of the photo's.
    aspect: float  # Width over height.
    across: float  # From 0 at the left edge to 1 at the right.
    down: float


def cropped(path: Path, size: int, crop: Crop) -> np.ndarray:
    image = read_image(path, enough=2 * size)
    area = crop.area * image.width * image.height
    width = min(math.sqrt(area * crop.aspect), image.width)
    height = min(math.sqrt(area / crop.aspect), image.height)
    left, top = crop.across * (image.width - width), crop.down * (image.height - height)
    return _resized(image, size, (left, top, left + width, top + height))


def in_parallel(work: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """Pillow decodes without Python's lock, so threads are enough."""
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
        return list(pool.map(work, items))
