import csv
import json
import runpy

import huggingface_hub.constants
import numpy as np
import pytest
from helpers import REFERENCE, arrays_of, events_of, ops_without_a_gpu_kernel, save_plainly
from PIL import Image

from cifar10_train import Train
from inception_v3 import InceptionV3, inception_v3, inception_v3_base
from trainkit.model import loading
from trainkit.model.classifier import Classifier
from trainkit.nn import weights
from trainkit.nn.layers import Statistics
from trainkit.nn.network import Mode
from trainkit.runtime import tf
from trainkit.training import start


@pytest.fixture
def session():
    with tf.Graph().as_default(), tf.Session() as session:
        yield session


@pytest.fixture
def seeded():
    return runpy.run_path(str(REFERENCE / "seeded_weights.py"))


def test_grids_and_size_are_the_papers(session):
    logits, points = inception_v3(
        tf.placeholder(tf.float32, [None, 299, 299, 3]), is_training=False
    )
    grids = [points[name].shape.as_list()[1:] for name in ("Mixed_5d", "Mixed_6e", "Mixed_7c")]
    assert grids == [[35, 35, 288], [17, 17, 768], [8, 8, 2048]] and logits.shape[1] == 1000
    body = [v for v in tf.global_variables() if "Logits" not in v.name]
    assert sum(v.shape.num_elements() for v in body) == 21_802_784  # As Keras counts its own.


def test_the_base_stops_at_its_end_point_and_checks_its_arguments(session):
    images = tf.zeros([1, 107, 107, 3])
    net, points = inception_v3_base(images, "Mixed_5b", min_depth=20, depth_multiplier=0.25)
    assert list(points)[-1] == "Mixed_5b" and net.shape[-1] == 20 + 20 + 24 + 20
    assert not any("Mixed_5c" in v.name for v in tf.global_variables())
    for arguments in ({"final_endpoint": "Mixed_8"}, {"depth_multiplier": 0}):
        with pytest.raises(ValueError):
            inception_v3_base(images, **arguments)


def test_the_base_takes_is_training(session):
    images = tf.constant(np.random.default_rng(0).normal(size=(4, 31, 31, 3)), tf.float32)

    def first_image(count, is_training):
        with tf.variable_scope("", reuse=tf.AUTO_REUSE):
            options = {"scope": "InceptionV3", "is_training": is_training}
            return inception_v3_base(images[:count], "Conv2d_2a_3x3", **options)[0][0]

    moving = [first_image(count, False) for count in (1, 4)]
    assert not tf.get_collection(tf.GraphKeys.UPDATE_OPS)
    by_batch = [first_image(count, True) for count in (1, 4)]
    assert len(tf.get_collection(tf.GraphKeys.UPDATE_OPS)) == 8
    squares = sum(tf.nn.l2_loss(v) for v in tf.global_variables() if "weights" in v.name)
    session.run(tf.global_variables_initializer())
    assert np.allclose(*session.run(moving), atol=1e-5) and not np.allclose(*session.run(by_batch))
    assert np.isclose(*session.run([tf.losses.get_regularization_loss(), 4e-5 * squares]))


@pytest.mark.parametrize(("classes", "global_pool"), [(0, True), (None, False), (7, True)])
def test_global_pool_and_features_without_classes(session, classes, global_pool):
    side = inception_v3.default_image_size + 64 * global_pool
    images = tf.zeros([1, side, side, 3])
    net, points = inception_v3(
        images, classes, False, global_pool=global_pool, create_aux_logits=not classes
    )
    features = points["global_pool" if global_pool else "AvgPool_1a"]
    assert net.shape == ([1, 7] if classes else [1, 1, 1, 2048]) and (net is features) != bool(
        classes
    )
    assert any("Logits" in v.name for v in tf.global_variables()) == bool(classes)
    grid = np.random.default_rng(0).random(points["Mixed_7c"].shape)
    assert grid.shape[1] == (10 if global_pool else 8)
    pooled = session.run(features, {points["Mixed_7c"]: grid})
    np.testing.assert_allclose(pooled, grid.mean(axis=(1, 2), keepdims=True), atol=1e-5)


