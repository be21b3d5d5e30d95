import csv
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageEnhance

from trainkit.data import folder, likeness, shapes
from trainkit.data.dataset import Seen

FOLDER = {"dataset": None, "data_dir": "photos"}


def scene(*seed):
    coarse = np.random.default_rng(seed).integers(30, 200, (9, 12, 3), np.uint8)
    return Image.fromarray(coarse).resize((96, 72), Image.Resampling.BICUBIC)


def save(image, path):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    image.save(path)


def write_scenes(root, numbers, exposures=(1,)):
    for label, name in enumerate("ab"):
        for number in numbers:
            for exposure in exposures:
                image = ImageEnhance.Brightness(scene(label, number)).enhance(exposure)
                save(image, f"{root}/{name}/{number}_{exposure}.jpg")


def objects(photos):
    return {(path.parent.name, path.name.split("_")[0]) for path in photos.paths}


def test_all_exposures_of_an_object_stay_on_one_side():
    write_scenes("photos", range(10), (0.4, 0.6, 0.8, 1, 1.3, 1.6))
    data = folder.load("photos", 16, Seen())
    assert data.counts() == {"train": [48, 48], "validation": [12, 12]}
    assert not objects(data.train) & objects(data.validation)


def test_copies_of_training_photos_are_left_out_of_the_score(toy, command):
    write_scenes("photos/train", range(8))
    write_scenes("photos/val", [0, 8, 9])
    save(scene(0, 1).resize((50, 40)), "photos/val/a/small.png")
    result = toy(**FOLDER)
    assert "3 validation image(s) are left out" in result.err and "(4 images" in result.out
    shutil.rmtree("photos/train/a")  # The run remembers it.
    result = command("eval", "--json", version="a")
    assert "3 validation image(s) are left out" in result.err and result.json["images"] == 4


@pytest.mark.parametrize("exposure", [1, 0.7])
def test_a_validation_folder_that_repeats_training_gives_no_score(toy, exposure):
    write_scenes("photos/train", range(5))
    write_scenes("photos/val", range(5), [exposure])
    assert "Nothing is left to score: all 10 validation" in toy(**FOLDER, status=1).err


def test_eval_knows_a_folder_whose_files_were_renamed_and_saved_again(toy, command):
    write_scenes("photos", range(10))
    toy(**FOLDER)
    before = command("eval", "--json", version="a").json
    for number, path in enumerate(Path("photos").glob("*/*")):
        save(Image.open(path), f"export/{path.parent.name}/IMG_{number}.png")
    after = command("eval", "--json", version="a", data_dir="export").json
    assert (after["split"], after["images"]) == ("validation", 4)
    assert after["loss"] == pytest.approx(before["loss"], rel=0.02)
    write_scenes("others", [0, 1, 2, *range(20, 30)])
    result = command("eval", "--json", version="a", data_dir="others")
    assert "left out of the score" in result.err and 20 <= result.json["images"] < 26


def test_parts_under_one_camera_are_not_taken_for_one_photo(capsys):
    for number in range(20):
        image = scene(0) + np.random.default_rng(number).normal(0, 3, (72, 96, 3))
        image[30:34, 40:44] *= number % 2
        save(Image.fromarray(np.uint8(image.clip(0, 255))), f"photos/{number % 2}/{number}.png")
    assert folder.load("photos", 16, Seen()).counts() == {"train": [8, 8], "validation": [2, 2]}
    assert "Most images of 0, 1 look alike" in capsys.readouterr().err


def test_among_many_images_the_search_finds_copies_and_little_else(monkeypatch):
    monkeypatch.setattr(likeness, "_EXACT_UP_TO", 100)
    monkeypatch.setattr(likeness, "_BLOCK", 100)
    images = [Image.fromarray(image) for image in shapes.generate(1000, 0)[0]]
    images += [
        ImageEnhance.Brightness(image.resize((48, 48))).enhance(0.6) for image in images[:100]
    ]
    pairs = likeness.near_pairs(np.array([likeness.look_of(image) for image in images]))
    is_true = pairs[:, 1] == pairs[:, 0] + 1000
    assert is_true.sum() == 100 and len(pairs) <= 103


def test_check_names_every_fault_and_draws(command):
    write_scenes("photos", range(6))
    shutil.copy("photos/a/0_1.jpg", "photos/a/copy.jpg")
    save(scene(0, 1), "photos/b/=twice.png")
    save(scene(1, 2).resize((60, 45)), "photos/b/$small$.png")
    save(Image.new("L", (9, 9)), "photos/a/black.png")
    Path("photos/b/broken.jpg").write_bytes(Path("photos/b/0_1.jpg").read_bytes()[:900])
    result = command("check", data_dir="photos", output="report", status=1)
    assert "broken.jpg: it is truncated" in result.err and "black.png" in result.out
    found = {}
    for row in csv.DictReader(Path("report/findings.csv").read_text().splitlines()):
        found.setdefault(row["finding"], set()).add(row["path"].removeprefix("photos/"))
    assert found == {
        "broken": {"b/broken.jpg"},
        "blank": {"a/black.png"},
        "two labels": {"a/1_1.jpg", "b/=twice.png"},
        "exact duplicate": {"a/0_1.jpg", "a/copy.jpg"},
        "near duplicate": {"b/2_1.jpg", "b/$small$.png"},
    }
    assert all(
        Image.open(f"report/{name}.png").width > 500 for name in ("contact_sheet", "look_alikes")
    )
    assert not list(Path().glob("logs_*"))


def test_real_copies_are_found_and_real_strangers_are_not(reference):
    photos = [Image.open(path).convert("RGB") for path in sorted(reference.glob("photos/*/*/*"))]
    changes = [
        lambda image: image.resize((120, 90)),
        lambda image: ImageEnhance.Brightness(image).enhance(0.4),
        lambda image: ImageEnhance.Brightness(image).enhance(1.5),
        lambda image: image.crop((5, 4, image.width, image.height)),
    ]
    copies = [changes[index % 4](image) for index, image in enumerate(photos[:200])]
    pairs = likeness.near_pairs(np.array([likeness.look_of(image) for image in photos + copies]))
    is_true = pairs[:, 1] == pairs[:, 0] + len(photos)
    assert is_true.sum() >= 198 and (~is_true).sum() <= 2
