import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import assert_same_run, description_of, settings_of
from PIL import Image

import cifar10_input

FOLDER = {"dataset": None, "data_dir": "photos"}


def split_of(folder):
    return json.loads(Path(folder, "private.json").read_text())["private"]["photos"]


def test_a_folder_as_people_keep_it_trains_and_resumes_exactly(toy, make_photos):
    root = make_photos("photos", ("train", "été"))
    (root / "été/trip").mkdir()
    (root / "été/0_1.png").rename(root / "été/trip/UPPER.PNG")
    for clutter in ("__MACOSX/train/a.png", ".cache/a.png", "train/._0.png", "train/Thumbs.db"):
        (root / clutter).parent.mkdir(parents=True, exist_ok=True)
        (root / clutter).write_text("no image")
    flags = FOLDER | {"train_batch_size": 32, "image_size": 20}
    message = toy(version="whole", **flags).err
    assert "2 classes, 16 training and 4 validation" in message and "--recipe=finetune" in message
    toy(**flags, train_steps=3)
    toy(**flags)
    assert_same_run("whole", "a")


def test_new_photos_are_noticed_and_old_ones_keep_their_side(toy, command, make_photos):
    make_photos("photos")
    toy(**FOLDER)
    before = split_of("logs_a")
    make_photos("photos", seed=1)
    shutil.copy(f"photos/{next(iter(before['train']))}", "photos/disc/copy.png")
    assert "added disc/1_0.png" in toy(**FOLDER, train_steps=8, status=1).err
    assert command("eval", "--json", version="a").json["images"] == 4
    command("--is_use_ckpt", version="a", train_steps=8)
    after = split_of("logs_a")
    assert all(before[side].keys() < after[side].keys() for side in before)
    assert "disc/copy.png" in after["train"] and len(after["validation"]) == 8


def test_the_length_in_steps_survives_other_photos_and_another_batch(toy, command, make_photos):
    flags = FOLDER | {"train_steps": None, "epochs": 4, "checkpoint_secs": 0}
    make_photos("photos")
    toy(**flags)
    assert "finished" in command("--is_use_ckpt", version="a", train_batch_size=4).out
    os.remove("logs_a/model.ckpt-7.index")
    for photo in Path("photos").glob("*/0_[1-6].png"):
        photo.unlink()
    assert "at step 7 of 8" in command("--is_use_ckpt", version="a").err
    assert [description_of("logs_a")["settings"][f"decay_step{n}"] for n in (0, 1)] == [4, 6]


def test_eval_recognises_moved_photos_and_matches_other_classes_by_name(toy, command, make_photos):
    make_photos("photos")
    toy(**FOLDER)
    os.rename("photos", "moved")
    assert "Give --data_dir" in command("eval", version="a", status=1).err
    scores = command("eval", "--json", version="a", data_dir="moved").json
    assert (scores["split"], scores["images"]) == ("validation", 4)

    make_photos("other", seed=3)
    both = command("eval", "--json", version="a", data_dir="other").json
    assert (both["split"], both["images"]) == ("all", 20)
    shutil.rmtree("other/disc")
    one = command("eval", "--json", version="a", data_dir="other").json
    assert one["per_class_error"] == {"rows": both["per_class_error"]["rows"]}


def test_given_folders_are_used_and_eval_prefers_test(toy, command, make_photos):
    for seed, (name, count) in enumerate([("Train", 8), ("valid", 2), ("test", 3)]):
        make_photos(f"photos/{name}", count=count, seed=seed)
    message = toy(**FOLDER, train_steps=None, train_batch_size=60).err
    assert "16 training and 4 validation" in message and "8 steps of 60" in message
    scores = command("eval", "--json", version="a").json
    assert (scores["split"], scores["images"]) == ("test", 6)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda: os.truncate("photos/train/rows/0_3.png", 300), "rows/0_3.png"),
        (lambda: os.mkdir("photos/train/plus"), "plus is empty"),
        (lambda: shutil.rmtree("photos/train/rows"), "one class only"),
        (lambda: os.rename("photos/val/rows", "photos/val/plus"), "plus, which training lacks"),
        (lambda: shutil.rmtree("photos/train"), "no train/"),
        (lambda: shutil.rmtree("photos"), "not a folder"),
    ],
)
def test_a_bad_folder_is_refused_before_training(toy, make_photos, spoil, message):
    make_photos("photos/train")
    make_photos("photos/val", seed=1)
    spoil()
    assert message in toy(dataset="folder", data_dir="photos", status=1).err
    assert not Path("logs_a").exists()


def write_images(folder, count, draw, seed=0):
    random = np.random.default_rng(seed)
    Path(folder).mkdir(parents=True)
    for index in range(count):
        Image.fromarray(np.uint8(draw(random))).save(f"{folder}/{seed}_{index}.png")