def test_initial_values_weight_decay_and_dropout(session):
    seed = tf.placeholder(tf.int64, [2])
    images = tf.constant(np.random.default_rng(0).normal(size=(8, 139, 139, 3)), tf.float32)
    with Mode(True, Statistics("update"), 4e-5, seed=seed).applied():
        _, points = inception_v3(images, 100, depth_multiplier=0.25)
    session.run(tf.global_variables_initializer())
    values = session.run({v.op.name.removeprefix("InceptionV3/"): v for v in tf.global_variables()})
    for name, deviation in [
        ("Mixed_6a/Branch_0/Conv2d_1a_1x1/weights", np.sqrt(2.6 / (9 * 72))),
        ("AuxLogits/Conv2d_2a_1x1/weights", 0.01),
        ("AuxLogits/Conv2d_2b_1x1/weights", 0.001),
    ]:
        assert 1.95 * deviation < abs(values[name]).max() <= 2 * deviation
    squares = sum((w.astype(float) ** 2).sum() for n, w in values.items() if n.endswith("/weights"))
    assert session.run(tf.losses.get_regularization_loss()) == pytest.approx(
        2e-5 * squares, rel=1e-4
    )
    first, again, other = (session.run(points["PreLogits"], {seed: [0, i]}) for i in (1, 1, 2))
    assert (first == again).all() and (first != other).any()
    assert 0.17 < (first == 0).mean() < 0.3


def test_training_adds_the_auxiliary_loss(inception):
    # The auxiliary head starts near zero, so its loss is log(10). The main one is about that, too.
    losses = [loss for _, loss in events_of(inception)["train_loss"]]
    assert 0 < np.mean(losses) - 1.4 * np.log(10) < 0.8
    assert arrays_of(inception)["InceptionV3/AuxLogits/Conv2d_2b_1x1/biases"].any()


def test_init_from_at_another_size_replaces_only_the_auxiliary_head(inception, capsys):
    with start.opened(
        {"init_from": inception, "dataset": "shapes", "image_size": 200}, dict
    ) as opened:
        assert opened[0].first.description.network().title.endswith("x0.1 at 200 px")
    message = capsys.readouterr().err
    assert "The auxiliary head starts afresh: the image size differs" in message
    assert message.count("afresh") == 1


def test_it_resumes_bit_identical_and_every_op_has_a_gpu_kernel(inception):
    trainer = Train()
    trainer.train_with(is_use_ckpt=True, ckpt_path=inception / "model.ckpt-0")
    np.testing.assert_equal(arrays_of("logs_test_110"), arrays_of(inception))
    if not tf.test.is_built_with_cuda():
        pytest.skip("it resumes, but this build lists no GPU kernels")
    outputs = [*tf.nest.flatten(trainer.train_ops), trainer.variables.outputs.logits]
    assert ops_without_a_gpu_kernel(outputs) == set()


def test_offline_the_message_says_where_the_weights_go(command, monkeypatch, tmp_path):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    message = command("predict", ".", test_ckpt_path="pretrained:imagenet", status=1).err
    assert "timm/inception_v3.tv_in1k/resolve/393d84" in message
    place = tmp_path / message.split()[-1]
    place.parent.mkdir(parents=True)
    place.write_text("half a download")
    assert (
        "is damaged" in command("predict", ".", test_ckpt_path="pretrained:imagenet", status=1).err
    )


def test_layout_equals_slims(session):
    layout = json.loads((REFERENCE / "slim_layout.json").read_text())
    _, points = inception_v3(tf.zeros([1, 299, 299, 3]), 1001)
    assert {v.op.name: v.shape.as_list() for v in tf.global_variables()} == layout["variables"]
    assert {k: v.shape.as_list()[1:] for k, v in points.items()} == layout["end_points"]


@pytest.mark.parametrize(("prefix", "multiplier"), [("full/", 1), ("half/", 0.5)])
def test_end_points_equal_slims(seeded, session, prefix, multiplier):
    images = tf.placeholder(tf.float32, [None, 299, 299, 3])
    _, points = inception_v3(images, 1001, is_training=False, depth_multiplier=multiplier)
    make, variables = seeded["seeded_weight"], tf.global_variables()
    feeds = {v.initializer.inputs[1]: make(v.op.name, v.shape.as_list()) for v in variables}
    session.run([v.initializer for v in variables], feeds)
    ours = {}
    for name, value in session.run(points, {images: seeded["seeded_images"]()}).items():
        parts = {"": value}
        if value.ndim == 4:
            parts = {"/mean": value.mean(axis=(1, 2)), "/corner": value[:, 0, -1]}
        ours |= {prefix + name + part: array for part, array in parts.items()}
    expected = np.load(REFERENCE / "slim_end_points.npz")
    assert ours.keys() == {name for name in expected if name.startswith(prefix)}
    for name, value in ours.items():
        assert abs(value - expected[name]).max() <= 1e-3 * abs(expected[name]).max(), name


