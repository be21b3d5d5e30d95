"""The operations that networks share."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

from trainkit.runtime import tf

STATISTICS = ["variables", "batch_norm_statistics"]  # Their collections. The first is TensorFlow's.
FITTED_HEAD = "fitted_head"


class Measured(NamedTuple):
    stored: tuple[tf.Variable, tf.Variable]  # The layer's moving_mean and moving_variance.
    mean: tf.Tensor  # Of the batch.
    variance: tf.Tensor


@dataclasses.dataclass(frozen=True)
class Statistics:
    """Where batch norm takes its mean and variance from.

    batch: from the batch, and there are no moving statistics, as in the original ResNet.
    update: from the batch, and tf.GraphKeys.UPDATE_OPS fold them into the moving statistics.
    moving: from the moving statistics.
    """

    mode: Literal["batch", "update", "moving"]
    # Slim's 0.9997 needs tens of thousands of steps to forget the initial values.
    decay: float = 0.9
    measured: list[Measured] | None = None  # If given, it is filled in place of UPDATE_OPS.


def conv2d(x: tf.Tensor, filters: tf.Tensor, stride: int = 1, padding: str = "SAME") -> tf.Tensor:
    """Convolves in the precision of `x`. The stored weights stay float32."""
    return tf.nn.conv2d(x, tf.cast(filters, x.dtype), [1, stride, stride, 1], padding)


def batch_norm(
    x: tf.Tensor, channels: int, statistics: Statistics, epsilon: float, fixed_gamma: float | None
) -> tf.Tensor:
    """Fused batch norm, with its variables in the current scope. Gamma is learnt unless fixed."""

    def variable(name: str, value: float, **options: Any) -> tf.Variable:
        return tf.get_variable(
            name, [channels], tf.float32, tf.constant_initializer(value), **options
        )

    beta = variable("beta", 0)
    gamma = variable("gamma", 1) if fixed_gamma is None else tf.fill([channels], fixed_gamma)
    if statistics.mode == "batch":
        return tf.nn.fused_batch_norm(x, gamma, beta, epsilon=epsilon)[0]

    # MEAN keeps the replicas' copies equal.
    untrained = {
        "trainable": False,
        "aggregation": tf.VariableAggregation.MEAN,
        "collections": STATISTICS,
    }
    moving = variable("moving_mean", 0, **untrained), variable("moving_variance", 1, **untrained)
    is_frozen = not getattr(beta, "trainable", True)  # Then it keeps its statistics.
    if statistics.mode == "moving" or is_frozen:
        return tf.nn.fused_batch_norm(x, gamma, beta, *moving, epsilon, is_training=False)[0]

    normalized, *measured = tf.nn.fused_batch_norm(x, gamma, beta, epsilon=epsilon)
    if statistics.measured is not None:
        statistics.measured.append(Measured(moving, *measured))
        return normalized
    for average, value in zip(moving, measured, strict=True):
        change = (1 - statistics.decay) * (value - average)
        tf.add_to_collection(tf.GraphKeys.UPDATE_OPS, tf.group(average.assign_add(change)))
    return normalized


def fixed(name: str, shape: Sequence[int], value: float) -> tf.Variable:
    """A weight that is measured on the data, and not trained. `value` holds until then."""
    first = tf.constant_initializer(value)
    return tf.get_variable(name, shape, initializer=first, trainable=False, collections=STATISTICS)


def pooled(end_points: Sequence[tf.Tensor]) -> tf.Tensor:
    """The average of each channel over the image, for all these layers side by side."""
    floats = [tf.cast(x, tf.float32) for x in end_points]
    return tf.concat([tf.reduce_mean(x, list(range(1, x.shape.rank - 1))) for x in floats], axis=1)


def scale_gradient(x: tf.Tensor, factor: tf.Tensor | float) -> tf.Tensor:
    """The same values, but the gradient that passes back through them is multiplied."""
    constant = tf.stop_gradient(x)
    return constant + factor * (x - constant)


def fitted_head(features: tf.Tensor, classes: int, weight_decay: float) -> tf.Tensor:
    """Standardises the features by fixed values, and applies one linear layer."""
    width = features.shape[-1]
    with tf.variable_scope(FITTED_HEAD):
        mean, scale = fixed("mean", [width], 0), fixed("scale", [width], 1)
        weights = tf.get_variable("weights", [width, classes], regularizer=l2_penalty(weight_decay))
        biases = tf.get_variable("biases", [classes], initializer=tf.zeros_initializer())
    return tf.matmul((features - mean) * scale, weights) + biases


def elu(x: tf.Tensor) -> tf.Tensor:
    """tf.nn.elu, with a gradient that takes one pass over memory in place of three."""
    with x.graph.gradient_override_map({"Elu": registered(_one_pass_gradient)}):
        return tf.nn.elu(x)


def _one_pass_gradient(op: tf.Operation, up: tf.Tensor) -> tf.Tensor:
    return tf.raw_ops.EluGrad(gradients=up, outputs=op.outputs[0])


@functools.cache
def registered(gradient: Callable[..., Any]) -> str:
    """Registers it once. tf.custom_gradient would do so for each call, and keep its graph alive."""
    name = f"{gradient.__name__}{id(gradient)}"  # A notebook may reload its module.
    tf.RegisterGradient(name)(gradient)
    return name


def l2_penalty(weight_decay: float) -> Any:
    """A regularizer for tf.get_variable: weight_decay * sum(w**2) / 2."""
    return (lambda weights: weight_decay * tf.nn.l2_loss(weights)) if weight_decay else None
