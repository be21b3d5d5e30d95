"""The 6n+2 ResNet for CIFAR and its relatives (He et al., arXiv 1512.03385 and 1603.05027).

Functions and variable names are those of wenxinxu's resnet-in-tensorflow. Called by themselves,
they build exactly the original's graph. Training and evaluation run them through `ResNet`.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

import cifar10_input
from hyper_parameters import FLAGS, Settings, UserError
from trainkit.nn import layers
from trainkit.nn.network import BUILDING, EndPoints, Mode, Network
from trainkit.runtime import tf

BN_EPSILON = 0.001
PAPERS_BN_EPSILON = 1e-5  # Of the other blocks, as in Caffe and Torch.


def current_mode() -> Mode:
    """The mode of the network being built, or else the original's. Ask it for `.training`."""
    return BUILDING.get() or Mode(True, layers.Statistics("batch"), FLAGS.weight_decay)


def _network() -> Any:
    """The ResNet being built. A subclass may have a convolution or an activation of its own."""
    network = current_mode().network
    return network if isinstance(network, ResNet) else _ORIGINAL


def activation_summary(x: tf.Tensor) -> None:
    """Adds a histogram of `x`, and its share of zeros, to the summaries."""
    name = x.op.name
    with x.graph.name_scope(None):  # The op's name already holds the scope.
        x = tf.cast(x, tf.float32)
        tf.summary.histogram(name + "/activations", x)
        tf.summary.scalar(name + "/sparsity", tf.reduce_mean(tf.cast(tf.equal(x, 0), tf.float32)))


def _he() -> Any:
    if _network().initializer != "he":
        return None
    return tf.variance_scaling_initializer(2, "fan_in", "untruncated_normal")


def create_variables(
    name: str, shape: Sequence[int], initializer: Any = None, is_fc_layer: bool = False
) -> tf.Variable:
    """Returns a variable with weight decay. As in the original, `is_fc_layer` changes nothing."""
    if initializer is None:
        initializer = _he() or tf.glorot_uniform_initializer()
    regularizer = layers.l2_penalty(current_mode().weight_decay)
    return tf.get_variable(name, shape, initializer=initializer, regularizer=regularizer)


def output_layer(input_layer: tf.Tensor, num_labels: int) -> tf.Tensor:
    """The fully connected layer: [batch, features] to [batch, num_labels] logits."""
    first = _he() or tf.variance_scaling_initializer(1.0, "fan_in", "uniform")
    weights = create_variables("fc_weights", [input_layer.shape[-1], num_labels], first, True)
    bias = create_variables("fc_bias", [num_labels], tf.zeros_initializer())
    return tf.matmul(input_layer, weights) + bias


def batch_normalization_layer(input_layer: tf.Tensor, dimension: int) -> tf.Tensor:
    """Normalises each of the `dimension` channels."""
    statistics, gamma = current_mode().statistics, _network().fixed_gamma
    epsilon = BN_EPSILON if _network().kind.as_original else PAPERS_BN_EPSILON
    return layers.batch_norm(input_layer, dimension, statistics, epsilon, gamma)


def _conv(x: tf.Tensor, filter_shape: Sequence[int], stride: int) -> tf.Tensor:
    filters = create_variables("conv", _network().filter_shape(filter_shape, stride))
    return _network().convolution(x, filters, stride)


def _bn_relu(x: tf.Tensor) -> tf.Tensor:
    return _network().activation(batch_normalization_layer(x, x.shape[-1]))


def conv_bn_relu_layer(
    input_layer: tf.Tensor, filter_shape: Sequence[int], stride: int
) -> tf.Tensor:
    """relu(bn(conv(x))). `filter_shape` is [height, width, channels in, channels out]."""
    return _bn_relu(_conv(input_layer, filter_shape, stride))


def bn_relu_conv_layer(
    input_layer: tf.Tensor, filter_shape: Sequence[int], stride: int
) -> tf.Tensor:
    """conv(relu(bn(x))), the pre-activation order."""
    return _conv(_bn_relu(input_layer), filter_shape, stride)


def residual_block(
    input_layer: tf.Tensor, output_channel: int, first_block: bool = False
) -> tf.Tensor:
    """Two 3x3 layers and a shortcut. Doubling the channels halves the image."""
    input_channel = input_layer.shape[-1]
    if output_channel not in (input_channel, 2 * input_channel):
        raise ValueError(
            f"A block keeps or doubles its {input_channel} channels, but got {output_channel}."
        )
    stride = output_channel // input_channel

    with tf.variable_scope("conv1_in_block"):
        shape = [3, 3, input_channel, output_channel]
        if first_block:  # conv0 has just applied batch norm and ReLU.
            residual = _conv(input_layer, shape, stride)
        else:
            residual = bn_relu_conv_layer(input_layer, shape, stride)

    with tf.variable_scope("conv2_in_block"):
        residual = bn_relu_conv_layer(residual, [3, 3, output_channel, output_channel], 1)

    shortcut = input_layer
    if stride == 2:
        shortcut = _doubled(tf.nn.avg_pool(shortcut, 2, 2, "VALID"))
    return residual + shortcut