@pytest.fixture
def slim_arrays(seeded):
    """At half depth, which is four times as quick to write and to read."""
    declared = weights.declare(InceptionV3(image_size=299, num_classes=1001, depth_multiplier=0.5))
    assert (
        declared.keys()
        == json.loads((REFERENCE / "slim_layout.json").read_text())["variables"].keys()
    )
    return {name: seeded["seeded_weight"](name, weight.shape) for name, weight in declared.items()}


def test_a_slim_checkpoint_is_recognised(reference, seeded, slim_arrays, command, make_photos):
    arrays = slim_arrays
    arrays["global_step"] = np.int64(5)
    arrays["InceptionV3/Logits/Conv2d_1c_1x1/biases/ExponentialMovingAverage"] = np.zeros(1001)
    save_plainly(arrays, "slim/inception_v3.ckpt", tf.train.SaverDef.V1)

    restored = loading.load("slim/inception_v3.ckpt")
    with Classifier(restored) as classifier:
        logits = classifier.logits(seeded["seeded_images"](), is_prepared=True)
        black_and_white = np.uint8([0, 255])[:, None, None, None].repeat(299, 1).repeat(299, 2)
        prepared = classifier.session.run(
            classifier.prepared, {classifier.images: black_and_white.repeat(3, 3)}
        )
    np.testing.assert_allclose(prepared.mean(axis=(1, 2, 3)), [-1, 1], atol=1e-3)
    expected = np.load(REFERENCE / "slim_end_points.npz")["half/Logits"]
    assert abs(logits - expected).max() <= 1e-3 * abs(expected).max()
    assert restored.description.class_names[:2] == ("background", "tench")

    Image.new("RGB", (9, 9)).save("a.png")
    assert len(command("predict", "a.png", test_ckpt_path="slim", top_k=2000).rows) == 1001
    assert "[batch, 1001]" in command("export", test_ckpt_path="slim", output="model").out
    photos = make_photos("photos", count=2)
    command(recipe="finetune", init_from="slim", dataset="folder", data_dir=photos, train_steps=1)
    name = "InceptionV3/Mixed_5b/Branch_0/Conv2d_0a_1x1/weights"
    np.testing.assert_equal(arrays_of("logs_test_110")[name], arrays[name])


def test_slims_averages_slots_and_image_size_are_understood(seeded, command):
    declared = weights.declare(InceptionV3(image_size=224, num_classes=3, depth_multiplier=0.25))
    averaged = {name: seeded["seeded_weight"](name, w.shape) for name, w in declared.items()}
    arrays = {name: -array for name, array in averaged.items()}
    arrays |= {f"{name}/ExponentialMovingAverage": array for name, array in averaged.items()}
    for slot in ("Adagrad", "Adadelta", "Adadelta_1", "Ftrl", "Ftrl_1"):
        arrays[f"InceptionV3/Logits/Conv2d_1c_1x1/biases/{slot}"] = np.zeros(3, np.float32)
    save_plainly(arrays, "slim/model.ckpt-9")
    np.testing.assert_equal(loading.load("slim").weights, averaged)
    assert loading.load("slim").description.input_size == 224
    message = command("eval", test_ckpt_path="slim", status=1).err
    assert "Taking 224" in message and "Using the ExponentialMovingAverage" in message
    result = command("export", test_ckpt_path="slim", image_size=240, output="model")
    assert "[batch, 240, 240, 3]" in result.out and "Taking" not in result.err


def test_imagenet_weights_give_timms_answers(reference, seeded, command):
    restored = loading.load("pretrained:imagenet")
    with Classifier(restored) as classifier:
        logits = classifier.logits(seeded["seeded_images"](), is_prepared=True)
    expected = np.load(reference / "reference/inception/timm_logits.npz")["logits"]
    np.testing.assert_allclose(logits, expected, atol=2e-3)

    names = restored.description.class_names
    assert len(set(names)) == 1000 and names[134] == "crane (134)"
    rows = command(
        "predict", reference / "imagenet_sample", test_ckpt_path="pretrained:imagenet"
    ).rows
    ours = {row["path"].split("/")[-1]: row["label"] for row in rows}
    with (reference / "reference/inception/timm_top1.csv").open() as file:
        agreed = [
            ours[row["file"]] == names[int(row["timm_index"])] for row in csv.DictReader(file)
        ]
    assert len(agreed) == 52 and sum(agreed) >= 51


def test_finetuning_tells_ants_from_bees(reference, command):
    result = command(recipe="finetune", dataset="folder", data_dir=reference / "photos")
    assert float(result.out.split("validation error: ")[1].split("%")[0]) <= 4
    bees = sorted((reference / "photos/val/bees").iterdir())[:10]
    assert sum(row["label"] == "bees" for row in command("predict", *bees).rows) >= 9
