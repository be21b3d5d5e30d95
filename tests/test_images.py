import io
import struct
import time
import zlib
from pathlib import Path

import imagecodecs
import numpy as np
import png
import pytest
import tifffile
from PIL import Image

from cifar10_input import random_photo_crop
from hyper_parameters import UserError
from trainkit.data import decoding
from trainkit.data.images import Crop, Fit, in_parallel

SCENE = np.random.default_rng(0).integers(0, 256, (20, 36, 3), dtype=np.uint8)


def pixels(path, white=0):
    return np.asarray(decoding.read(Path(path), white=white).image).astype(int)


def centre_crop(path, size, fraction):
    return Fit(size, fraction).plain(path)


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
            np.testing.assert_equal(Fit(8).cropped(Path("a.png"), crop), np.full((8, 8, 3), 77))
        assert centre_crop(Path("a.png"), 8, 0.875).shape == (8, 8, 3)


def planes(image):
    return image.transpose(2, 0, 1)


RGB, PLANAR = {"photometric": "rgb"}, {"photometric": "rgb", "planarconfig": "separate"}
TIFFS = {
    "float64": (SCENE / 255, RGB),
    "float16": (np.float16(SCENE / 255), RGB),
    "floats to 255": (np.float32(SCENE), RGB | {"compression": "zlib", "predictor": True}),
    "int64": (np.int64(SCENE), RGB),
    "big-endian": (np.uint16(SCENE) * 257, RGB | {"byteorder": ">"}),
    "10 bits in 16": (np.uint16(SCENE) * 4, RGB | {"compression": "lzw"}),
    "14 bits in 16": (np.int16(SCENE) * 64, RGB | {"compression": "zstd"}),
    "planar tiles": (planes(np.uint16(SCENE) * 16), PLANAR | {"tile": (16, 16)}),
    "planar BigTIFF": (planes(SCENE), PLANAR | {"bigtiff": True}),
    "three greys": (SCENE, {"photometric": "minisblack", "planarconfig": "contig"}),
    "infrared": (SCENE[..., [0, 1, 2, 0]], RGB | {"extrasamples": ["unspecified"]}),
}


@pytest.mark.parametrize("layout", TIFFS)
def test_tiff_layouts_show_one_scene(layout):
    tifffile.imwrite("a.tif", TIFFS[layout][0], **TIFFS[layout][1])
    assert abs(pixels("a.tif") - SCENE).max() <= 1


def test_other_tiffs_keep_their_colours():
    tifffile.imwrite("inverse.tif", 4095 - np.uint16(SCENE[..., 0]) * 16, photometric="miniswhite")
    assert abs(pixels("inverse.tif") - SCENE[..., :1]).max() <= 1
    for alpha, colour in {"assocalpha": (0, 0, 51, 51), "unassalpha": (0, 0, 255, 51)}.items():
        tifffile.imwrite("a.tif", np.full((4, 4, 4), colour, np.uint16) * 257, extrasamples=[alpha])
        assert (pixels("a.tif") == (204, 204, 255)).all()
    for mode in ("YCbCr", "LAB", "P"):
        needs_libtiff = mode == "YCbCr" and int(Image.__version__.split(".")[0]) < 13
        image = Image.new("RGB", (16, 8), (204, 51, 102)).convert(mode)
        image.save("a.tif", compression="tiff_lzw" if needs_libtiff else None)
        assert abs(pixels("a.tif") - (204, 51, 102)).max() <= 3, mode


@pytest.mark.parametrize("kind", ["tif", "deep tif", "palette tif", "deep png"])
def test_all_eight_orientations_come_out_upright(kind):
    grey, exif = SCENE[..., 0], Image.Exif()
    stored = [grey, grey[:, ::-1], grey[::-1, ::-1], grey[::-1]]  # As the EXIF standard lists them.
    stored += [grey.T, np.rot90(grey), grey[::-1, ::-1].T, np.rot90(grey, -1)]
    for exif[0x0112], values in enumerate(stored, 1):
        image = Image.fromarray(np.uint16(values) * 257 if "deep" in kind else values)
        (image.convert("P") if "palette" in kind else image).save(f"a.{kind[-3:]}", exif=exif)
        np.testing.assert_equal(pixels(f"a.{kind[-3:]}")[..., 0], grey)


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp"])
def test_a_colour_profile_is_applied_and_a_broken_one_ignored(suffix):
    srgb = [0.3127, 0.329, 1], [0.64, 0.33, 1, 0.3, 0.6, 1, 0.15, 0.06, 1]
    linear = imagecodecs.cms_profile("rgb", whitepoint=srgb[0], primaries=srgb[1], gamma=1.0)
    for profile, expected in ((linear, 255 * (1.055 * 0.2 ** (1 / 2.4) - 0.055)), (b"x" * 200, 51)):
        Image.new("RGB", (8, 8), (51,) * 3).save(f"a.{suffix}", icc_profile=profile)
        assert abs(pixels(f"a.{suffix}") - expected).max() <= 2


