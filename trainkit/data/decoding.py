"""The one image reader: from any ordinary file to an upright picture in 8-bit sRGB."""

import contextlib
import functools
import hashlib
import io
import logging
import math
import threading
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageCms, PngImagePlugin, UnidentifiedImageError

from trainkit.data import levels
from trainkit.data.tree import Held, Row, Source, size_of
from trainkit.errors import UserError

MAX_PIXELS = 500_000_000  # Pixel-shift cameras reach 400 million.
MAX_BYTES = 2_000_000_000  # Of a file, and of its samples.
LARGE = 16_000_000  # Larger pictures are decoded one at a time, and shrunk at once.
_ONE_LARGE = threading.RLock()
_FORMATS = ("JPEG", "PNG", "GIF", "BMP", "WEBP", "TIFF", "PPM", "AVIF", "HEIF")
_TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

Reserve = Callable[[float], None]


class Picture(NamedTuple):
    image: Image.Image
    level: float  # The smallest white level that fits the file. It is 0 for 8-bit files.
    pages: int
    digest: str


class _Decoded(NamedTuple):
    pixels: Image.Image | np.ndarray  # An array is [height, width, grey or RGB, and maybe alpha].
    orientation: Any = 1
    profile: Any = None
    pages: int = 1


def read(source: Source, enough: int | None = None, white: float = 0) -> Picture:
    """A large picture may come out smaller, but with `enough` pixels on its short side."""
    with contextlib.ExitStack() as turn:

        def reserve(pixels: float) -> None:
            if pixels > MAX_PIXELS:
                raise Image.DecompressionBombError
            if pixels > LARGE:
                turn.enter_context(_ONE_LARGE)

        try:
            reserve(size_of(source) * MAX_PIXELS / MAX_BYTES)
            decoded = _decode(source, content := source.read_bytes(), enough, reserve)
            return Picture(*_upright(decoded, white), decoded.pages, digest(content))
        except Image.DecompressionBombError:
            cause = f"it is larger than {MAX_PIXELS:,} pixels, or {MAX_BYTES / 1e9:g} GB"
        except UnidentifiedImageError:
            cause = f"it is not a {', '.join(_FORMATS)} image, or its header is damaged"
        except Exception as error:  # Decoders raise many types on a damaged file.
            cause = getattr(error, "strerror", None) or str(error).strip() or "it is damaged"
    raise UserError(f"{source}: {cause.rstrip('.')}.")  # Here, no traceback keeps pixels alive.


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


@functools.cache
def _set_up() -> None:
    import pi_heif

    pi_heif.register_heif_opener(thumbnails=False)
    Image.MAX_IMAGE_PIXELS = MAX_PIXELS // 2  # Pillow refuses at twice its limit, and warns at it.
    PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY  # Printers' profiles are large.
    for name in ("tifffile", "imagecodecs", "PIL"):
        logging.getLogger(name).setLevel(logging.CRITICAL)


def _decode(source: Source, content: bytes, enough: int | None, reserve: Reserve) -> _Decoded:
    if isinstance(source, Row):
        return _Decoded(np.atleast_3d(source.images[source.number]))
    if isinstance(source, Held) and isinstance(source.content, Image.Image):
        return _loaded(source.content)
    _set_up()
    warnings.filterwarnings("ignore", module=r"PIL\.")
    if not content:
        raise ValueError("the file is empty")
    if content.startswith(_TIFF_STARTS):
        return _tiff(content, reserve)
    return _with_pillow(content, enough, reserve)


def _open(content: bytes, enough: int | None) -> Any:
    image = Image.open(io.BytesIO(content), formats=_FORMATS)
    if enough and not image.info.get("progressive") and image.format in ("JPEG", "MPO"):
        image.draft(None, (enough, enough))
    return image


def _with_pillow(content: bytes, enough: int | None, reserve: Reserve) -> _Decoded:
    image = _open(content, enough)
    reserve(image.width * image.height)
    if enough and image.info.get("progressive"):  # Even its draft needs the whole size's memory.
        image.draft(None, (enough, enough))
    if image.format == "PNG" and ";16" in image.tile[0].args:  # Pillow would keep 8 bits of colour.
        import imagecodecs

        reserve(image.width * image.height * len(image.mode.partition(";")[0]) / 2)
        pixels, orientation = np.atleast_3d(imagecodecs.png_decode(content)), 1
        if "exif" in image.info:
            orientation = _orientation(image)
        return _Decoded(pixels, orientation, image.info.get("icc_profile"))
    try:
        image.load()
    except OSError:
        if image.format != "JPEG" or image.info.get("progressive"):
            raise
        image = _jpeg_without_its_end(content, enough)
    return _loaded(image)


def _loaded(image: Any) -> _Decoded:
    is_deep = image.mode.startswith(("I", "F"))
    pixels = np.atleast_3d(image) if is_deep else image
    return _Decoded(pixels, _orientation(image), image.info.get("icc_profile"))


def _orientation(image: Image.Image) -> Any:
    try:
        return image.getexif().get(ExifTags.Base.Orientation)
    except Exception:  # Viewers, too, show such a photo as it is stored.
        return 1


