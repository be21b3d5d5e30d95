import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import (
    ROOT,
    arrays_of,
    as_the_original_saves,
    contents_of,
    save_plainly,
    settings_of,
    write_cifar_pickles,
)
from PIL import Image

import cifar10_input
from hyper_parameters import UserError
from trainkit.data import batches, cifar, shapes
from trainkit.model import loading
from trainkit.runs import tensor_files
from trainkit.runtime import tf


@pytest.mark.parametrize(
    "name", ["", "checkpoint", "model.ckpt-89", "model.ckpt-89.data-00000-of-00001"]
)
def test_any_name_of_a_checkpoint_finds_it(trained, name):
    assert tensor_files.find(trained / name) == trained / "model.ckpt-89"


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("conv2_0/conv1_in_block/gamma", None, "missing conv2_0/conv1_in_block/gamma"),
        ("conv0/bias", np.zeros(16, np.float32), "surplus conv0/bias"),
        ("fc/beta", np.zeros(3, np.float32), "fc/beta is [3], not [64]"),
        ("fc/beta", np.full(64, np.nan, np.float32), "not finite: fc/beta"),
        ("conv3_1/conv1_in_block/beta", np.zeros(64, np.float32), "missing conv1_1/"),
    ],
)
def test_restoring_is_strict(trained, command, name, value, message):
    arrays = as_the_original_saves(trained) | {name: value}
    save_plainly({k: v for k, v in arrays.items() if v is not None}, "old/model.ckpt-1")
    assert message in command("predict", ".", test_ckpt_path="old", status=1).err
    assert message in command(init_from="old", dataset="shapes", status=1).err


@pytest.mark.parametrize("suffix", ["index", "data-00000-of-00001"])
@pytest.mark.parametrize("damage", ["cut", "flip", "remove"])
def test_a_damaged_file_is_named(trained, command, suffix, damage):
    shutil.copytree(trained, "run")
    file = Path(f"run/model.ckpt-89.{suffix}")
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 0xFF
    file.write_bytes(content[:100] if damage == "cut" else content)
    if damage == "remove":
        file.unlink()
    assert "model.ckpt-89" in command("eval", test_ckpt_path="run/model.ckpt-89", status=1).err


