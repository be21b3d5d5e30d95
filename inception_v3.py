"""Inception-v3 (Szegedy et al., arXiv 1512.00567), with TF-Slim's names and shapes.

Grid sizes in the comments are for 299 px images. Figure numbers are the paper's.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

from hyper_parameters import Settings, UserError
from trainkit.nn import layers
from trainkit.nn.network import BUILDING, EndPoints, Mode, Network, Outputs
from trainkit.runtime import tf

BN_EPSILON = 0.001
WEIGHT_DECAY = 4e-5  # Of Slim's two functions. Training takes --weight_decay.


@dataclasses.dataclass(frozen=True)
class _Layers:
    """The layers of one network, as Slim's arg scope would set them up."""

    mode: Mode
    depth_multiplier: float
    min_depth: int = 16
    torchvision: bool = False  # Its weights have gamma, and its average pools count the padding.

    def weights(self, shape: list[int], stddev: float | None) -> tf.Variable:
        fan_in = shape[0] * shape[1] * shape[2]
        initializer = tf.truncated_normal_initializer(stddev=stddev or (2.6 / fan_in) ** 0.5)
        regularizer = layers.l2_penalty(self.mode.weight_decay)
        return tf.get_variable("weights", shape, initializer=initializer, regularizer=regularizer)

    def conv(
        self,
        net: tf.Tensor,
        channels: int,
        kernel: tuple[int, int],
        name: str,
        *,
        stride: int = 1,
        padding: str = "SAME",
        stddev: float | None = None,
    ) -> tf.Tensor:
        """Convolution, batch norm and ReLU."""
        depth = max(int(channels * self.depth_multiplier), self.min_depth)
        with tf.variable_scope(name):
            weights = self.weights([*kernel, net.shape[-1], depth], stddev)
            net = layers.conv2d(net, weights, stride, padding)
            with tf.variable_scope("BatchNorm"):
                gamma = None if self.torchvision else 1.0
                net = layers.batch_norm(net, depth, self.mode.statistics, BN_EPSILON, gamma)
            return tf.nn.relu(net)

    def shrink(self, net: tf.Tensor, channels: int, name: str) -> tf.Tensor:
        return self.conv(net, channels, (3, 3), name, stride=2, padding="VALID")

    def pooled_branch(self, net: tf.Tensor, channels: int) -> tf.Tensor:
        """Branch_3 of every block that keeps its grid: a 3x3 average pool, then 1x1."""
        with tf.variable_scope("Branch_3"):
            if self.torchvision:
                net = tf.pad(net, [[0, 0], [1, 1], [1, 1], [0, 0]])
            net = tf.nn.avg_pool(net, 3, 1, "VALID" if self.torchvision else "SAME")
            return self.conv(net, channels, (1, 1), "Conv2d_0b_1x1")

    def logits(self, net: tf.Tensor, classes: int, name: str, stddev: float | None) -> tf.Tensor:
        """A 1x1 convolution with biases, and without batch norm or ReLU."""
        with tf.variable_scope(name):
            weights = self.weights([1, 1, net.shape[-1], classes], stddev)
            biases = tf.get_variable("biases", [classes], initializer=tf.zeros_initializer())
            return tf.nn.bias_add(layers.conv2d(net, weights), biases)


def _max_pool(net: tf.Tensor) -> tf.Tensor:
    return tf.nn.max_pool(net, 3, 2, "VALID")


def _block_35x35(
    net: tf.Tensor,
    make: _Layers,
    pooled: int,
    names: tuple[str, str] = ("Conv2d_0a_1x1", "Conv2d_0b_5x5"),
) -> tf.Tensor:
    """Mixed_5b to 5d. Figure 5, except that the released network keeps one 5x5."""
    with tf.variable_scope("Branch_0"):
        narrow = make.conv(net, 64, (1, 1), "Conv2d_0a_1x1")
    with tf.variable_scope("Branch_1"):
        wide = make.conv(net, 48, (1, 1), names[0])
        wide = make.conv(wide, 64, (5, 5), names[1])
    with tf.variable_scope("Branch_2"):
        deep = make.conv(net, 64, (1, 1), "Conv2d_0a_1x1")
        deep = make.conv(deep, 96, (3, 3), "Conv2d_0b_3x3")
        deep = make.conv(deep, 96, (3, 3), "Conv2d_0c_3x3")
    return tf.concat([narrow, wide, deep, make.pooled_branch(net, pooled)], axis=3)