def _jpeg_without_its_end(content: bytes, enough: int | None) -> Any:
    """Some phones leave the end marker out. The picture is whole if its last pixel is there."""
    image = _open(content.rstrip(b"\0") + b"\xff\xd9", enough)
    with contextlib.suppress(OSError):
        image.load()
    image.tile = []  # Keeps what was decoded. Pillow 13.1 would try again, and fail again.
    last = np.array(image.getpixel((-1, -1)))
    if not last.any() or (abs(last - 128) <= 1).all():  # Never written, or filled in with grey.
        raise OSError("it is truncated or damaged")
    return image


def _tiff(content: bytes, reserve: Reserve) -> _Decoded:
    """Pillow knows the colour models of print and fax, and tifffile the layouts of science."""
    import tifffile

    with tifffile.TiffFile(io.BytesIO(content)) as file:
        if not file.pages:
            raise ValueError("it is truncated or damaged")
        page, kinds = file.pages.first, tifffile.PHOTOMETRIC
        has_more = file.pages.is_multipage and not file.pages[1].aspage().is_reduced
        is_plain = page.photometric in (kinds.MINISBLACK, kinds.MINISWHITE, kinds.RGB)
        if not is_plain or np.max(page.bitspersample) < 8 or page.dtype is None:
            return _with_pillow(content, None, reserve)._replace(pages=1 + has_more)
        reserve(max(page.imagewidth * page.imagelength, page.nbytes * MAX_PIXELS / MAX_BYTES))
        stored = page.asarray(squeeze=False, maxworkers=1)[:, 0]
        pixels = stored[0] if len(stored) == 1 else stored[..., 0].transpose(1, 2, 0)
        tags = page.tags.valueof("Orientation"), page.tags.valueof("InterColorProfile")

    colours, extra = 3 if page.photometric == kinds.RGB else 1, page.extrasamples[:1]
    if extra == (tifffile.EXTRASAMPLE.ASSOCALPHA,):  # The colours are multiplied by it already.
        alpha = pixels[..., colours : colours + 1]
        pixels = pixels[..., :colours] + (levels.opaque(alpha) - alpha).astype(pixels.dtype)
    elif extra == (tifffile.EXTRASAMPLE.UNASSALPHA,) or colours == 3:
        pixels = pixels[..., : colours + (extra == (tifffile.EXTRASAMPLE.UNASSALPHA,))]
    elif pixels.shape[2] not in (1, 3):
        raise ValueError(f"it has {pixels.shape[2]} channels, and does not say which are colours")
    if page.photometric == kinds.MINISWHITE:
        pixels[..., 0] = (levels.fitting(pixels) or 255) - pixels[..., 0]
    return _Decoded(pixels, *tags, 1 + has_more)


def _upright(decoded: _Decoded, white: float) -> tuple[Image.Image, float]:
    pixels, level = decoded.pixels, 0.0
    if isinstance(pixels, np.ndarray):
        level, (height, width) = levels.fitting(pixels), pixels.shape[:2]
    else:
        width, height = pixels.size

    def strip(top: int, bottom: int) -> Image.Image:
        if isinstance(pixels, np.ndarray):
            part = levels.to_8_bits(pixels[top:bottom], levels.in_use(level, white))
        else:
            part = pixels.crop((0, top, width, bottom)) if bottom - top < height else pixels
        return _to_rgb(part, decoded.profile)

    if (factor := math.ceil(math.sqrt(width * height / LARGE))) == 1:
        image = strip(0, height)
    else:  # In strips, because each conversion makes a copy.
        image = Image.new("RGB", (-(-width // factor), -(-height // factor)))
        rows = factor * max(LARGE // (8 * width * factor), 1)
        for top in range(0, height, rows):
            image.paste(strip(top, min(top + rows, height)).reduce(factor), (0, top // factor))
    if isinstance(decoded.orientation, int) and decoded.orientation in _UPRIGHT:
        image = image.transpose(_UPRIGHT[decoded.orientation])
    return image, level


def _to_rgb(image: Image.Image, profile: Any) -> Image.Image:
    if image.has_transparency_data:
        is_grey, white = image.mode in ("L", "LA"), Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
        image = image.convert("L" if is_grey else "RGB")
    if image.mode not in ("L", "RGB", "CMYK"):
        image = image.convert("RGB")
    if isinstance(profile, bytes) and (transform := _to_srgb(profile, image.mode)):
        return transform.apply(image)
    return image if image.mode == "RGB" else image.convert("RGB")


@functools.lru_cache(maxsize=4)
def _to_srgb(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """None if the profile is sRGB already, or is unusable. Viewers ignore such a one too."""
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        name = (source.profile.profile_description or "").lower()
        if name.startswith("srgb") and "linear" not in name and "g10" not in name:
            return None
        flags = ImageCms.Flags.NOCACHE  # Threads share the transform.
        return ImageCms.buildTransform(
            source, ImageCms.createProfile("sRGB"), mode, "RGB", flags=flags
        )
    except (OSError, ImageCms.PyCMSError):
        return None