def _doubled(x: tf.Tensor) -> tf.Tensor:
    """Adds as many channels of zeros as there are channels, half on each side."""
    before = x.shape[-1] // 2
    return tf.pad(x, [[0, 0], [0, 0], [0, 0], [before, x.shape[-1] - before]])


# The choices of --block. Only the original's needs to know whether it is the first.


def preact(x: tf.Tensor, channels: int, stride: int, is_first: bool) -> tf.Tensor:
    return residual_block(x, channels, is_first)


def _conv_bn_relu_conv_bn(x: tf.Tensor, channels: int, stride: int) -> tf.Tensor:
    with tf.variable_scope("conv1_in_block"):
        x = conv_bn_relu_layer(x, [3, 3, x.shape[-1], channels], stride)
    with tf.variable_scope("conv2_in_block"):
        return batch_normalization_layer(_conv(x, [3, 3, channels, channels], 1), channels)


def postact(x: tf.Tensor, channels: int, stride: int, is_first: bool) -> tf.Tensor:
    """He et al. 2015, with the shortcut of their option A: every second pixel."""
    shortcut = x if stride == 1 else _doubled(tf.nn.avg_pool(x, 1, stride, "VALID"))
    return _network().activation(_conv_bn_relu_conv_bn(x, channels, stride) + shortcut)


def plain(x: tf.Tensor, channels: int, stride: int, is_first: bool) -> tf.Tensor:
    return _network().activation(_conv_bn_relu_conv_bn(x, channels, stride))


def _projecting(x: tf.Tensor, convolutions: list[tuple[int, int]], stride: int) -> tf.Tensor:
    """Pre-activation layers, each given as kernel and channels, and a shortcut that may project."""
    (kernel, channels), *others = convolutions
    with tf.variable_scope("conv1_in_block"):
        activated = _bn_relu(x)
        net = _conv(activated, [kernel, kernel, x.shape[-1], channels], stride)
    for number, (kernel, channels) in enumerate(others, 2):
        with tf.variable_scope(f"conv{number}_in_block"):
            net = bn_relu_conv_layer(net, [kernel, kernel, net.shape[-1], channels], 1)
    if x.shape[-1] != channels:
        with tf.variable_scope("projection"):
            x = _conv(activated, [1, 1, x.shape[-1], channels], stride)
    return net + x


def bottleneck(x: tf.Tensor, channels: int, stride: int, is_first: bool) -> tf.Tensor:
    """He et al. 2016."""
    return _projecting(x, [(1, channels), (3, channels), (1, 4 * channels)], stride)


def wide(x: tf.Tensor, channels: int, stride: int, is_first: bool) -> tf.Tensor:
    """Zagoruyko and Komodakis, arXiv 1605.07146."""
    return _projecting(x, [(3, channels), (3, channels)], stride)


class Block(NamedTuple):
    """A unit, and what the network around it needs to know."""

    unit: Callable[[tf.Tensor, int, int, bool], tf.Tensor]
    ends_activated: bool = False  # Otherwise the last unit is followed by batch norm and ReLU.
    bare_stem: bool = False  # The first unit activates the stem's output itself.
    as_original: bool = False  # With the original's epsilon and padding, and not the papers'.
    layers: int = 2


BLOCKS = {
    "preact": Block(preact, as_original=True),
    "postact": Block(postact, ends_activated=True),
    "plain": Block(plain, ends_activated=True),
    "bottleneck": Block(bottleneck, bare_stem=True, layers=3),
    "wide": Block(wide, bare_stem=True),
}