def _reduce_to_17x17(net: tf.Tensor, make: _Layers) -> tf.Tensor:
    """Mixed_6a. Figure 10: three parallel stride-2 paths halve the grid."""
    # Slim calls both strided 3x3 convolutions "1x1". Its checkpoints depend on the name.
    with tf.variable_scope("Branch_0"):
        wide = make.shrink(net, 384, "Conv2d_1a_1x1")
    with tf.variable_scope("Branch_1"):
        deep = make.conv(net, 64, (1, 1), "Conv2d_0a_1x1")
        deep = make.conv(deep, 96, (3, 3), "Conv2d_0b_3x3")
        deep = make.shrink(deep, 96, "Conv2d_1a_1x1")
    with tf.variable_scope("Branch_2"):
        pooled = _max_pool(net)
    return tf.concat([wide, deep, pooled], axis=3)


def _factored_7x7(net: tf.Tensor, make: _Layers, inner: int) -> tf.Tensor:
    net = make.conv(net, inner, (1, 1), "Conv2d_0a_1x1")
    net = make.conv(net, inner, (1, 7), "Conv2d_0b_1x7")
    return make.conv(net, 192, (7, 1), "Conv2d_0c_7x1")


def _block_17x17(net: tf.Tensor, make: _Layers, inner: int) -> tf.Tensor:
    """Mixed_6b to 6e. Figure 6: each 7x7 is a 1x7 and a 7x1."""
    with tf.variable_scope("Branch_0"):
        narrow = make.conv(net, 192, (1, 1), "Conv2d_0a_1x1")
    with tf.variable_scope("Branch_1"):
        wide = _factored_7x7(net, make, inner)
    with tf.variable_scope("Branch_2"):
        deep = make.conv(net, inner, (1, 1), "Conv2d_0a_1x1")
        deep = make.conv(deep, inner, (7, 1), "Conv2d_0b_7x1")
        deep = make.conv(deep, inner, (1, 7), "Conv2d_0c_1x7")
        deep = make.conv(deep, inner, (7, 1), "Conv2d_0d_7x1")
        deep = make.conv(deep, 192, (1, 7), "Conv2d_0e_1x7")
    return tf.concat([narrow, wide, deep, make.pooled_branch(net, 192)], axis=3)


def _reduce_to_8x8(net: tf.Tensor, make: _Layers) -> tf.Tensor:
    """Mixed_7a. Figure 10 again, with a factored 7x7 in the deep path."""
    with tf.variable_scope("Branch_0"):
        wide = make.conv(net, 192, (1, 1), "Conv2d_0a_1x1")
        wide = make.shrink(wide, 320, "Conv2d_1a_3x3")
    with tf.variable_scope("Branch_1"):
        deep = make.shrink(_factored_7x7(net, make, 192), 192, "Conv2d_1a_3x3")
    with tf.variable_scope("Branch_2"):
        pooled = _max_pool(net)
    return tf.concat([wide, deep, pooled], axis=3)


def _block_8x8(net: tf.Tensor, make: _Layers, column_name: str) -> tf.Tensor:
    """Mixed_7b and 7c. Figure 7: two paths end in a 1x3 and a 3x1 side by side."""
    with tf.variable_scope("Branch_0"):
        narrow = make.conv(net, 320, (1, 1), "Conv2d_0a_1x1")
    with tf.variable_scope("Branch_1"):
        wide = make.conv(net, 384, (1, 1), "Conv2d_0a_1x1")
        wide_row = make.conv(wide, 384, (1, 3), "Conv2d_0b_1x3")
        wide_column = make.conv(wide, 384, (3, 1), column_name)
    with tf.variable_scope("Branch_2"):
        deep = make.conv(net, 448, (1, 1), "Conv2d_0a_1x1")
        deep = make.conv(deep, 384, (3, 3), "Conv2d_0b_3x3")
        deep_row = make.conv(deep, 384, (1, 3), "Conv2d_0c_1x3")
        deep_column = make.conv(deep, 384, (3, 1), "Conv2d_0d_3x1")
    pooled = make.pooled_branch(net, 192)
    return tf.concat([narrow, wide_row, wide_column, deep_row, deep_column, pooled], axis=3)


# End point: channels, kernel, stride and padding of a convolution, or None for a max pool.
_STEM = {
    "Conv2d_1a_3x3": (32, (3, 3), 2, "VALID"),  # 149x149
    "Conv2d_2a_3x3": (32, (3, 3), 1, "VALID"),  # 147x147
    "Conv2d_2b_3x3": (64, (3, 3), 1, "SAME"),
    "MaxPool_3a_3x3": None,  # 73x73
    "Conv2d_3b_1x1": (80, (1, 1), 1, "VALID"),
    "Conv2d_4a_3x3": (192, (3, 3), 1, "VALID"),  # 71x71
    "MaxPool_5a_3x3": None,  # 35x35
}

