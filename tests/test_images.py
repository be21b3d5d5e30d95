import struct
import zlib
from pathlib import Path

import numpy as np
import png
import pytest
from PIL import Image

from cifar10_input import random_photo_crop
from hyper_parameters import UserError
from trainkit.data.images import Crop, centre_crop, cropped, read_image


def pixels(path):
    return np.asarray(read_image(Path(path))).astype(int)


@pytest.mark.parametrize(
    ("suffix", "mode"),
    [
        ("jpg", "CMYK"),
        ("tif", "CMYK"),
        ("tif", "RGB"),
        ("webp", "RGB"),
        ("bmp", "RGB"),
        ("gif", "RGB"),
    ],
)
def test_formats_keep_their_colours(suffix, mode):
    Image.new("RGB", (16, 8), (200, 40, 90)).convert(mode).save(f"a.{suffix}")
    assert abs(pixels(f"a.{suffix}") - (200, 40, 90)).max() <= 3


@pytest.mark.parametrize("suffix", ["png", "tif", "pgm"])
def test_16_bit_grey_is_scaled(suffix):
    Image.fromarray(np.full((4, 4), 100 * 257, np.uint16)).save(f"a.{suffix}")
    assert (pixels(f"a.{suffix}") == 100).all()


def test_transparency_goes_over_white():
    Image.new("RGBA", (4, 4), (0, 0, 255, 51)).save("a.png")
    assert (pixels("a.png") == (204, 204, 255)).all()


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp"])
def test_exif_rotation_is_applied(suffix):
    stored = np.zeros((16, 32, 3), np.uint8)
    stored[:, :16] = 255
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(stored).save(f"a.{suffix}", exif=exif)
    assert abs(pixels(f"a.{suffix}") - np.rot90(stored, -1)).mean() < 3


def test_a_huge_image_is_refused_from_its_header():
    Image.new("1", (1, 1)).save("a.png")
    content = bytearray(Path("a.png").read_bytes())
    content[16:24] = struct.pack(">II", 30000, 20000)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    Path("a.png").write_bytes(content)
    with pytest.raises(UserError, match="500,000,000 pixels"):
        pixels("a.png")


def test_the_centre_crop_keeps_the_middle_square():
    image = np.random.default_rng(0).integers(0, 256, (16, 40, 3), dtype=np.uint8)
    Image.fromarray(image).save("a.png")
    np.testing.assert_equal(centre_crop(Path("a.png"), 8, 0.5), image[4:12, 16:24])


def test_crops_work_at_any_shape():
    np.random.seed(0)
    random = np.random.default_rng(0)
    for size in [(1, 1), (1, 3000), (3000, 2), *random.integers(1, 99, (20, 2))]:
        Image.new("L", tuple(map(int, size)), 77).save("a.png")
        almost = 1 - 2**-53
        for crop in (
            Crop(0.35, 0.75, 0, 0),
            Crop(almost, 4 / 3, almost, almost),
            random_photo_crop(),
        ):
            np.testing.assert_equal(cropped(Path("a.png"), 8, crop), np.full((8, 8, 3), 77))
        assert centre_crop(Path("a.png"), 8, 0.875).shape == (8, 8, 3)


def test_pngsuite_matches_another_decoder(reference):
    files = sorted((reference / "formats/pngsuite").glob("*.png"))
    assert len(files) == 161
    wrong = []
    for file in files:
        reader = png.Reader(bytes=file.read_bytes())
        reader.preamble()
        reader.sbit = None  # Or pypng drops the bits that the file calls insignificant.
        width, height, rows, info = reader.asRGBA()
        rgba = np.array([list(row) for row in rows]).reshape(height, width, 4)
        rgba = rgba / (2 ** info["bitdepth"] - 1)
        expected = 255 * (rgba[..., :3] * rgba[..., 3:] + 1 - rgba[..., 3:])
        if abs(pixels(file) - expected).max() > 2:
            wrong.append(file.name)
    assert not wrong


def test_a_real_photo_is_upright_under_every_orientation(reference):
    upright, *others = (centre_crop(p, 64, 1) for p in sorted(reference.glob("formats/exif/*.jpg")))
    assert len(others) == 3
    assert all(abs(other.astype(int) - upright).mean() < 3 for other in others)
