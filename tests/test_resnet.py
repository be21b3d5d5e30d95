import inspect
import json
import os
from pathlib import Path

import numpy as np
import pytest
from helpers import (
    REFERENCE,
    arrays_of,
    in_file_order,
    run_python,
    save_plainly,
    write_cifar_pickles,
)

import cifar10_input
import fast_resnet
import resnet
from cifar10_train import Train
from hyper_parameters import FLAGS
from trainkit.nn import layers, small_grids, winograd
from trainkit.nn.network import Mode
from trainkit.runtime import tf


@pytest.fixture
def session():
    with tf.Graph().as_default(), tf.Session() as session:
        yield session


def numpy_resnet(x, weights, n):
    """The network again, from the paper, without TensorFlow."""

    def conv(x, scope, stride=1):
        pad = (1, 1) if stride == 1 else (0, 1)
        padded = np.pad(x, [(0, 0), pad, pad, (0, 0)])
        windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (1, 2))
        return np.einsum(
            "nhwcij,ijco->nhwo", windows[:, ::stride, ::stride], weights[scope + "/conv"]
        )

    def bn_relu(x, scope):
        normal = (x - x.mean((0, 1, 2))) / np.sqrt(x.var((0, 1, 2)) + 0.001)
        return np.maximum(normal * weights[scope + "/gamma"] + weights[scope + "/beta"], 0)

    x = bn_relu(conv(x, "conv0"), "conv0")
    for stage, block in np.ndindex(3, n):
        first, second = (f"conv{stage + 1}_{block}/conv{i}_in_block" for i in (1, 2))
        stride = 2 if stage and not block else 1
        y = conv(bn_relu(x, first) if stage or block else x, first, stride)
        if stride == 2:
            x = (x[:, ::2, ::2] + x[:, 1::2, ::2] + x[:, ::2, 1::2] + x[:, 1::2, 1::2]) / 4
            x = np.pad(x, [(0, 0)] * 3 + [(x.shape[3] // 2,) * 2])
        x = x + conv(bn_relu(y, second), second)
    return bn_relu(x, "fc").mean((1, 2)) @ weights["fc/fc_weights"] + weights["fc/fc_bias"]


def test_logits_and_weight_decay_match_numpy(session):
    FLAGS.weight_decay = 0.01
    images = tf.placeholder(tf.float32, [None, 8, 8, 3])
    logits = resnet.inference(images, 2, False)
    random = np.random.default_rng(0)
    weights = {v.op.name: random.normal(0, 0.3, v.shape) for v in tf.global_variables()}
    session.run([v.assign(weights[v.op.name]) for v in tf.global_variables()])
    x = random.normal(size=(5, 8, 8, 3))
    np.testing.assert_allclose(
        session.run(logits, {images: x}), numpy_resnet(x, weights, 2), atol=1e-4
    )
    decayed = [w for name, w in weights.items() if not name.endswith(("beta", "gamma"))]
    expected = 0.01 * sum((w**2).sum() / 2 for w in decayed)
    assert session.run(tf.losses.get_regularization_loss()) == pytest.approx(expected, rel=1e-5)


def test_initial_values(session):
    resnet.inference(tf.zeros([1, 32, 32, 3]), 5, False)
    session.run(tf.global_variables_initializer())
    values = session.run({v.op.name: v for v in tf.global_variables()})
    assert sum(value.size for value in values.values()) == 464_154
    for name, limit in [
        ("fc/fc_weights", np.sqrt(3 / 64)),
        ("conv3_0/conv1_in_block/conv", np.sqrt(6 / (9 * 32 + 9 * 64))),
    ]:
        assert 0.95 * limit < abs(values[name]).max() <= limit
    assert not values["fc/fc_bias"].any() and not values["fc/beta"].any()
    assert (values["fc/gamma"] == 1).all()


def test_moving_statistics_follow_the_batches(session):
    x = np.random.default_rng(0).normal(3, 2, (64, 4, 4, 2)).astype(np.float32)

    def normalize(mode, reuse):
        with tf.variable_scope("bn", reuse=reuse), Mode(True, layers.Statistics(mode)).applied():
            return resnet.batch_normalization_layer(tf.constant(x), 2)

    by_batch, by_average = normalize("update", False), normalize("moving", True)
    session.run(tf.global_variables_initializer())
    assert session.run(by_average).mean() == pytest.approx(3, abs=0.2)
    for _ in range(100):
        session.run(tf.get_collection(tf.GraphKeys.UPDATE_OPS))
    expected = (x - x.mean((0, 1, 2))) / x.std((0, 1, 2))
    np.testing.assert_allclose(session.run([by_average, by_batch]), [expected] * 2, atol=0.01)


def test_options_add_moving_statistics_classes_and_width(session):
    def build(mode, reuse):
        options = resnet.Options(resnet.layers.Statistics(mode), 0.0, 3, 4)
        return resnet.inference(tf.zeros([2, 32, 32, 3]), 1, reuse, options=options)

    assert build("update", False).shape == build("moving", True).shape == [2, 3]
    shapes = {v.op.name: v.shape for v in tf.global_variables()}
    assert shapes["fc/moving_mean"] == [16] and not tf.losses.get_regularization_losses()
    assert len(tf.get_collection(tf.GraphKeys.UPDATE_OPS)) == 14


def test_a_block_refuses_other_channel_counts(session):
    with pytest.raises(ValueError, match="16 channels"):
        resnet.residual_block(tf.zeros([1, 8, 8, 16]), 48)


@pytest.mark.parametrize(
    "signature",
    [
        "activation_summary x",
        "create_variables name shape initializer is_fc_layer",
        "output_layer input_layer num_labels",
        "batch_normalization_layer input_layer dimension",
        "conv_bn_relu_layer input_layer filter_shape stride",
        "bn_relu_conv_layer input_layer filter_shape stride",
        "residual_block input_layer output_channel first_block",
        "inference input_tensor_batch n reuse",
    ],
)
def test_functions_keep_the_originals_arguments(signature):
    name, *arguments = signature.split()
    assert inspect.getfullargspec(getattr(resnet, name)).args == arguments


def test_graph_can_be_written_twice():
    resnet.test_graph()
    resnet.test_graph()
    events = tf.train.summary_iterator(str(next(Path("logs").iterdir())))
    graph = tf.GraphDef.FromString(next(event.graph_def for event in events if event.graph_def))
    assert "conv3_1/conv2_in_block/conv" in {node.name for node in graph.node}


def test_a_script_with_star_imports_works_and_importing_does_nothing(monkeypatch):
    os.mkdir("empty")  # The folder above may get Matplotlib's cache.
    monkeypatch.chdir("empty")
    result = run_python("""
from resnet import *
from hyper_parameters import *
from cifar10_input import *
import cifar10_train, hyper_parameters, os
assert tf.executing_eagerly() and not os.listdir()
FLAGS.version = "mine"
with tf.Graph().as_default(), tf.Session() as session:
    images = tf.ones([2, IMG_HEIGHT, IMG_WIDTH, 3])
    logits = inference(images, FLAGS.num_residual_blocks, reuse=False)
    session.run(tf.global_variables_initializer())
    print(session.run(logits).shape, train_dir, test_dir, hyper_parameters.train_dir)
""")
    assert result == ("(2, 10) logs_test_110/ testdata/ logs_mine/\n", "")


def test_the_fast_networks_first_layer_whitens_patches():
    images = np.random.default_rng(0).normal(size=(50, 9, 9, 3)).cumsum(axis=2)
    filters = fast_resnet.whitening_filters(images)
    windows = np.lib.stride_tricks.sliding_window_view(images, (2, 2), (1, 2))
    responses = np.einsum("nhwcij,ijco->nhwo", windows, filters).reshape(-1, 24)
    np.testing.assert_allclose(responses[:, :12], -responses[:, 12:])
    moments = responses[:, :12].T @ responses[:, :12] / len(responses)
    np.testing.assert_allclose(moments, np.eye(12), atol=0.01)


@pytest.mark.parametrize("side", range(1, winograd.MAX_SIDE + 1))
def test_winograd_equals_direct_convolution_with_its_gradients(session, side):
    random = np.random.default_rng(side)
    shapes = [(4, side, side, 5), (3, 3, 5, 7), (4, side, side, 7)]
    x, filters, upstream = (tf.constant(random.normal(size=shape), tf.float32) for shape in shapes)
    results = [winograd.conv3x3(x, filters), tf.nn.conv2d(x, filters, 1, "SAME")]
    ours, direct = session.run([[y, *tf.gradients(y, [x, filters], upstream)] for y in results])
    for actual, expected in zip(ours, direct, strict=True):
        assert abs(actual - expected).max() < 5e-4 * abs(expected).max()


@pytest.mark.parametrize("grid", [(2, 2), (3, 3), (7, 5)])
@pytest.mark.parametrize(("kernel", "padding"), [(2, "VALID"), (3, "SAME")])
def test_the_convolution_of_small_grids_has_tensorflows_gradients(session, grid, kernel, padding):
    def normal(*shape):
        return tf.constant(np.random.default_rng(shape).normal(size=shape), tf.float32)

    x, filters = normal(4, *grid, 5), normal(kernel, kernel, 5, 7)
    results = [small_grids.conv2d(x, filters, padding), tf.nn.conv2d(x, filters, 1, padding)]
    upstream = normal(*results[1].shape)
    gradients = [tf.gradients(y, [x, filters], upstream) for y in results]
    assert gradients[0][1].op.type != gradients[1][1].op.type
    for ours, direct in zip(*session.run(gradients), strict=True):
        np.testing.assert_allclose(ours, direct, atol=1e-4)


@pytest.mark.parametrize("size", [12, 28, 32])
def test_the_lean_network_has_2x2_filters_before_its_pools_and_the_fast_ones_grids(size):
    shapes = []
    for kind in (fast_resnet.FastResNet, fast_resnet.LeanResNet):
        with tf.Graph().as_default():
            outputs = kind(num_residual_blocks=1).build(tf.zeros([1, size, size, 3]), Mode())
            shapes.append([output.shape for output in outputs.end_points.values()])
            small = [v.op.name for v in tf.trainable_variables() if v.shape[:2] == [2, 2]]
    assert shapes[0] == shapes[1]
    assert small == ["conv0/conv", "conv2_0/conv1_in_block/conv", "conv3_0/conv1_in_block/conv"]


def test_elu_has_tensorflows_values_and_gradient(session):
    x = tf.linspace(-4.0, 4.0, 30)
    ours, theirs = session.run([[y, *tf.gradients(y, x)] for y in (layers.elu(x), tf.nn.elu(x))])
    np.testing.assert_allclose(ours, theirs, atol=1e-6)


def test_variables_equal_the_originals(session):
    resnet.inference(tf.zeros([1, 32, 32, 3]), 5, False)
    expected = json.loads((REFERENCE / "variables_n5.json").read_text())
    assert {v.op.name: v.shape.as_list() for v in tf.global_variables()} == expected


@pytest.mark.parametrize(
    ("n", "checkpoint", "results"),
    [
        (5, "resnet32_tf1/model.ckpt-79999", "resnet32.npz"),
        (1, "resnet8_v1_format/model.ckpt-199", "resnet8.npz"),
    ],
)
def test_a_plain_saver_gives_the_originals_logits(reference, session, n, checkpoint, results):
    FLAGS.data_dir = str(reference / "cifar10")
    images = cifar10_input.read_validation_data()[0][:1000]
    batch = tf.placeholder(tf.float32, [None, 32, 32, 3])
    logits = resnet.inference(batch, n, False)
    tf.train.Saver().restore(session, str(reference / "checkpoints" / checkpoint))
    ours = np.concatenate([session.run(logits, {batch: part}) for part in np.split(images, 8)])
    expected = np.load(reference / "reference/resnet" / results)["test_logits"]
    np.testing.assert_allclose(ours, expected, atol=2e-3)


@pytest.fixture
def losses(monkeypatch):
    """The cross-entropy and the weight decay before each update of the real loop."""
    found, step = [], Train.step

    def recorded_step(self, *arguments):
        l2 = sum(
            self.cluster.session.run(self.cluster.graph.get_collection("regularization_losses"))
        )
        loss, error = step(self, *arguments)
        found.append((loss - l2, l2))
        return loss, error

    monkeypatch.setattr(Train, "step", recorded_step)
    return found


def test_logits_and_three_updates_equal_the_originals_on_seeded_weights(
    command, monkeypatch, losses
):
    expected = np.load(REFERENCE / "seeded_resnet8.npz")
    images, random = (
        np.random.RandomState(0).standard_normal((8, 32, 32, 3)),
        np.random.RandomState(1),
    )
    with tf.Graph().as_default(), tf.Session() as session:
        logits = resnet.inference(tf.constant(images, tf.float32), 1, False)
        for v in sorted(tf.global_variables(), key=lambda v: v.op.name):
            v.load(0.1 * random.standard_normal(v.shape) + v.op.name.endswith("gamma"))
        np.testing.assert_allclose(session.run(logits), expected["logits"], atol=1e-4)
        os.mkdir("start")
        tf.train.Saver().save(session, "start/model.ckpt")

    monkeypatch.setattr(cifar10_input, "whitening_image", tf.identity)  # The original got them so.
    monkeypatch.setattr("trainkit.training.edits.whitens", lambda network: True)
    monkeypatch.setattr(Train, "generate_augment_train_batch", lambda *_: (images, np.arange(8)))
    write_cifar_pickles("cifar10_data")
    command(init_from="start", train_steps=3, train_batch_size=8)
    np.testing.assert_allclose(
        np.transpose(losses), [expected["cross_entropy"], expected["l2"]], atol=1e-4
    )


def test_the_training_loop_updates_as_the_original_does(reference, command, monkeypatch, losses):
    expected = np.load(reference / "reference/resnet/resnet32.npz")
    before = arrays_of(reference / "checkpoints/resnet32_tf1/model.ckpt-79999")
    weights = {k: v for k, v in before.items() if v.ndim and not k.endswith("Momentum")}
    save_plainly(weights, "start/model.ckpt")

    in_order = in_file_order(lambda step, count: step * count + np.arange(count))
    monkeypatch.setattr(Train, "generate_augment_train_batch", in_order)
    monkeypatch.setattr("trainkit.model.classifier.STATISTICS_IMAGES", 10)  # Updates use none.
    command(
        init_from="start",
        data_dir=reference / "cifar10",
        train_steps=3,
        checkpoint_secs=0,
        validation_size=10,
    )
    cross_entropy, l2 = np.transpose(losses)
    np.testing.assert_allclose(cross_entropy, expected["cross_entropy"], atol=1e-4)
    np.testing.assert_allclose(l2, expected["l2"], atol=1e-4)
    after = arrays_of("logs_test_110/model.ckpt-1")
    for name, start in weights.items():
        target = expected[f"after_two_updates/{name}"]
        assert np.linalg.norm(after[name] - target) <= 0.01 * np.linalg.norm(target - start), name
