"""Temperatures, suspect labels, heat maps, and names in pictures."""

import csv
import os
from pathlib import Path

import numpy as np
import pytest
from helpers import FAST, TINY, description_of
from matplotlib.text import Text
from PIL import Image

import cifar10_train
from cifar10_train import Train
from trainkit import plots
from trainkit.data import cifar, shapes
from trainkit.runtime import tf


@pytest.fixture
def drawn(monkeypatch):
    figures, png = [], plots._png
    monkeypatch.setattr(plots, "_png", lambda figure: figures.append(figure) or png(figure))
    return figures


def test_the_temperature_is_the_best_on_the_validation_images(toy, command):
    toy(calibrate=True, validation_size=500, train_steps=150, label_smoothing=0.5)
    images, labels = (part[-500:] for part in shapes.generate(6000, seed=0))
    logs = np.log(cifar10_train.load("logs_a", model="toy:Toy").predict(images))

    def loss(factor):
        return np.mean(
            np.log(np.exp(factor * logs).sum(axis=1)) - factor * logs[range(500), labels]
        )

    assert description_of("logs_a")["temperature"] < 0.8 and loss(0.95) > loss(1) < loss(1.05)
    scores = command("eval", "--json", version="a", split="validation").json
    assert scores["loss"] == pytest.approx(loss(1), rel=1e-4)


def test_test_images_have_no_say_in_the_temperature(train, toy, trained, make_photos):
    assert description_of(trained)["temperature"] == 1
    make_photos("photos/train"), make_photos("photos/test", seed=1)
    assert "not calibrated" in toy(calibrate=True, dataset="folder", data_dir="photos").err
    assert description_of("logs_a")["temperature"] == 1
    train(**FAST, model="resnet", version="fast", train_steps=1, small_images="")
    assert description_of("logs_fast")["temperature"] == 0.5

    class Squared(Train):
        def loss(self, logits, labels):
            return tf.reduce_mean(tf.square(logits - tf.one_hot(labels, 10)))

    flags = {"model": "resnet", "version": "own", "train_steps": 1, "small_images": ""}
    Squared().train_with(**TINY | FAST | flags)
    assert description_of("logs_own")["temperature"] == 1


def test_the_shipped_model_is_as_sure_as_it_is_right(reference, command):
    flags = {"test_ckpt_path": "pretrained:cifar10", "data_dir": reference / "cifar10"}
    scores = command("eval", "--json", **flags).json
    assert scores["calibration_error"] < 0.02 and scores["temperature"] == 0.54


def test_wrong_labels_are_listed_first_and_pictures_hold_no_absolute_path(
    trained, command, make_photos, drawn, real_curves
):
    names = ("Tomato___Early_blight", "Tomato___Late_blight")
    photos = make_photos("photos/train", names, count=25).absolute()
    make_photos("photos/test", names[::-1], count=2, seed=1)
    changed = {
        (photos / names[0] / f"0_{i}.png").rename(photos / names[1] / f"{i}.png") for i in (3, 4)
    }
    command(recipe="finetune", init_from=trained, data_dir=photos.parent, epochs=40, init_lr=0.1)
    temperature = description_of("logs_test_110")["temperature"]
    command(
        recipe="finetune", init_from=trained, data_dir=photos.parent, train_steps=1, version="b"
    )
    tuned, fitted = (
        np.log(cifar10_train.load(run).predict(photos.glob("*/*"))).var(axis=1).mean()
        for run in ("logs_test_110", "logs_b")
    )
    assert temperature > 1.2 and tuned == pytest.approx(fitted, rel=0.05)

    command("eval", version="b", output="report")
    rows = list(csv.DictReader(Path("report/suspect_labels.csv").read_text().splitlines()))
    assert {Path(row["path"]) for row in rows[:2]} == changed
    texts = {text.get_text().replace("\n", "") for figure in drawn for text in figure.findobj(Text)}
    assert {*names, f"test/{names[0]}/1_0.png", f"train/{names[1]}/3.png"} <= texts
    (photos / names[1] / "3.png").rename(photos / names[0] / "3.png")
    assert "moved or relabelled" in command("eval", version="b", split="train").err
    assert "earlier report" in command("eval", test_ckpt_path=trained, output="report").err
    assert not [text for text in texts if Path.cwd().name in text]


