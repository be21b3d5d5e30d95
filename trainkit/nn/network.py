"""What a network is, how it is found by name, and the mode in which it is being built."""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import importlib
import os
import re
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from trainkit.errors import UserError
from trainkit.nn import layers
from trainkit.runtime import tf

if TYPE_CHECKING:
    from hyper_parameters import Settings

EndPoints = dict[str, "tf.Tensor"]

# Under a fitted head, unfrozen layers learn at this part of the rate. Standardising the features
# magnifies their gradients, and the full rate would undo what the layers know.
BODY_RATE = 0.02

ORIGINAL_RESNET = {"block": "preact", "initializer": "glorot", "normalization": "whiten"}

# By --model and --variant. A network of the user's is named by its module:Class alone.
NETWORKS = {
    "resnet": {
        "original": "resnet:ResNet",
        "fast": "fast_resnet:FastResNet",
        "lean": "fast_resnet:LeanResNet",
    },
    "inception_v3": {"slim": "inception_v3:InceptionV3", "torchvision": "inception_v3:Torchvision"},
}


@dataclasses.dataclass(frozen=True)
class Mode:
    """How one copy of a network is built. The default is for evaluation."""

    training: bool = False
    statistics: layers.Statistics = layers.Statistics("moving")
    weight_decay: float = 0.0
    dtype: str = "float32"  # Of the activations. Weights and logits are always float32.
    seed: tf.Tensor | None = None  # Two integers, which differ for each step and each replica.
    network: Network | None = None

    @contextlib.contextmanager
    def applied(self) -> Iterator[Mode]:
        """Layers that are built inside take this mode, so that none can be left out of it."""
        token = BUILDING.set(self)
        try:
            yield self
        finally:
            BUILDING.reset(token)


BUILDING: contextvars.ContextVar[Mode | None] = contextvars.ContextVar("mode", default=None)


class Outputs(NamedTuple):
    logits: tf.Tensor
    features: tf.Tensor  # The input of the head.
    auxiliary_logits: tf.Tensor | None
    end_points: EndPoints