def test_a_newer_format_is_refused(toy, command, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("trainkit.runs.checkpoint.FORMAT_VERSION", 99)
        toy(train_steps=1)
    assert "newer release" in command("eval", version="a", status=1).err


@pytest.mark.parametrize("version", [tf.train.SaverDef.V1, tf.train.SaverDef.V2])
def test_statistics_for_the_original_come_from_the_training_images(trained, command, version):
    write_cifar_pickles("data")
    shutil.copy("data/data_batch_1", "data/test_batch")
    for number in range(2, 6):
        shutil.copy("data/data_batch_1", f"data/data_batch_{number}")
    save_plainly(as_the_original_saves(trained), "old/model.ckpt-89", version)
    before, flags = contents_of("old"), {"test_ckpt_path": "old", "data_dir": "data"}
    measured = command("eval", "--json", test_batch_size=1, **flags)
    assert "moving statistics" in measured.err and contents_of("old") == before
    # The test set is the training set here, so its batch statistics are the measured ones.
    by_batch = command("eval", "--json", "--batch_statistics", **flags)
    assert measured.json["loss"] == pytest.approx(by_batch.json["loss"], rel=1e-3)


def test_init_from_keeps_the_body_and_replaces_the_head(trained, command, make_photos):
    flags = {"init_from": trained, "train_steps": 1, "init_lr": 1e-9}
    assert "afresh" not in command(version="same", dataset="shapes", **flags).err
    result = command(version="new", dataset="folder", data_dir=make_photos("photos"), **flags)
    assert "ResNet-8" in result.err and "the classes differ" in result.err
    source, same, new = map(arrays_of, (trained, "logs_same", "logs_new"))
    np.testing.assert_allclose(same["fc/fc_weights"], source["fc/fc_weights"], atol=1e-6)
    np.testing.assert_allclose(new["conv0/conv"], source["conv0/conv"], atol=1e-6)
    assert new["fc/fc_weights"].shape == (64, 2) and new["Variable"] == 1
    assert (
        "Continuing" in command(version="same", dataset="shapes", **flags | {"train_steps": 2}).err
    )
    assert "ResNet-8" in command(dataset="shapes", num_residual_blocks=3, **flags, status=1).err


def test_a_short_run_from_trained_weights_measures_statistics_on_many_images(train):
    train(train_steps=1, init_lr=1e-12)
    train(train_steps=1, init_lr=1e-12, version="b", init_from="logs_a", augment="none")
    images, _ = shapes.generate(6000, seed=0)
    with batches.Step(0, 0).drawing():
        sample = cifar10_input.whitening_image(images[batches.rows(6000, 1000)])
    arrays = arrays_of("logs_b")
    convolved = tf.nn.conv2d(sample, arrays["conv0/conv"], 1, "SAME")
    np.testing.assert_allclose(
        arrays["conv0/moving_mean"], np.mean(convolved, (0, 1, 2)), atol=2e-5
    )


def test_images_that_the_weights_have_seen_cannot_be_held_out(toy):
    toy(validation_size=100)
    for flags in ({"init_from": "logs_a", "version": "b"}, {"is_use_ckpt": True, "train_steps": 9}):
        assert "Use --validation_size=100," in toy(validation_size=101, **flags, status=1).err
    assert "validation error" in toy(validation_size=100, init_from="logs_a", version="b").out


def test_weights_of_unknown_origin_may_have_seen_the_held_out_images(trained, command):
    write_cifar_pickles("data")
    save_plainly(as_the_original_saves(trained), "old/model.ckpt-89")
    result = command(init_from="old", data_dir="data", validation_size=10, train_steps=1)
    assert "does not record its training images" in result.err


@pytest.mark.parametrize("model", ["pretrained:cifar10", "pretrained:resnet32"])
def test_a_shipped_model_has_seen_every_training_image(reference, command, model):
    flags = {"init_from": model, "data_dir": reference / "cifar10", "validation_size": 5000}
    assert "far too low" in command(**flags, train_steps=1, status=1).err


def test_an_unfinished_run_is_called_so_and_an_untrained_one_must_be_named(trained, train, command):
    shutil.copytree(ROOT / "tests/data/format_1/logs_classic", "logs_old")
    shutil.copytree(trained, "logs_new", ignore=shutil.ignore_patterns("model.ckpt-89*"))
    Image.new("RGB", (9, 9)).save("a.png")
    for number, words in enumerate(("eval", "predict a.png", "export --output=model{}")):
        assert "step 2 of 8" in command(*words.format(number).split(), version="old").err
        message = command(*words.split(), version="new", status=1).err
        assert "step 0 of 90" in message and "untrained" in message
        named = command(*words.split(), test_ckpt_path="logs_new/model.ckpt-0")
        assert "step 0 of 90" in named.err
    assert "untrained" in command(init_from="logs_new", dataset="shapes", status=1).err
    assert "step 2 of 8" in train(init_from="logs_old", width=2).err
    assert "unfinished" not in command("predict", "a.png", test_ckpt_path=trained).err


def test_a_checkpoint_that_overrules_the_version_is_named(trained, command):
    Path("logs_a").symlink_to(trained)
    assert "and not the run" not in command("inspect", version="a", test_ckpt_path="logs_a").err
    overruled = command("inspect", version="b", test_ckpt_path="logs_a").err
    assert "Using logs_a/model.ckpt-89, and not the run of --version=b." in overruled


def test_ten_classes_are_not_called_cifars_if_other_data_is_given(trained, command):
    save_plainly(as_the_original_saves(trained), "fork/model.ckpt-89")
    Image.new("RGB", (9, 9)).save("a.png")
    result = command("predict", "a.png", test_ckpt_path="fork", dataset="shapes")
    assert result.rows[0]["label"].startswith("class_") and "labels.txt" in result.err


def test_init_from_keeps_the_image_size(toy, command, make_photos):
    photos = {"dataset": "folder", "data_dir": make_photos("photos"), "train_steps": 2}
    toy(**photos, image_size=16)
    assert "image_size=16" in command(**photos, recipe="finetune", init_from="logs_a").err
    assert settings_of("test_110")["image_size"] == 16
    assert "photos of 16 px" in toy(init_from="logs_a", version="small").err
    assert "records its size" in command("eval", version="a", image_size=32, status=1).err


def test_a_fork_of_the_original_takes_its_statistics_from_its_own_photos(
    train, command, make_photos
):
    photos = {"dataset": "folder", "data_dir": "photos"}
    make_photos("photos/train", count=30)
    make_photos("photos/val", count=30, seed=1)
    train(**photos, train_steps=60)
    save_plainly(as_the_original_saves("logs_a"), "fork/model.ckpt-59")
    own = command("eval", "--json", version="a").json
    fork = command("eval", "--json", test_ckpt_path="fork", **photos)
    assert "in this order: disc, rows" in fork.err and own["top1_error"] < 0.15
    assert fork.json["loss"] == pytest.approx(own["loss"], abs=0.05)
    # In batches of one class each, this would be near chance.
    by_batch = command("eval", "--json", "--batch_statistics", version="a", test_batch_size=30).json
    assert by_batch["top1_error"] == pytest.approx(own["top1_error"], abs=0.07)

    assert "Give --dataset" in command("predict", "photos", test_ckpt_path="fork", status=1).err
    assert (
        "own data" in command("predict", ".", test_ckpt_path="fork", dataset="shapes", status=1).err
    )
    assert len(command("predict", "photos/val", test_ckpt_path="fork", **photos).rows) == 60


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("1:rose: red\n0:daisy\n", ("daisy", "rose: red")),
        ("\ufeff0 : été \r\n\r\n1:été", ("été (0)", "été (1)")),
        ("daisy\nrose\n\n", ("daisy", "rose")),
        ("1\trose\n0 daisy", ("daisy", "rose")),
        ("7 up\ncola", ("7 up", "cola")),
        ("1:daisy\n2:rose", None),
        ("0:daisy\nrose", None),
        ("daisy", None),
    ],
)
def test_labels_beside_a_foreign_checkpoint_name_its_classes(text, names):
    save_plainly({"conv1_0/x": np.zeros(1), "fc/fc_bias": np.zeros(2)}, "old/model.ckpt")
    Path("old/labels.txt").write_bytes(text.encode())
    if names:
        assert loading.load("old").description.class_names == names
    else:
        with pytest.raises(UserError, match="one line for each"):
            loading.load("old")


