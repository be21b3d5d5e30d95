import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import arrays_of, assert_same_run, description_of

FOLDER = {"dataset": "folder", "data_dir": "photos"}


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

    make_photos("other", seed=2)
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
    assert message in toy(**FOLDER, status=1).err
    assert not Path("logs_a").exists()


@pytest.mark.parametrize(
    ("unfreeze_from", "changing"), [(None, ("fc/fc_",)), ("conv3_0", ("conv3_0/", "fc/"))]
)
def test_finetuning_changes_only_the_unfrozen_layers(
    trained, command, make_photos, unfreeze_from, changing
):
    make_photos("photos", count=30)
    flags = FOLDER | {"recipe": "finetune", "init_from": trained, "unfreeze_from": unfreeze_from}
    result = command(**flags)
    source, tuned = arrays_of(trained), arrays_of("logs_test_110")
    for name in description_of(trained)["weights"]:
        assert np.array_equal(source[name], tuned[name]) != name.startswith(changing), name
    error = command("eval", "--json").json["top1_error"]
    assert error < 0.2 and f"{error:.2%}" in result.out
    assert "finished" in command(**flags).out
    assert "conv2_0" in command(**flags | {"unfreeze_from": "x"}, version="b", status=1).err