def noise(random, height=32, width=32):
    return np.kron(random.integers(60, 140, (height // 4, width // 4)), np.ones((4, 4)))


def test_a_defect_at_the_edge_is_seen_in_training_and_in_use(toy, command):
    def cracked(random):
        image = noise(random, 32, 96)
        image[:, :6] = 255 * (np.arange(32) // 2 % 2)[:, None]
        return image

    write_images("photos/cracked", 40, cracked)
    write_images("photos/whole", 40, lambda random: noise(random, 32, 96), seed=1)
    assert "error: 0.00%" in toy(**FOLDER, train_steps=150, report_freq=200).out
    assert {row["label"] for row in command("predict", "photos/cracked", version="a").rows} == {
        "cracked"
    }
    assert "The whole photo" in command("export", version="a", output="model").out


def test_mirror_images_stay_apart_unless_flips_are_asked_for(toy, command):
    def sawtooth(random):
        return noise(random) + 30 * (np.arange(32) % 4)

    write_images("photos/rising", 40, sawtooth)
    write_images("photos/falling", 40, lambda random: sawtooth(random)[:, ::-1], seed=1)
    flags = FOLDER | {"train_steps": 100, "report_freq": 200}
    toy(**flags, augment="none")
    result = command("eval", "--json", "--tta", version="a")
    assert "only shifts" in result.err and command("eval", "--json", version="a").json["loss"] < 0.2
    toy(**flags, version="flipped", augment="flip")
    result = command("eval", "--json", "--tta", version="flipped")
    assert "only shifts" not in result.err and result.json["loss"] > 0.5
    toy(**FOLDER, version="default")
    assert settings_of("default")["augment"] == "shift"


def test_a_shift_keeps_all_four_corners_where_they_belong():
    image = np.full((40, 40, 3), 100, np.uint8)
    image[:4, :4], image[:4, -4:], image[-4:, :4], image[-4:, -4:] = 0, 50, 200, 250
    np.random.seed(0)
    shifted = np.array([cifar10_input.shift(image) for _ in range(50)]).astype(int)
    assert abs(shifted[:, ::39, ::39] - image[::39, ::39]).max() <= 2
    moved = [each.tobytes() for each in shifted if (each != image).any()]
    assert 18 <= len(moved) <= 32 and len(set(moved)) >= len(moved) - 2


def test_a_rare_class_weighs_as_much_as_a_common_one(toy, command):
    for part, seed, counts in (("train", 0, (200, 10)), ("val", 2, (100, 20))):
        for rare, name in enumerate(("common", "rare")):

            def draw(random, rare=rare):
                return noise(random) + random.normal(25 * rare, 10)

            write_images(f"photos/{part}/{name}", counts[rare], draw, seed + rare)
    flags = FOLDER | {
        "train_steps": 100,
        "train_batch_size": 32,
        "report_freq": 200,
        "init_lr": 0.02,
    }
    summary = toy(**flags).out
    toy(**flags, version="plain", balance_classes=False)
    weighed, plain = (command("eval", "--json", version=v).json for v in ("a", "plain"))
    assert weighed["per_class_error"]["rare"] <= 0.3 < plain["per_class_error"]["rare"]
    assert weighed["balanced_error"] == pytest.approx(
        np.mean([*weighed["per_class_error"].values()])
    )
    assert f"Balanced error: {weighed['balanced_error']:.2%}" in summary
    assert "commonest class: 16.67% error (common)" in summary


def test_corrected_labels_are_never_answered_with_the_old_model(toy, command, make_photos):
    make_photos("photos")
    toy(**FOLDER)
    os.rename("photos/disc/0_1.png", "photos/rows/moved.png")
    for message in (
        toy(**FOLDER, status=1).err,
        command("--is_use_ckpt", version="a", status=1).err,
    ):
        assert "relabelled disc/0_1.png to rows/moved.png" in message
        assert "add --version=a_2" in message and "add --is_use_ckpt" not in message


def test_a_run_stores_one_white_level_so_that_brightness_survives(toy, command):
    for name, scale in (("dim", 5), ("bright", 20)):
        Path(f"photos/{name}").mkdir(parents=True)
        for index in range(10):
            image = np.uint16(scale * noise(np.random.default_rng([scale, index])))
            Image.fromarray(image).save(f"photos/{name}/{index}.png")
    report = command("check", data_dir="photos").out
    assert (
        "levels are mixed" in report and "10 fit 10 bits" in report and "10 fit 12 bits" in report
    )
    assert "white level is 12 bits" in toy(**FOLDER, train_steps=40).err
    assert description_of("logs_a")["white_level"] == 4095
    assert {row["label"] for row in command("predict", "photos/dim", version="a").rows} == {"dim"}


def test_nothing_is_downloaded_among_other_files(command, make_photos):
    make_photos("photos")
    Path("papers").mkdir()
    Path("papers/thesis.tex").touch()
    for flags in ({"data_dir": "photos", "dataset": "cifar10"}, {"data_dir": "papers"}):
        message = command(**flags, status=1).err
        assert "nothing is downloaded" in message and "emove" not in message
    assert "Downloading" in command(data_dir="new", status=1).err


def test_in_the_data_folder_itself_our_own_files_are_no_class(
    toy, command, make_photos, real_curves
):
    make_photos(".")
    toy(dataset=None, data_dir=".")
    command("eval", version="a", output="report")
    command("check", data_dir=".", output="report")
    assert "2 classes, 16 training" in toy(dataset=None, data_dir=".", version="b").err