@dataclasses.dataclass(frozen=True)
class ResNet(Network):
    num_residual_blocks: int = Settings.num_residual_blocks
    width: int = Settings.width
    block: str = Settings.block
    initializer: str = Settings.initializer
    normalization: str = Settings.normalization

    def normalize(self, pixels: tf.Tensor) -> tf.Tensor:
        """The other normalisations need stored values, so the body does them."""
        return cifar10_input.whitening_image(pixels) if self.normalization == "whiten" else pixels

    def weights_from_data(self, images: Any) -> dict[str, np.ndarray]:
        return cifar10_input.training_statistics(images, self.normalization)

    def body(self, images: tf.Tensor, mode: Mode) -> EndPoints:
        end_points = {}
        if self.normalization != "whiten":
            images = cifar10_input.standardize(images, self.normalization)
        with tf.variable_scope("conv0"):
            net = end_points["conv0"] = self.stem(images, mode)
            activation_summary(net)

        for stage in (1, 2, 3):
            channels = self.width * 2 ** (stage - 1)
            for index in range(self.num_residual_blocks):
                name, stride = f"conv{stage}_{index}", 2 if stage > 1 and index == 0 else 1
                with tf.variable_scope(name):
                    net = end_points[name] = self.unit(net, channels, stride, name == "conv1_0")
                    activation_summary(net)
                if name == self.last_end_point:
                    return end_points

        with tf.variable_scope("fc"):
            net = net if self.kind.ends_activated else _bn_relu(net)
            end_points["fc"] = tf.reduce_mean(tf.cast(net, tf.float32), [1, 2])
        return end_points

    def head(self, features: tf.Tensor, mode: Mode) -> tf.Tensor:
        with tf.variable_scope("fc"):
            return output_layer(features, self.num_classes)

    # The parts that a subclass is likely to replace.

    def stem(self, images: tf.Tensor, mode: Mode) -> tf.Tensor:
        shape = [3, 3, images.shape[-1], 16 if self.block == "wide" else self.width]
        layer = _conv if self.kind.bare_stem else conv_bn_relu_layer
        return layer(tf.cast(images, mode.dtype), shape, 1)

    def unit(self, net: tf.Tensor, channels: int, stride: int, is_first: bool) -> tf.Tensor:
        return self.kind.unit(net, channels, stride, is_first)

    def filter_shape(self, asked: Sequence[int], stride: int) -> Sequence[int]:
        return asked

    def convolution(self, x: tf.Tensor, filters: tf.Tensor, stride: int) -> tf.Tensor:
        if stride == 1 or filters.shape[0] == 1 or self.kind.as_original:
            return layers.conv2d(x, filters, stride)
        # The papers pad every side. With a stride, TensorFlow's SAME would pad two sides only.
        margin = [filters.shape[0] // 2] * 2
        return layers.conv2d(tf.pad(x, [[0, 0], margin, margin, [0, 0]]), filters, stride, "VALID")

    def activation(self, x: tf.Tensor) -> tf.Tensor:
        return tf.nn.relu(x)

    @property
    def kind(self) -> Block:
        if not isinstance(kind := BLOCKS.get(self.block), Block):
            raise UserError(
                f"--block must be one of {', '.join(BLOCKS)}, not {self.block!r}. "
                "Each is a Block(...) in the table BLOCKS of resnet.py."
            )
        return kind

    @property
    def fixed_gamma(self) -> float | None:
        return None  # Batch norm learns it.

    @property
    def title(self) -> str:
        depth = 3 * self.kind.layers * self.num_residual_blocks + (4 if self.block == "wide" else 2)
        block = f"{self.block} " if self.block != "preact" else ""
        width = f" of width {self.width}" if self.width != 16 else ""
        return f"{block}{type(self).__name__}-{depth}{width}"

    @classmethod
    def unused_fields(cls) -> list[str]:
        return ["normalization"] * (cls.normalize is not ResNet.normalize)

    def check(self, settings: Settings) -> None:
        size, data = self.image_size, settings.dataset
        if data != "folder" and size != 32:
            raise UserError(f"--image_size={size} is for photos. The ResNet sees {data} at 32.")
        if size % 4 or self.width % 2:
            raise UserError("The ResNet's --image_size must be a multiple of 4, and --width even.")


_ORIGINAL = ResNet(block="preact", initializer="glorot", normalization="whiten")


@dataclasses.dataclass(frozen=True)
class Options:
    """What `inference` can do besides the original's network. None leaves the mode as it is."""

    statistics: layers.Statistics | None = None
    weight_decay: float | None = None
    num_classes: int = 10
    width: int = 16


def inference(
    input_tensor_batch: tf.Tensor, n: int, reuse: bool, *, options: Options = Options()
) -> tf.Tensor:
    """The logits of `ResNet` with 6n+2 layers. `reuse` shares an earlier call's weights."""
    mode = current_mode()
    if statistics := options.statistics:
        mode = dataclasses.replace(
            mode, statistics=statistics, training=statistics.mode != "moving"
        )
    if options.weight_decay is not None:
        mode = dataclasses.replace(mode, weight_decay=options.weight_decay)
    network = dataclasses.replace(
        _ORIGINAL, num_residual_blocks=n, width=options.width, num_classes=options.num_classes
    )
    with tf.variable_scope(tf.get_variable_scope(), reuse=reuse, auxiliary_name_scope=False):
        return network.build(input_tensor_batch, mode).logits


def test_graph(train_dir: str = "logs") -> None:
    """Writes the graph of the n=2 network, for `tensorboard --logdir <train_dir>`."""
    with tf.Graph().as_default() as graph:
        inference(tf.placeholder(tf.float32, [128, 32, 32, 3], "images"), 2, reuse=False)
        tf.summary.FileWriter(train_dir, graph).close()
