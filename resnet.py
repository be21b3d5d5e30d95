"""The 6n+2 pre-activation ResNet for CIFAR (He et al., arXiv 1512.03385 and 1603.05027).

Functions and variable names are those of wenxinxu's resnet-in-tensorflow. Called by themselves,
they build exactly the original's graph. Training and evaluation run them through `ResNet`.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import cifar10_input
from hyper_parameters import FLAGS, Settings, UserError
from trainkit.nn import layers
from trainkit.nn.network import BUILDING, EndPoints, Mode, Network
from trainkit.runtime import tf

BN_EPSILON = 0.001


def current_mode() -> Mode:
    """The mode of the network being built, or else the original's. Ask it for `.training`."""
    return BUILDING.get() or Mode(True, layers.Statistics("batch"), FLAGS.weight_decay)


def _network() -> Any:
    """The ResNet being built. A subclass may have a convolution or an activation of its own."""
    network = current_mode().network
    return network if isinstance(network, ResNet) else ResNet()


def activation_summary(x: tf.Tensor) -> None:
    """Adds a histogram of `x`, and its share of zeros, to the summaries."""
    name = x.op.name
    with x.graph.name_scope(None):  # The op's name already holds the scope.
        x = tf.cast(x, tf.float32)
        tf.summary.histogram(name + "/activations", x)
        tf.summary.scalar(name + "/sparsity", tf.reduce_mean(tf.cast(tf.equal(x, 0), tf.float32)))


def create_variables(
    name: str, shape: Sequence[int], initializer: Any = None, is_fc_layer: bool = False
) -> tf.Variable:
    """Returns a variable with weight decay. As in the original, `is_fc_layer` changes nothing."""
    initializer = tf.glorot_uniform_initializer() if initializer is None else initializer
    regularizer = layers.l2_penalty(current_mode().weight_decay)
    return tf.get_variable(name, shape, initializer=initializer, regularizer=regularizer)


def output_layer(input_layer: tf.Tensor, num_labels: int) -> tf.Tensor:
    """The fully connected layer: [batch, features] to [batch, num_labels] logits."""
    uniform = tf.variance_scaling_initializer(1.0, "fan_in", "uniform")
    weights = create_variables("fc_weights", [input_layer.shape[-1], num_labels], uniform, True)
    bias = create_variables("fc_bias", [num_labels], tf.zeros_initializer())
    return tf.matmul(input_layer, weights) + bias


def batch_normalization_layer(input_layer: tf.Tensor, dimension: int) -> tf.Tensor:
    """Normalises each of the `dimension` channels."""
    statistics, gamma = current_mode().statistics, _network().fixed_gamma
    return layers.batch_norm(input_layer, dimension, statistics, BN_EPSILON, gamma)


def _conv(x: tf.Tensor, filter_shape: Sequence[int], stride: int) -> tf.Tensor:
    return _network().convolution(x, create_variables("conv", filter_shape), stride)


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
        before = input_channel // 2
        shortcut = tf.nn.avg_pool(shortcut, 2, 2, "VALID")
        shortcut = tf.pad(shortcut, [[0, 0], [0, 0], [0, 0], [before, input_channel - before]])
    return residual + shortcut


@dataclasses.dataclass(frozen=True)
class ResNet(Network):
    num_residual_blocks: int = Settings.num_residual_blocks
    width: int = Settings.width

    def normalize(self, pixels: tf.Tensor) -> tf.Tensor:
        return cifar10_input.whitening_image(pixels)

    def body(self, images: tf.Tensor, mode: Mode) -> EndPoints:
        end_points = {}
        with tf.variable_scope("conv0"):
            net = end_points["conv0"] = self.stem(images, mode)
            activation_summary(net)

        for stage in (1, 2, 3):
            channels = self.width * 2 ** (stage - 1)
            for index in range(self.num_residual_blocks):
                name = f"conv{stage}_{index}"
                with tf.variable_scope(name):
                    net = end_points[name] = self.block(net, channels, name == "conv1_0")
                    activation_summary(net)
                if name == self.last_end_point:
                    return end_points

        with tf.variable_scope("fc"):
            end_points["fc"] = tf.reduce_mean(tf.cast(_bn_relu(net), tf.float32), [1, 2])
        return end_points

    def head(self, features: tf.Tensor, mode: Mode) -> tf.Tensor:
        with tf.variable_scope("fc"):
            return output_layer(features, self.num_classes)

    # The parts that a subclass is likely to replace.

    def stem(self, images: tf.Tensor, mode: Mode) -> tf.Tensor:
        shape = [3, 3, images.shape[-1], self.width]
        return conv_bn_relu_layer(tf.cast(images, mode.dtype), shape, 1)

    def block(self, net: tf.Tensor, channels: int, first_block: bool) -> tf.Tensor:
        return residual_block(net, channels, first_block)

    def convolution(self, x: tf.Tensor, filters: tf.Tensor, stride: int) -> tf.Tensor:
        return layers.conv2d(x, filters, stride)

    def activation(self, x: tf.Tensor) -> tf.Tensor:
        return tf.nn.relu(x)

    @property
    def fixed_gamma(self) -> float | None:
        return None  # Batch norm learns it.

    @property
    def title(self) -> str:
        width = f" of width {self.width}" if self.width != 16 else ""
        return f"{type(self).__name__}-{6 * self.num_residual_blocks + 2}{width}"

    def check(self, settings: Settings) -> None:
        size, data = self.image_size, settings.dataset
        if data != "folder" and size != 32:
            raise UserError(f"--image_size={size} is for photos. The ResNet sees {data} at 32.")
        if size % 4 or self.width % 2:
            raise UserError("The ResNet's --image_size must be a multiple of 4, and --width even.")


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
    network = ResNet(n, options.width, num_classes=options.num_classes)
    with tf.variable_scope(tf.get_variable_scope(), reuse=reuse, auxiliary_name_scope=False):
        return network.build(input_tensor_batch, mode).logits


def test_graph(train_dir: str = "logs") -> None:
    """Writes the graph of the n=2 network, for `tensorboard --logdir <train_dir>`."""
    with tf.Graph().as_default() as graph:
        inference(tf.placeholder(tf.float32, [128, 32, 32, 3], "images"), 2, reuse=False)
        tf.summary.FileWriter(train_dir, graph).close()
