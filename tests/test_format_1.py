"""Runs that release 0.1.1 stored. tests/data/README.md says how they were made."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT, arrays_of, description_of, events_of
from PIL import Image

import hyper_parameters

STORED = ROOT / "tests/data/format_1"
COMMANDS = json.loads((STORED / "commands.json").read_text())
[EARLIER_FAST_RECIPE] = re.findall("`(--variant=fast .*?)`", (ROOT / "CHANGELOG.md").read_text())


@pytest.fixture(autouse=True)
def stored(tmp_path, isolated):
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)


def sample(location):
    arrays = arrays_of(location)
    names = [name for name in sorted(arrays) if f"{name}/Momentum" in arrays or "whitening" in name]
    return np.concatenate([arrays[name].ravel()[:8] for name in names])


def error_of(name):
    """How far the run ends from the stored end, as a part of the way that was left to go."""
    end, stopped = np.load("ends.npz")[name], sample(STORED / f"logs_{name}/model.ckpt-2")
    return np.linalg.norm(sample(f"logs_{name}") - end) / np.linalg.norm(stopped - end)


def assert_ends_as_it_would_have(name):
    # It is 0 on the CPU that stored the runs. Others round differently, and a ReLU then flips.
    assert error_of(name) < 0.08


@pytest.mark.parametrize("change", [{"seed": 1}, {"padding_size": 1}, {"decay_step0": 5}])
def test_a_slight_change_would_be_noticed_here(command, change):
    command("--is_use_ckpt", version="classic", **change)
    assert error_of("classic") > 0.08


@pytest.mark.parametrize("name", COMMANDS)
def test_the_same_command_ends_where_that_release_would_have_whatever_the_defaults_now(
    command, edit_default, monkeypatch, name
):
    for setting, value in {"decay_step0": 1, "padding_size": 4, "weight_decay": 0.1}.items():
        edit_default(setting, value)
    changed = {"init_lr": 0.5, "augmentation": "random", "small_images": "", "label_smoothing": 0}
    monkeypatch.setitem(
        hyper_parameters.RECIPES, "fast", hyper_parameters.RECIPES["fast"] | changed
    )
    message = command(*COMMANDS[name].split(), version=name).err
    assert "at step 3" in message and "Kept from the checkpoint" in message
    assert_ends_as_it_would_have(name)
    assert "is finished" in command(*COMMANDS[name].split(), version=name).out


@pytest.mark.parametrize("name", ["classic", "fast", "photos"])
def test_a_new_run_gets_the_weights_that_it_got_then(command, name):
    shutil.rmtree(f"logs_{name}")
    upgrade = {"fast": EARLIER_FAST_RECIPE, "photos": "--augment=crop,flip"}.get(name, "")
    command(*upgrade.split(), *COMMANDS[name].split(), version=name)
    assert_ends_as_it_would_have(name)


def test_it_opens_in_every_command(command):
    flags = {"version": "photos", "data_dir": "photos"}
    scores = command("eval", "--json", **flags).json
    assert (scores["step"], scores["split"], scores["images"]) == (2, "validation", 2)
    assert len(command("predict", "photos", **flags).rows) == 12
    assert "[batch, 16, 16, 3]" in command("export", output="model", **flags).out
    tuned = command(init_from="logs_photos", dataset="shapes", image_size=32, train_steps=1)
    assert "ResNet-8 of width 2" in tuned.err


def test_its_private_part_moves_out_and_a_changed_flag_is_still_refused(command):
    words = [*COMMANDS["photos"].split(), "--version=photos"]
    assert "seed was 0 and is now 1" in command(*words, seed=1, status=1).err
    command(*words)
    assert "0.png" not in json.dumps(description_of("logs_photos"))
    assert "disc/0.png" in Path("logs_photos/private.json").read_text()


def test_it_keeps_its_crop_and_knows_its_photos_after_they_are_saved_again(command):
    command(*COMMANDS["photos"].split(), version="photos")
    assert description_of("logs_photos")["crop_fraction"] == 0.875
    for path in Path("photos").glob("*/*.png"):
        Image.open(path).save(path, compress_level=0)
    scores = command(
        "eval", "--json", test_ckpt_path="logs_photos/model.ckpt-2", data_dir="photos"
    ).json
    assert (scores["split"], scores["images"]) == ("validation", 2)


def test_is_use_ckpt_continues_it_and_extends_it(command):
    command("--is_use_ckpt", version="classic")
    assert_ends_as_it_would_have("classic")
    assert events_of("logs_classic")["learning_rate"][-1] == (8, pytest.approx(0.001))
    assert command("eval", "--json", version="old").json["step"] == 5
    command("--is_use_ckpt", version="old", train_steps=9)
    rows = Path("logs_old/old_error.csv").read_text().split()[1:]
    assert [row.split(",")[1] for row in rows] == ["0", "4", "8", "9"]
