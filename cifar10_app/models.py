"""The table of models. A further network needs its own file and one row here."""

import dataclasses
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

import cifar10_input
import inception_v3
import resnet
from hyper_parameters import Settings, UserError
from trainkit import layers
from trainkit.checkpoints import Arrays
from trainkit.data.dataset import Images
from trainkit.runtime import gpu_count, tf


@dataclasses.dataclass(frozen=True)
class Mode:
    """How one copy of a network is built. The default is for evaluation."""

    statistics: layers.Statistics = layers.Statistics("moving")
    training: bool = False  # Adds dropout and the auxiliary head.
    reuse: bool = False
    weight_decay: float = 0.0
    dtype: tf.DType = tf.float32
    dropout_seed: tf.Tensor | None = None


class Outputs(NamedTuple):
    logits: tf.Tensor
    features: tf.Tensor  # The input of the head.
    aux_logits: tf.Tensor | None


@dataclasses.dataclass(frozen=True)
class Architecture:
    """All that it takes to build a network, prepare its images and name its answers."""

    model: str
    variant: str
    class_names: tuple[str, ...]
    input_size: int  # Of the uint8 images that go in.
    image_size: int  # What the network sees. Inception enlarges CIFAR.
    crop_fraction: float  # The part of a photo's short side that evaluation keeps.
    num_residual_blocks: int = 5
    width: int = 16
    depth_multiplier: float = 1.0

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "Architecture":
        return cls(**{**stored, "class_names": tuple(stored["class_names"])})

    @property
    def row(self) -> "Model":
        return MODELS[self.model]

    @property
    def title(self) -> str:
        return self.row.title(self)

    def settings(self) -> dict[str, Any]:
        """The settings that these weights dictate."""
        return {name: getattr(self, name) for name in ("model", "variant", *self.row.size_settings)}

    def prepare(self, images: tf.Tensor, size: int | None = None) -> tf.Tensor:
        """From uint8 to the network's input. `size` replaces image_size for some training steps."""
        prepared = self.row.normalizers[self.variant](images)
        size = size or self.image_size
        if size == self.input_size:
            return prepared
        margin = min(self.input_size - size, self.input_size // 8) // 2
        if margin > 0:  # Shrink partly by cropping, to keep objects near their usual scale.
            prepared = prepared[:, margin:-margin, margin:-margin]
        return tf.image.resize_bilinear(prepared, [size, size], half_pixel_centers=True)

    def build(self, prepared: tf.Tensor, mode: Mode) -> Outputs:
        logits, aux_logits = self.row.build(self, prepared, mode)
        return Outputs(logits, tf.get_collection(layers.FEATURES)[-1], aux_logits)

    def placeholder(self, batch_size: int | None = None) -> tf.Tensor:
        return tf.placeholder(tf.uint8, [batch_size, self.input_size, self.input_size, 3], "images")


@dataclasses.dataclass(frozen=True)
class Model:
    title: Callable[[Architecture], str]
    build: Callable[[Architecture, tf.Tensor, Mode], tuple[tf.Tensor, tf.Tensor | None]]
    normalizers: Mapping[str, Callable[[tf.Tensor], tf.Tensor]]  # By variant.
    size_settings: tuple[str, ...]
    check: Callable[[Settings], None]
    # Describes another program's checkpoint by its weights, or gives None if it is not this model.
    recognise: Callable[[Arrays], dict[str, Any] | None]
    head: str  # The start of the names of its weights.
    scope: str = ""  # The start of the names of all weights.
    aux_head: str | None = None  # Only training builds it.
    weights_from_data: Callable[[Architecture, Images], Arrays] = lambda architecture, images: {}


def _to_unit_range(images: tf.Tensor) -> tf.Tensor:
    return tf.cast(images, tf.float32) * (1 / 127.5) - 1


# The ResNet --------------------------------------------------------------------------------------


def _resnet_title(net: Architecture) -> str:
    width = f" of width {net.width}" if net.width != 16 else ""
    return (
        f"{'fast ' if net.variant == 'fast' else ''}ResNet-{6 * net.num_residual_blocks + 2}{width}"
    )


def _build_resnet(net: Architecture, images: tf.Tensor, mode: Mode) -> tuple[tf.Tensor, None]:
    options = resnet.Options(
        statistics=mode.statistics,
        weight_decay=mode.weight_decay,
        num_classes=len(net.class_names),
        width=net.width,
        fast=net.variant == "fast",
        dtype=mode.dtype,
        winograd=mode.training and mode.dtype == tf.float32 and not gpu_count(),
    )
    return resnet.inference(images, net.num_residual_blocks, mode.reuse, options=options), None


def _check_resnet(settings: Settings) -> None:
    size, smallest = settings.image_size, 12 if settings.variant == "fast" else 4
    if settings.dataset != "folder" and size != 32:
        raise UserError(
            f"--image_size={size} is for photos. The ResNet sees {settings.dataset} at 32."
        )
    if size % 4 or size < smallest:
        raise UserError(f"--image_size must be a multiple of 4, from {smallest} up, not {size}.")


def _recognise_resnet(weights: Arrays) -> dict[str, Any] | None:
    blocks = [int(match[1]) for name in weights if (match := re.match(r"conv[123]_(\d+)/", name))]
    if not blocks:
        return None
    return {
        "variant": "original",
        "num_residual_blocks": max(blocks) + 1,
        "input_size": 32,
        "image_size": 32,
        "crop_fraction": 1.0,
        "classes": len(weights.get("fc/fc_bias", range(10))),
    }


def _resnet_whitening(net: Architecture, images: Images) -> Arrays:
    if net.variant != "fast":
        return {}
    count = min(len(images.labels), max(5000 * 32**2 // net.input_size**2, 1))
    sample = images.plain(np.linspace(0, len(images.labels) - 1, count).astype(int))
    return {"conv0/whitening": resnet.whitening_filters(sample / np.float32(127.5) - 1)}


# Inception-v3 ------------------------------------------------------------------------------------


def _inception_title(net: Architecture) -> str:
    multiplier = f" x{net.depth_multiplier:g}" if net.depth_multiplier != 1 else ""
    return f"Inception-v3{multiplier} at {net.image_size} px"


def _build_inception(
    net: Architecture, images: tf.Tensor, mode: Mode
) -> tuple[tf.Tensor, tf.Tensor | None]:
    options = inception_v3.Options(
        statistics=mode.statistics,
        weight_decay=mode.weight_decay,
        torchvision=net.variant == "torchvision",
        dropout_seed=mode.dropout_seed,
        dtype=mode.dtype,
    )
    logits, end_points = inception_v3.inception_v3(
        images,
        len(net.class_names),
        is_training=mode.training,
        depth_multiplier=net.depth_multiplier,
        reuse=mode.reuse,
        create_aux_logits=mode.training,
        options=options,
    )
    return logits, end_points.get("AuxLogits")


def _check_inception(settings: Settings) -> None:
    if settings.recipe == "fast":
        raise UserError("--recipe=fast trains the ResNet. For Inception, try --recipe=finetune.")
    if not 107 <= settings.image_size <= 330:
        raise UserError(
            f"Inception takes an --image_size of 107 to 330, not {settings.image_size}."
        )


def _recognise_slim(weights: Arrays) -> dict[str, Any] | None:
    if not any(name.startswith("InceptionV3/") for name in weights):
        return None
    widest = weights.get("InceptionV3/Mixed_7c/Branch_2/Conv2d_0a_1x1/BatchNorm/beta", range(448))
    return {
        "variant": "slim",
        "depth_multiplier": round(len(widest) / 448, 2),
        "input_size": 299,
        "image_size": 299,
        "crop_fraction": 0.875,
        "classes": len(weights.get("InceptionV3/Logits/Conv2d_1c_1x1/biases", ())),
    }


MODELS = {
    "resnet": Model(
        title=_resnet_title,
        build=_build_resnet,
        normalizers={"original": cifar10_input.whiten_in_graph, "fast": _to_unit_range},
        size_settings=("num_residual_blocks", "width"),
        check=_check_resnet,
        recognise=_recognise_resnet,
        head="fc/fc_",
        weights_from_data=_resnet_whitening,
    ),
    "inception_v3": Model(
        title=_inception_title,
        build=_build_inception,
        normalizers={"slim": _to_unit_range, "torchvision": _to_unit_range},
        size_settings=("depth_multiplier",),
        check=_check_inception,
        recognise=_recognise_slim,
        head="InceptionV3/Logits/",
        scope="InceptionV3/",
        aux_head="InceptionV3/AuxLogits/",
    ),
}