# The irregular names in Mixed_5c and Mixed_7b are Slim's.
_BLOCKS: dict[str, Callable[[tf.Tensor, _Layers], tf.Tensor]] = {
    "Mixed_5b": partial(_block_35x35, pooled=32),
    "Mixed_5c": partial(_block_35x35, pooled=64, names=("Conv2d_0b_1x1", "Conv_1_0c_5x5")),
    "Mixed_5d": partial(_block_35x35, pooled=64),
    "Mixed_6a": _reduce_to_17x17,
    "Mixed_6b": partial(_block_17x17, inner=128),
    "Mixed_6c": partial(_block_17x17, inner=160),
    "Mixed_6d": partial(_block_17x17, inner=160),
    "Mixed_6e": partial(_block_17x17, inner=192),
    "Mixed_7a": _reduce_to_8x8,
    "Mixed_7b": partial(_block_8x8, column_name="Conv2d_0b_3x1"),
    "Mixed_7c": partial(_block_8x8, column_name="Conv2d_0c_3x1"),
}

END_POINTS = (*_STEM, *_BLOCKS)


def _body(inputs: tf.Tensor, make: _Layers, final_endpoint: str = "Mixed_7c") -> EndPoints:
    net, end_points = tf.cast(inputs, make.mode.dtype), {}
    for name in END_POINTS[: END_POINTS.index(final_endpoint) + 1]:
        if name in _BLOCKS:
            with tf.variable_scope(name):
                net = _BLOCKS[name](net, make)
        elif convolution := _STEM[name]:
            channels, kernel, stride, padding = convolution
            net = make.conv(net, channels, kernel, name, stride=stride, padding=padding)
        else:
            net = _max_pool(net)
        end_points[name] = net
    return end_points


def _fitting_kernel(net: tf.Tensor, side: int) -> tuple[int, int]:
    """A kernel of `side` pixels, or a smaller one where the grid is smaller."""
    return min(net.shape[1] or side, side), min(net.shape[2] or side, side)


def _auxiliary_head(net: tf.Tensor, make: _Layers, num_classes: int) -> tf.Tensor:
    """Figure 8: a second classifier, on the last 17x17 grid."""
    with tf.variable_scope("AuxLogits"):
        net = tf.nn.avg_pool(tf.cast(net, tf.float32), 5, 3, "VALID")
        net = make.conv(net, 128, (1, 1), "Conv2d_1b_1x1")
        kernel = _fitting_kernel(net, 5)
        name = "Conv2d_2a_{}x{}".format(*kernel)
        net = make.conv(net, 768, kernel, name, padding="VALID", stddev=0.01)
        return make.logits(net, num_classes, "Conv2d_2b_1x1", stddev=0.001)


def _pool(net: tf.Tensor) -> tf.Tensor:
    return tf.nn.avg_pool(tf.cast(net, tf.float32), _fitting_kernel(net, 8), 2, "VALID")


def _head(net: tf.Tensor, make: _Layers, num_classes: int, keep_prob: float = 0.8) -> EndPoints:
    with tf.variable_scope("Logits"):
        if make.mode.training and make.mode.seed is None:
            net = tf.nn.dropout(net, rate=1 - keep_prob)
        elif make.mode.training:
            kept = tf.random.stateless_uniform(tf.shape(net), make.mode.seed) < keep_prob
            net = net * tf.cast(kept, net.dtype) / keep_prob
        return {"PreLogits": net, "Logits": make.logits(net, num_classes, "Conv2d_1c_1x1", None)}


