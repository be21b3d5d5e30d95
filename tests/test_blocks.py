import itertools
from pathlib import Path

import numpy as np
import pytest
from helpers import arrays_of, assert_same_run

import resnet
from trainkit.data import cifar, shapes
from trainkit.model.classifier import Classifier
from trainkit.nn import weights
from trainkit.runs.checkpoint import Checkpoint, Description
from trainkit.runtime import tf

BLOCKS = ["postact", "plain", "bottleneck", "wide"]


def checkpoint_of(network, arrays):
    parts = {name: weight.part for name, weight in weights.declare(network).items()}
    names = cifar.CIFAR10.class_names
    return Checkpoint(
        "", Description("resnet", "original", vars(network), names, 32, 1, parts), arrays
    )


def from_the_papers(x, values, block):
    """Each network at n=2, in NumPy. It takes the weights in the order in which it needs them."""

    def conv(x, stride=1):
        filters = next(values)
        side = len(filters)
        padded = np.pad(x, [(0, 0), (side // 2,) * 2, (side // 2,) * 2, (0, 0)])
        windows = np.lib.stride_tricks.sliding_window_view(padded, (side, side), (1, 2))
        return np.einsum(
            "nhwcij,ijco->nhwo", windows[:, ::stride, ::stride], filters, optimize=True
        )

    def bn(x):
        beta, gamma, mean, variance = itertools.islice(values, 4)
        return (x - mean) / np.sqrt(variance + 1e-5) * gamma + beta

    def bn_relu(x):
        return np.maximum(bn(x), 0)

    is_pre = block in ("bottleneck", "wide")
    x = conv((x - next(values)) / next(values))
    x = x if is_pre else bn_relu(x)
    for stage, index in np.ndindex(3, 2):
        stride = 2 if stage and not index else 1
        if is_pre:
            y = conv(bn_relu(conv(activated := bn_relu(x), stride)))
            y = conv(bn_relu(y)) if block == "bottleneck" else y
            x = y + (x if x.shape == y.shape else conv(activated, stride))
        else:
            y = bn(conv(bn_relu(conv(x, stride))))
            added = (y.shape[3] - x.shape[3]) // 2
            shortcut = np.pad(x[:, ::stride, ::stride], [(0, 0)] * 3 + [(added, added)])
            x = np.maximum(y + shortcut * (block == "postact"), 0)
    return (bn_relu(x) if is_pre else x).mean((1, 2)) @ next(values) + next(values)


@pytest.mark.parametrize("block", BLOCKS)
def test_logits_equal_the_papers_network(block):
    network, random = resnet.ResNet(2, 4, block, "he", "pixel_mean"), np.random.default_rng(0)
    arrays = {
        name: np.float32(
            random.normal(size=w.shape) * 0.2 if w.decays else random.uniform(0.5, 1, w.shape)
        )
        for name, w in weights.declare(network).items()
    }
    images = random.integers(0, 4, (3, 32, 32, 3), np.uint8)
    with Classifier(checkpoint_of(network, arrays)) as classifier:
        expected = from_the_papers(images, iter(arrays.values()), block)
        np.testing.assert_allclose(classifier.logits(images), expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    ("flags", "parameters", "title"),
    [
        ("", 464_154, "ResNet-32"),
        ("--block=postact --num_residual_blocks=3", 269_722, "postact ResNet-20"),
        ("--block=plain --num_residual_blocks=18", 1_727_962, "plain ResNet-110"),
        ("--block=bottleneck --num_residual_blocks=18", 1_703_258, "bottleneck ResNet-164"),
        (
            "--block=wide --width=160 --num_residual_blocks=4",
            36_479_194,
            "wide ResNet-28 of width 160",
        ),
    ],
)
def test_sizes_are_the_published_ones(command, flags, parameters, title):
    result = command("inspect", "--json", *flags.split()).json
    assert (result["parameters"], result["network"]) == (parameters, title)


@pytest.mark.parametrize("block", BLOCKS)
def test_each_block_learns_resumes_exactly_and_exports(train, command, during, block):
    flags = {
        "recipe": "he2015",
        "block": block,
        "width": 8,
        "train_size": 20,
        "train_batch_size": 20,
    }
    flags |= {"train_steps": 40, "report_freq": 100, "augment": "none", "init_lr": 0.05}
    history = train(**flags, version="whole")

    def interrupt():
        raise KeyboardInterrupt

    during(30, interrupt)
    train(**flags, status=130)
    train(**flags)
    assert_same_run("whole", "a")
    scores = command("eval", "--json", version="a", split="train").json
    assert scores["images"] == 20 and scores["top1_error"] <= 0.2, history
    command("export", version="a", output="model")
    images, labels = shapes.generate(1000, seed=1)
    answers = tf.compat.v2.saved_model.load("model").signatures["serving_default"](
        tf.constant(images)
    )
    assert f"error: {np.mean(np.argmax(answers['probabilities'], 1) != labels):.2%}" in history.out


@pytest.mark.parametrize("normalization", ["pixel_mean", "channels"])
def test_he_initialisation_and_the_training_mean(train, normalization):
    train(
        recipe="he2015",
        normalization=normalization,
        width=16,
        train_steps=1,
        init_lr=1e-9,
        validation_size=1000,
    )
    arrays, images = arrays_of("logs_a"), shapes.generate(6000, seed=0)[0][:5000]
    axes = 0 if normalization == "pixel_mean" else (0, 1, 2)
    np.testing.assert_allclose(arrays["input/mean"], images.mean(axes), rtol=1e-5)
    np.testing.assert_allclose(
        arrays["input/deviation"], images.std(axes) if axes else 128, rtol=1e-5
    )
    filters = arrays["conv3_0/conv1_in_block/conv"]
    assert (
        filters.std() == pytest.approx(np.sqrt(2 / (9 * 32)), rel=0.03)
        and filters.max() > 3 * filters.std()
    )


def test_a_resnet_20_trained_in_pytorch_gives_its_logits_and_its_error(reference, command):
    theirs = np.load(reference / "reference/resnet_2015/resnet20.npz")
    arrays = {"fc/fc_weights": theirs["linear.weight"], "fc/fc_bias": theirs["linear.bias"]}
    arrays["input/mean"] = 255 * np.float32([0.485, 0.456, 0.406])
    arrays["input/deviation"] = 255 * np.float32([0.229, 0.224, 0.225])
    scopes = {"conv0": "{}1"}
    for stage, index, layer in itertools.product((1, 2, 3), range(3), (1, 2)):
        scopes[f"conv{stage}_{index}/conv{layer}_in_block"] = f"layer{stage}.{index}.{{}}{layer}"
    names = {
        "beta": "bias",
        "gamma": "weight",
        "moving_mean": "running_mean",
        "moving_variance": "running_var",
    }
    for ours, pattern in scopes.items():
        arrays[f"{ours}/conv"] = theirs[f"{pattern.format('conv')}.weight"]
        arrays |= {f"{ours}/{a}": theirs[f"{pattern.format('bn')}.{b}"] for a, b in names.items()}
    checkpoint = checkpoint_of(resnet.ResNet(3, 16, "postact", "he", "channels"), arrays)
    images = cifar.read(cifar.CIFAR10, str(reference / "cifar10"))[1][0][:1000]
    with Classifier(checkpoint) as classifier:
        np.testing.assert_allclose(classifier.logits(images), theirs["test_logits"], atol=2e-3)
    checkpoint.write(prefix := Path("model.ckpt"))
    scores = command("eval", "--json", test_ckpt_path=prefix, data_dir=reference / "cifar10").json
    assert scores["top1_wrong"] == 827