@dataclasses.dataclass(frozen=True, kw_only=True)
class Network:
    """A field that is named like a setting gets its value. All are stored with the weights."""

    num_classes: int = 10
    image_size: int = 32
    # The end points that fine-tuning has chosen. A linear head on their averages replaces `head`.
    head_inputs: tuple[str, ...] = ()

    def normalize(self, pixels: tf.Tensor) -> tf.Tensor:
        """From floats of 0 to 255 to what the body takes."""
        return pixels * (1 / 127.5) - 1

    def body(self, images: tf.Tensor, mode: Mode) -> EndPoints:
        """Returns the outputs of its layers by name, in order. The head gets the last one."""
        raise UserError(f"{self.title} needs a method body(self, images, mode).")

    def head(self, features: tf.Tensor, mode: Mode) -> tf.Tensor:
        """Returns the logits. Its weights are the ones that new classes replace."""
        if features.shape.rank == 4:
            features = tf.reduce_mean(features, [1, 2])
        shape, decay = [features.shape[-1], self.num_classes], layers.l2_penalty(mode.weight_decay)
        weights = tf.get_variable("head/weights", shape, regularizer=decay)
        biases = tf.get_variable("head/biases", shape[1:], initializer=tf.zeros_initializer())
        return tf.matmul(features, weights) + biases

    def auxiliary_head(self, end_points: EndPoints, mode: Mode) -> tf.Tensor | None:
        """Logits from an earlier layer, which only training uses."""
        return None

    def end_points_by_grid(self, end_points: EndPoints) -> list[list[str]]:
        """The end points that fine-tuning may choose from, by the size of their grid."""
        stages: list[list[str]] = []
        grid = None
        for name, output in end_points.items():
            if not stages or (output.shape.rank == 4 and output.shape[1] != grid):
                stages.append([])
                grid = output.shape[1]
            stages[-1].append(name)
        return stages

    def has_plain_head(self) -> bool:
        """Fine-tuning trains a head that the user has written, and does not replace it."""
        ours = {target.split(":")[0] for each in NETWORKS.values() for target in each.values()}
        return bool(self.head_inputs) or type(self).head.__module__ in (__name__, *ours)

    @property
    def last_end_point(self) -> str | None:
        """A body may stop here, and so leave the later layers out of the model."""
        return self.head_inputs[-1] if self.head_inputs else None

    def weights_from_data(self, images: Any) -> dict[str, np.ndarray]:
        """First values that depend on the training images."""
        return {}

    def check(self, settings: Settings) -> None:
        """Raises UserError if this network cannot be trained so."""

    @property
    def title(self) -> str:
        return type(self).__name__

    def prepare(self, images: tf.Tensor, size: int | None = None) -> tf.Tensor:
        """From pixels to the body's input. `size` replaces image_size for some training steps."""
        prepared = self.normalize(tf.cast(images, tf.float32))
        size, input_size = size or self.image_size, images.shape[1]
        if size == input_size:
            return prepared
        margin = min(input_size - size, input_size // 8) // 2
        if size < self.image_size and margin > 0:  # Cropping keeps objects near their usual scale.
            prepared = prepared[:, margin:-margin, margin:-margin]
        return tf.image.resize_bilinear(prepared, [size, size], half_pixel_centers=True)

    def build(self, prepared: tf.Tensor, mode: Mode) -> Outputs:
        with dataclasses.replace(mode, network=self).applied() as mode:
            end_points = self.body(prepared, mode)
            if not isinstance(end_points, dict) or not end_points:
                raise UserError(f'{self.title}.body must return a dict, such as {{"last": net}}.')
            if self.head_inputs:
                if gone := set(self.head_inputs) - end_points.keys():
                    raise UserError(f"{self.title} no longer has the end point {min(gone)}.")
                features = layers.pooled([end_points[name] for name in self.head_inputs])
                is_tuning = mode.training and mode.statistics.mode == "moving"
                slowed = layers.scale_gradient(features, BODY_RATE) if is_tuning else features
                logits = layers.fitted_head(slowed, self.num_classes, mode.weight_decay)
                return Outputs(logits, features, None, end_points)
            features = tf.cast([*end_points.values()][-1], tf.float32)
            logits = self.head(features, mode)
            has_use = mode.training or mode.statistics.mode == "update"
            auxiliary = self.auxiliary_head(end_points, mode) if has_use else None
        if logits.shape[1:].as_list() != [self.num_classes] or logits.op.type == "Softmax":
            raise UserError(
                f"{self.title}.head must return logits, without a softmax, of shape [batch, "
                f"self.num_classes={self.num_classes}]. It returns {logits.op.type} {logits.shape}."
            )
        return Outputs(logits, features, auxiliary, end_points)

    @classmethod
    def field_names(cls) -> list[str]:
        return [field.name for field in dataclasses.fields(cls)]

    @classmethod
    def unused_fields(cls) -> list[str]:
        """Those that it has inherited, and has no use for."""
        return []

    @classmethod
    def own_defaults(cls) -> dict[str, Any]:
        """The defaults that the class itself gives its fields."""
        defaults = {name: getattr(cls, name) for name in cls.field_names() if hasattr(cls, name)}
        return {k: v for k, v in defaults.items() if v != getattr(Network, k, dataclasses.MISSING)}


def is_users(model: str) -> bool:
    return model not in NETWORKS and bool(model)


def look_up(model: str, variant: str) -> type[Network]:
    """Imports a module, so `model` must come from the user, and never from a checkpoint alone."""
    if model in NETWORKS and variant not in NETWORKS[model]:
        raise UserError(
            f"--model={model} has the variants {', '.join(NETWORKS[model])}, but the flags or "
            f"the recipe ask for {variant}."
        )
    target = NETWORKS[model][variant] if model in NETWORKS else model
    if not re.fullmatch(r"\w+(\.\w+)*(?<!\.py):\w+", target):
        raise UserError(
            f"--model must be one of {', '.join(NETWORKS)}, or module:Class, but it is {model!r}. "
            "For the class MyNet in my_net.py, write my_net:MyNet."
        )
    module, name = target.split(":")
    if is_users(model) and os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # Python itself looks only beside the script.
    try:
        network = getattr(importlib.import_module(module), name, None)
    except ModuleNotFoundError as error:
        raise UserError(f"--model={model} cannot be imported from here: {error}.") from error
    if not isinstance(network, type) or not issubclass(network, Network):
        raise UserError(f"--model={model}: {module} has no subclass of Network called {name}.")
    return network