@dataclasses.dataclass(frozen=True)
class InceptionV3(Network):
    """What training and evaluation build."""

    image_size: int = 107  # The smallest at which the auxiliary head has a grid.
    depth_multiplier: float = Settings.depth_multiplier
    torchvision: ClassVar[bool] = False

    def build(self, prepared: tf.Tensor, mode: Mode) -> Outputs:
        with tf.variable_scope("InceptionV3"):
            return super().build(prepared, mode)

    def body(self, images: tf.Tensor, mode: Mode) -> EndPoints:
        if self.last_end_point:
            return _body(images, self._layers(mode), self.last_end_point)
        end_points = _body(images, self._layers(mode))
        return end_points | {"AvgPool_1a": _pool(end_points["Mixed_7c"])}

    def head(self, features: tf.Tensor, mode: Mode) -> tf.Tensor:
        return tf.squeeze(_head(features, self._layers(mode), self.num_classes)["Logits"], [1, 2])

    def auxiliary_head(self, end_points: EndPoints, mode: Mode) -> tf.Tensor:
        logits = _auxiliary_head(end_points["Mixed_6e"], self._layers(mode), self.num_classes)
        return tf.squeeze(logits, [1, 2])

    def end_points_by_grid(self, end_points: EndPoints) -> list[list[str]]:
        return super().end_points_by_grid(
            {name: end_points[name] for name in _BLOCKS if name in end_points}
        )

    def _layers(self, mode: Mode) -> _Layers:
        return _Layers(mode, self.depth_multiplier, torchvision=self.torchvision)

    @property
    def title(self) -> str:
        name = "Inception-v3" if type(self).__module__ == __name__ else type(self).__name__
        multiplier = f" x{self.depth_multiplier:g}" if self.depth_multiplier != 1 else ""
        return f"{name}{multiplier} at {self.image_size} px"

    def check(self, settings: Settings) -> None:
        if not 107 <= self.image_size <= 330:
            raise UserError(
                f"Inception takes an --image_size of 107 to 330, not {self.image_size}."
            )


class Torchvision(InceptionV3):
    """The network of pretrained:imagenet."""

    torchvision = True


# Slim's two functions, for graphs of your own.


def _slim_layers(is_training: bool, min_depth: int, multiplier: float) -> _Layers:
    """Inside a Network, its mode takes the place of `is_training`."""
    if not multiplier > 0:
        raise ValueError(f"depth_multiplier must be above zero, but it is {multiplier}.")
    statistics = layers.Statistics("update" if is_training else "moving")
    mode = BUILDING.get() or Mode(is_training, statistics, WEIGHT_DECAY)
    return _Layers(mode, multiplier, min_depth)


def inception_v3_base(
    inputs: tf.Tensor,
    final_endpoint: str = "Mixed_7c",
    min_depth: int = 16,
    depth_multiplier: float = 1.0,
    scope: Any = None,
    is_training: bool = True,
) -> tuple[tf.Tensor, EndPoints]:
    """Builds the body up to `final_endpoint`. Returns that tensor and all end points so far."""
    if final_endpoint not in END_POINTS:
        raise ValueError(f"Unknown final endpoint {final_endpoint}. Choose from {END_POINTS}.")
    make = _slim_layers(is_training, min_depth, depth_multiplier)
    with tf.variable_scope(scope, "InceptionV3"):
        end_points = _body(inputs, make, final_endpoint)
    return end_points[final_endpoint], end_points


def inception_v3(
    inputs: tf.Tensor,
    num_classes: int | None = 1000,
    is_training: bool = True,
    dropout_keep_prob: float = 0.8,
    min_depth: int = 16,
    depth_multiplier: float = 1.0,
    prediction_fn: Callable[[tf.Tensor], tf.Tensor] = tf.nn.softmax,
    spatial_squeeze: bool = True,
    reuse: bool | None = None,
    scope: Any = "InceptionV3",
    create_aux_logits: bool = True,
    global_pool: bool = False,
) -> tuple[tf.Tensor, EndPoints]:
    """Builds the whole network on NHWC images in [-1, 1]. Returns logits and end points.

    With `num_classes` 0 or None, it returns the pooled features in place of the logits.
    """
    make = _slim_layers(is_training, min_depth, depth_multiplier)
    with tf.variable_scope(scope, "InceptionV3", reuse=reuse):
        end_points = _body(inputs, make)
        if create_aux_logits and num_classes:
            end_points["AuxLogits"] = _auxiliary_head(end_points["Mixed_6e"], make, num_classes)
        net = tf.cast(end_points["Mixed_7c"], tf.float32)
        net = tf.reduce_mean(net, [1, 2], keepdims=True) if global_pool else _pool(net)
        if global_pool or not num_classes:
            end_points["global_pool" if global_pool else "AvgPool_1a"] = net
        if not num_classes:
            return net, end_points
        end_points |= _head(net, make, num_classes, dropout_keep_prob)
        for name in ("AuxLogits", "Logits"):
            if spatial_squeeze and name in end_points:
                end_points[name] = tf.squeeze(end_points[name], [1, 2], name="SpatialSqueeze")
        end_points["Predictions"] = prediction_fn(end_points["Logits"])
    return end_points["Logits"], end_points


default_image_size = inception_v3.default_image_size = 299  # type: ignore[attr-defined]