def test_names_are_kept_apart_and_drawn_in_any_font_that_has_them(drawn, capsys):
    long = ["x" * 60 + middle + "y" * 60 for middle in "ab"]
    # Matplotlib's STIX font has this hiragana, and no font has a letter for an unassigned code.
    names = [*long, "\u306e", "\U000e0fff"]
    plots.confusion_matrix(np.eye(4, dtype=int), np.ones(4), names, "title")
    labels = drawn[0].axes[0].get_yticklabels()
    assert len({label.get_text() for label in labels}) == 4
    assert labels[2].get_text() == names[2] and len(labels[2].get_fontfamily()) > 1
    assert labels[3].get_text() == r"\U000e0fff" and "No installed font" in capsys.readouterr().err


def peaks(command, monkeypatch, model, images):
    """Where each image's heat map is highest, as fractions of its height and width."""
    found = []
    monkeypatch.setattr(plots, "heat_map", lambda photo, heat, *texts: found.append(heat) or b"")
    os.makedirs("placed", exist_ok=True)
    for number, image in enumerate(images):
        Image.fromarray(image).save(f"placed/{number:03}.png")
    command("predict", "placed", test_ckpt_path=model, output="heat")
    return np.array([np.unravel_index(heat.argmax(), heat.shape) for heat in found]) / len(found[0])


def in_corners(objects, side, background):
    corners = np.array([divmod(number % 4, 2) for number in range(len(objects))])
    images = np.zeros((len(objects), side, side, 3), np.uint8) + background
    for image, thing, (top, left) in zip(
        images, objects, corners * (side - len(objects[0])), strict=True
    ):
        image[top : top + len(thing), left : left + len(thing)] = thing
    return images, corners


@pytest.mark.parametrize("fitted", [False, True])
def test_the_heat_map_peaks_on_the_object(trained, train, command, monkeypatch, fitted):
    stripes = np.indices((12, 12, 3))[:2] // 2 % 2 * 150 + 30
    noise = np.random.default_rng(0).integers(60, 180, (64, 32, 32, 3), np.uint8)
    labels = np.arange(64) // 4 % 2
    images, corners = in_corners(stripes[labels], 32, noise)
    np.savez("a.npz", x_train=images, y_train=labels)
    if fitted:
        command(recipe="finetune", init_from=trained, data_dir="a.npz", version="a")
    else:
        train(dataset="folder", data_dir="a.npz", train_steps=60, augment="none")
    assert np.mean((peaks(command, monkeypatch, "logs_a", images[:16]) > 0.5) == corners[:16]) > 0.9


def test_the_shipped_models_heat_map_peaks_on_real_objects(reference, command, monkeypatch):
    _, (photos, labels) = cifar.read(cifar.CIFAR10, reference / "cifar10")
    horses = [np.asarray(Image.fromarray(x).resize((15, 15))) for x in photos[labels == 7][:20]]
    images, corners = in_corners(horses, 32, 128)
    found = peaks(command, monkeypatch, "pretrained:cifar10", images)
    assert np.mean(((found > 0.5) == corners).all(axis=1)) >= 0.8


def test_inceptions_heat_maps_are_drawn_and_not_classified_again(inception, command):
    for folder in ("a", "b"):
        os.mkdir(folder)
        Image.fromarray(shapes.generate(1, seed=0)[0][0]).save(f"{folder}/x.png")
    assert len(command("predict", ".", test_ckpt_path=inception, output="out").rows) == 2
    assert sorted(os.listdir("out")) == ["0001_x.heat.png", "0002_x.heat.png"]
    assert len(command("predict", ".", test_ckpt_path="pretrained:cifar10", output="out").rows) == 2
    assert len(os.listdir("out")) == 4
