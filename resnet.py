"""The 6n+2 pre-activation ResNet for CIFAR (He et al., arXiv 1512.03385 and 1603.05027).

Functions and variable names are those of wenxinxu's resnet-in-tensorflow. Without `options`,
each function builds exactly the original's graph.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from hyper_parameters import FLAGS
from trainkit import layers, winograd
from trainkit.runtime import tf

BN_EPSILON = 0.001
FAST_GAMMA = 3.0  # With inputs this wide, ELU is a ReLU with a rounded corner.
XAVIER = tf.glorot_uniform_initializer()


@dataclasses.dataclass(frozen=True)
class Options:
    statistics: layers.Statistics = layers.Statistics("batch")
    weight_decay: float | None = None  # None takes FLAGS.weight_decay.
    num_classes: int = 10
    width: int = 16  # Channels of the first stage.
    fast: bool = False  # The fast recipe's network: whitened patches, max pools, ELU, fixed gamma.
    dtype: tf.DType = tf.float32  # Of the activations. Weights and logits are always float32.
    winograd: bool = False  # The same convolutions by fewer multiplications, on small grids.


ORIGINAL = Options()


def activation_summary(x: tf.Tensor) -> None:
    """Adds a histogram of `x`, and its share of zeros, to the summaries."""
    name = x.op.name
    with x.graph.name_scope(None):  # The op's name already holds the scope.
        x = tf.cast(x, tf.float32)
        tf.summary.histogram(name + "/activations", x)
        tf.summary.scalar(name + "/sparsity", tf.reduce_mean(tf.cast(tf.equal(x, 0), tf.float32)))


def create_variables(
    name: str,
    shape: Sequence[int],
    initializer: Any = XAVIER,
    is_fc_layer: bool = False,
    *,
    options: Options = ORIGINAL,
) -> tf.Variable:
    """Returns a variable with weight decay. As in the original, `is_fc_layer` changes nothing."""
    weight_decay = FLAGS.weight_decay if options.weight_decay is None else options.weight_decay
    regularizer = layers.l2_penalty(weight_decay)
    return tf.get_variable(name, shape, initializer=initializer, regularizer=regularizer)


def output_layer(
    input_layer: tf.Tensor, num_labels: int, *, options: Options = ORIGINAL
) -> tf.Tensor:
    """The fully connected layer: [batch, features] to [batch, num_labels] logits."""
    uniform = tf.variance_scaling_initializer(1.0, "fan_in", "uniform")
    shape = [input_layer.shape[-1], num_labels]
    weights = create_variables("fc_weights", shape, uniform, True, options=options)
    bias = create_variables("fc_bias", [num_labels], tf.zeros_initializer(), options=options)
    return tf.matmul(input_layer, weights) + bias


def batch_normalization_layer(
    input_layer: tf.Tensor, dimension: int, *, options: Options = ORIGINAL
) -> tf.Tensor:
    """Normalises each of the `dimension` channels."""
    gamma = FAST_GAMMA if options.fast else None
    return layers.batch_norm(
        input_layer, dimension, options.statistics, epsilon=BN_EPSILON, fixed_gamma=gamma
    )


def _conv(x: tf.Tensor, filter_shape: Sequence[int], stride: int, options: Options) -> tf.Tensor:
    filters = create_variables("conv", filter_shape, options=options)
    if not options.fast:
        return layers.conv2d(x, filters, stride)
    is_small = options.winograd and x.shape[1] <= winograd.MAX_SIDE
    x = winograd.conv3x3(x, filters) if is_small else layers.conv2d(x, filters)
    return tf.nn.max_pool(x, stride, stride, "VALID") if stride > 1 else x


def _bn_relu(x: tf.Tensor, options: Options) -> tf.Tensor:
    x = batch_normalization_layer(x, x.shape[-1], options=options)
    return layers.elu(x) if options.fast else tf.nn.relu(x)


def conv_bn_relu_layer(
    input_layer: tf.Tensor, filter_shape: Sequence[int], stride: int, *, options: Options = ORIGINAL
) -> tf.Tensor:
    """relu(bn(conv(x))). `filter_shape` is [height, width, channels in, channels out]."""
    return _bn_relu(_conv(input_layer, filter_shape, stride, options), options)


def bn_relu_conv_layer(
    input_layer: tf.Tensor, filter_shape: Sequence[int], stride: int, *, options: Options = ORIGINAL
) -> tf.Tensor:
    """conv(relu(bn(x))), the pre-activation order."""
    return _conv(_bn_relu(input_layer, options), filter_shape, stride, options)


def residual_block(
    input_layer: tf.Tensor,
    output_channel: int,
    first_block: bool = False,
    *,
    options: Options = ORIGINAL,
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
            residual = _conv(input_layer, shape, stride, options)
        else:
            residual = bn_relu_conv_layer(input_layer, shape, stride, options=options)

    with tf.variable_scope("conv2_in_block"):
        shape = [3, 3, output_channel, output_channel]
        residual = bn_relu_conv_layer(residual, shape, 1, options=options)

    shortcut = input_layer
    if stride == 2:
        before = input_channel // 2
        shortcut = tf.nn.avg_pool(shortcut, 2, 2, "VALID")
        shortcut = tf.pad(shortcut, [[0, 0], [0, 0], [0, 0], [before, input_channel - before]])
    return residual + shortcut


def inference(
    input_tensor_batch: tf.Tensor, n: int, reuse: bool, *, options: Options = ORIGINAL
) -> tf.Tensor:
    """The logits of the ResNet with 6n+2 layers. `reuse` shares an earlier call's weights."""
    net = input_tensor_batch
    with tf.variable_scope("conv0", reuse=reuse):
        if options.fast:
            filters = tf.get_variable("whitening", [2, 2, 3, 24], trainable=False)
            net = tf.nn.relu(layers.conv2d(net, filters, padding="VALID"))
        net = tf.cast(net, options.dtype)
        shape = [3, 3, net.shape[-1], options.width]
        net = conv_bn_relu_layer(net, shape, 2 if options.fast else 1, options=options)
        activation_summary(net)

    for stage in (1, 2, 3):
        channels = options.width * 2 ** (stage - 1)
        for block in range(n):
            with tf.variable_scope(f"conv{stage}_{block}", reuse=reuse):
                net = residual_block(net, channels, stage == 1 and block == 0, options=options)
                activation_summary(net)

    with tf.variable_scope("fc", reuse=reuse):
        net = tf.cast(_bn_relu(net, options), tf.float32)
        features = tf.reduce_mean(net, [1, 2])
        features = layers.mark_features(features / FAST_GAMMA if options.fast else features)
        return output_layer(features, options.num_classes, options=options)


def whitening_filters(images: np.ndarray) -> np.ndarray:
    """The fast network's fixed first layer, which decorrelates the 2x2 patches of `images`."""
    windows = np.lib.stride_tricks.sliding_window_view(images, (1, 2, 2, 3))
    patches = windows.reshape(-1, 12).astype(np.float64)
    variances, directions = np.linalg.eigh(patches.T @ patches / len(patches))
    filters = (directions / np.sqrt(variances + 1.25e-4)).reshape(2, 2, 3, 12)
    # With both signs, the ReLU that follows loses nothing.
    return np.concatenate([filters, -filters], axis=3).astype(np.float32)


def test_graph(train_dir: str = "logs") -> None:
    """Writes the graph of the n=2 network, for `tensorboard --logdir <train_dir>`."""
    with tf.Graph().as_default() as graph:
        inference(tf.placeholder(tf.float32, [128, 32, 32, 3], "images"), 2, reuse=False)
        tf.summary.FileWriter(train_dir, graph).close()