def test_the_originals_resnet32_scores_as_published(reference, command):
    flags = {
        "test_ckpt_path": reference / "checkpoints/resnet32_tf1",
        "data_dir": reference / "cifar10",
    }
    original = command("eval", "--json", "--batch_statistics", **flags).json
    assert original["top1_error"] == pytest.approx(0.0831, abs=0.0005)
    ours = command("eval", "--json", test_batch_size=333, **flags).json
    assert ours["top1_error"] == pytest.approx(0.0811, abs=0.0005)
    assert (ours["images"], ours["step"]) == (10000, 79999)


def test_the_shipped_resnet32_scores_as_its_recorded_run(reference, command):
    [recorded] = command("compare", "--json", ROOT / "results/resnet32").json
    flags = {"test_ckpt_path": "pretrained:resnet32", "data_dir": reference / "cifar10"}
    error = command("eval", "--json", **flags).json["top1_error"]
    assert error == pytest.approx(recorded["error_mean"], abs=0.0003) and error < 0.085


def test_the_shipped_model_names_real_images(reference, command):
    images, labels = cifar.read(cifar.CIFAR10, str(reference / "cifar10"))[1]
    os.mkdir("testdata")
    for index in range(500):
        Image.fromarray(images[index]).save(f"testdata/{index:03}.png")
    rows = command("predict", test_ckpt_path="pretrained:cifar10").rows
    truth = np.array(cifar.CIFAR10.class_names)[labels[:500]]
    assert np.mean(truth == [row["label"] for row in rows]) > 0.91


def test_a_checkpoint_holds_no_path_and_no_name_and_works_without_them(
    trained, command, make_photos, tmp_path
):
    photos = make_photos(tmp_path / "holiday")
    (photos / "disc/0_1.png").rename(photos / "disc/anna.png")
    flags = {"dataset": "folder", "data_dir": photos, "init_from": trained, "version": "a"}
    command(**flags, train_steps=2)
    command("--is_use_ckpt", version="b", ckpt_path=tmp_path / "logs_a", train_steps=3)
    secrets = ("anna", "holiday", tmp_path.name, trained.parent.name)
    stored = b"".join(file.read_bytes() for file in Path().glob("logs_*/model.ckpt-*"))
    assert stored and not [secret for secret in secrets if secret.encode() in stored]
    assert all(secret in Path("logs_a/private.json").read_text() for secret in secrets)

    os.remove("logs_a/private.json")
    assert "Give --data_dir" in command("eval", version="a", status=1).err
    assert command("eval", "--json", version="a", data_dir=photos).json["split"] == "validation"
    command(**flags, train_steps=3)
    np.testing.assert_equal(arrays_of("logs_a"), arrays_of("logs_b"))


@pytest.mark.parametrize("model", ["pretrained:cifar10", "pretrained:resnet32"])
def test_a_shipped_model_needs_no_data(command, model):
    Image.new("RGB", (50, 40), "skyblue").save("sky.jpg")
    rows = command("predict", "sky.jpg", test_ckpt_path=model, top_k=10).rows
    assert sorted(row["label"] for row in rows) == list(cifar.CIFAR10.class_names)
    assert os.listdir() == ["sky.jpg"]