def test_a_models_white_level_keeps_a_dark_image_dark_and_says_what_it_does(capsys):
    Path("a.png").write_bytes(imagecodecs.png_encode(np.full((4, 4, 3), 1000, np.uint16)))
    assert (Fit(4, None, 4095).plain(Path("a.png")) == 62).all()
    assert "fits 10 bits (0 to 1,023). Files like it are read as 12 bits" in capsys.readouterr().err
    assert (Fit(4).plain(Path("a.png")) == 249).all()
    assert "read as 10 bits" in capsys.readouterr().err


def test_a_jpeg_may_lack_its_end_marker_but_not_its_pixels():
    Image.fromarray(SCENE).resize((200, 150)).save("a.jpg")
    whole, content = pixels("a.jpg"), Path("a.jpg").read_bytes()
    for ending in (b"", bytes(500), b"trailer\xff\x13junk"):
        Path("a.jpg").write_bytes(content[:-2] + ending)
        np.testing.assert_equal(pixels("a.jpg"), whole)
        Path("a.jpg").write_bytes(content[: len(content) // 2] + ending)
        with pytest.raises(UserError, match="truncated"):
            pixels("a.jpg")


def as_tiff(array, **options):
    tifffile.imwrite(file := io.BytesIO(), array, photometric="minisblack", **options)
    return file.getvalue()


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b"", "the file is empty"),
        (b"<html>Not found</html>", "it is not a JPEG"),
        (as_tiff(np.int16([[-1024, 3000]])), "run from -1024 to 3000"),
        (as_tiff(np.zeros((4, 4, 5), np.uint8), planarconfig="contig"), "5 channels"),
        (as_tiff(SCENE[..., 0])[:500], "failed to read|truncated"),
    ],
    ids=range(5),
)
def test_what_cannot_be_read_gets_its_reason(content, reason):
    Path("a.tif").write_bytes(content)
    with pytest.raises(UserError, match=reason):
        pixels("a.tif")


def test_large_images_are_decoded_one_at_a_time_and_shrunk(monkeypatch):
    Image.fromarray(SCENE).save("a.png")
    monkeypatch.setattr(decoding, "LARGE", 200)
    convert, busy, most = decoding._to_rgb, [], []

    def watched(image, profile):
        busy.append(1)
        time.sleep(0.001)
        most.append(len(busy))
        busy.pop()
        return convert(image, profile)

    monkeypatch.setattr(decoding, "_to_rgb", watched)
    for result in in_parallel(pixels, ["a.png"] * 6):
        assert abs(result - SCENE.reshape(10, 2, 18, 2, 3).mean(axis=(1, 3))).max() <= 1
    assert max(most) == 1


def test_awkward_files_read_like_their_twins(reference):
    files = sorted((reference / "formats/awkward").glob("*_*"))
    assert len(files) == 10
    for file in files:
        twin = pixels(file.with_name(file.name.split("_")[0] + ".png"))
        assert abs(pixels(file) - twin).mean() < (5 if file.suffix in (".jpg", ".heic") else 0.5), (
            file
        )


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
        if abs(pixels(file, 65535) - expected).max() > 2:
            wrong.append(file.name)
    assert not wrong


def test_a_real_photo_is_upright_under_every_orientation(reference):
    upright, *others = (centre_crop(p, 64, 1) for p in sorted(reference.glob("formats/exif/*.jpg")))
    assert len(others) == 3
    assert all(abs(other.astype(int) - upright).mean() < 3 for other in others)
