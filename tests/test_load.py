import os
import runpy
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT, probabilities_of
from PIL import Image

import cifar10_train
from hyper_parameters import UserError
from trainkit.data import shapes
from trainkit.runtime import tf


@pytest.fixture(scope="module")
def shipped():
    return cifar10_train.load("pretrained:cifar10")


def test_every_form_of_an_image_is_prepared_as_the_command_does(trained, command):
    model, images = cifar10_train.load(trained), shapes.generate(3, seed=1)[0]
    turned = Image.Exif()
    turned[0x0112] = 6
    Image.fromarray(images[0]).resize((90, 50)).save("0.png")
    Image.fromarray(images[1]).resize((900, 600)).save("1.jpg", exif=turned)
    Image.fromarray(images[2, :, :, 0].astype(np.uint16) * 16).save("2.png")
    files = sorted(Path().glob("?.*"))
    expected = probabilities_of(command("predict", *files, test_ckpt_path=trained, top_k=10).rows)
    assert model.class_names == list(shapes.CLASS_NAMES)
    for given in (files, map(str, files), [Image.open(file) for file in files]):
        np.testing.assert_allclose(model.predict(given), expected, atol=2e-6)
    loaded = [Image.open(file).copy() for file in files]
    np.testing.assert_allclose(model.predict(loaded), expected, atol=0.03)
    array = np.asarray(loaded[0])
    for given in (array, [array], array[None], "0.png"):
        np.testing.assert_allclose(model.predict(given), expected[:1], atol=2e-6)
    assert model.predict([]).shape == (0, 10)
    for wrong in (array / 255, array.transpose(2, 0, 1), array[:0], ".", "gone.png", None):
        with pytest.raises(UserError):
            model.predict(wrong)

    head = [tf.train.load_variable(str(trained), f"fc/fc_{name}") for name in ("weights", "bias")]
    odds = np.exp(model.features(files) @ head[0] + head[1])
    np.testing.assert_allclose(odds / odds.sum(axis=1, keepdims=True), expected, atol=1e-5)


def test_apply_builds_twice_in_the_callers_graph_and_has_true_gradients(shipped):
    images = shapes.generate(2, seed=1)[0]
    with tf.Graph().as_default() as graph, tf.Session() as session, tf.variable_scope("mine"):
        pixels = tf.placeholder(tf.float32, [None, 32, 32, 3])
        logits, end_points = shipped.apply(pixels)
        (slope,) = tf.gradients(logits[:, 3], pixels)
        moved, _ = shipped.apply(pixels + 0.01 * tf.sign(slope))
        assert not graph.get_collection("variables") and tf.summary.merge_all() is None
        assert end_points["conv0"].shape.as_list() == [None, 15, 15, 64]
        wanted = tf.nn.softmax(logits), (moved - logits)[:, 3], slope
        probabilities, change, gradient = session.run(wanted, {pixels: images})
    np.testing.assert_allclose(probabilities, shipped.predict(images), atol=1e-5)
    np.testing.assert_allclose(0.01 * abs(gradient).sum(axis=(1, 2, 3)), change, rtol=0.05)

    with tf.GradientTape() as tape:
        tape.watch(eager := tf.constant(images, tf.float32))
        score = shipped.apply(eager)[0][:, 3]
    np.testing.assert_allclose(tape.gradient(score, eager), gradient, atol=1e-5)
    with pytest.raises(UserError, match="32, 32, 3"):
        shipped.apply(np.zeros((1, 40, 40, 3)))


def run_example(name, *words, monkeypatch, capsys):
    script = ROOT / "examples" / name
    assert len(script.read_text().splitlines()) < 30
    monkeypatch.setattr("sys.argv", [name, *map(str, words)])
    runpy.run_path(str(script))
    return capsys.readouterr().out.splitlines()


def test_the_adversarial_example_changes_the_answer_with_small_steps(shipped, monkeypatch, capsys):
    Image.fromarray(image := shapes.generate(1, seed=1)[0][0]).save("a.png")
    before, after = run_example("adversarial.py", "a.png", monkeypatch=monkeypatch, capsys=capsys)
    assert abs(np.asarray(Image.open("adversarial.png"), int) - image).max() == 8
    old, new = (
        shipped.class_names[k] for k in shipped.predict(["a.png", "adversarial.png"]).argmax(1)
    )
    assert old != new and old in before and new in after


def test_the_search_example_finds_photos_of_the_same_kind(
    trained, make_photos, monkeypatch, capsys
):
    folder, query = make_photos("photos"), make_photos("others", seed=1) / "rows/1_0.png"
    found = run_example(
        "similar_photos.py", trained, query, folder, monkeypatch=monkeypatch, capsys=capsys
    )
    assert [line.split(os.sep)[1] for line in found] == ["rows"] * 5
