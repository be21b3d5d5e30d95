"""Translates the original's checkpoints and Slim's. What must be inferred is said aloud."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from trainkit.console import listing, note
from trainkit.data import cifar
from trainkit.errors import UserError
from trainkit.model import format_1, imagenet
from trainkit.nn.weights import Arrays
from trainkit.runs.checkpoint import Checkpoint

_AVERAGE = "/ExponentialMovingAverage"
# The auxiliary head's kernel spans its grid, so it tells the image size: the usual one, and all.
_SIZES = {1: (128, "107-154"), 2: (160, "155-202"), 3: (224, "203-250"), 4: (256, "251-298")}


def translate(prefix: Path, arrays: Arrays, image_size: int | None) -> Checkpoint:
    network: dict[str, Any]
    blocks = [int(match[1]) for name in arrays if (match := re.match(r"conv[123]_(\d+)/", name))]
    if blocks:
        classes, width = (
            len(arrays.get("fc/fc_bias", range(10))),
            len(arrays.get("conv0/beta", range(16))),
        )
        network = {"model": "resnet", "variant": "original", "crop_fraction": 1.0}
        network |= {"num_residual_blocks": max(blocks) + 1, "width": width}
    elif any(name.startswith("InceptionV3/") for name in arrays):
        classes = len(arrays.get("InceptionV3/Logits/Conv2d_1c_1x1/biases", ()))
        widest = arrays.get(
            "InceptionV3/Mixed_7c/Branch_2/Conv2d_0a_1x1/BatchNorm/beta", range(448)
        )
        network = {"model": "inception_v3", "variant": "slim", "crop_fraction": 0.875}
        network |= {"depth_multiplier": round(len(widest) / 448, 2)}
    else:
        raise UserError(f"{prefix} holds neither the 6n+2 ResNet nor Slim's Inception-v3.")

    size = image_size or (32 if blocks else _slim_image_size(prefix, arrays))
    names = _class_names(prefix, classes, is_resnet=bool(blocks))
    kept = format_1.dictated_by(network)
    network |= {"class_names": names, "input_size": size, "image_size": size}
    lacks_statistics = bool(blocks) and not any(name.endswith("/moving_mean") for name in arrays)
    arrays = _with_averages(prefix, arrays)
    return format_1.described(
        str(prefix), arrays, network, kept=[kept], lacks_statistics=lacks_statistics
    )


def _slim_image_size(prefix: Path, arrays: Arrays) -> int:
    kernels = [int(m[1]) for name in arrays if (m := re.search(r"AuxLogits/Conv2d_2a_(\d)x", name))]
    if kernels and kernels[0] not in _SIZES:
        return 299
    size, sizes = _SIZES[kernels[0]] if kernels else (299, "")
    cause = f"was trained at {sizes} px" if kernels else "does not show its image size"
    note(f"{prefix} {cause}. Taking {size}; if that is wrong, give --image_size.")
    return size


def _with_averages(prefix: Path, arrays: Arrays) -> Arrays:
    """Slim keeps averaged weights so that they are the ones to evaluate."""
    weights = [name for name in arrays if format_1.is_weight(name, arrays)]
    averaged = {name: arrays[name + _AVERAGE] for name in weights if name + _AVERAGE in arrays}
    if not averaged:
        return arrays
    if lacking := [name for name in weights if name not in averaged and "/moving_" not in name]:
        note(f"{prefix} has no {_AVERAGE[1:]} of {listing(lacking, 1)}, so none is used.")
        return arrays
    note(f"Using the {_AVERAGE[1:]} copies of the weights in {prefix}.")
    return arrays | averaged


def placeholder_names(classes: int) -> tuple[str, ...]:
    return tuple(f"class_{index}" for index in range(max(classes, 1)))


def without_assumed_names(checkpoint: Checkpoint) -> Checkpoint:
    """Ten classes are taken for CIFAR-10's, unless the user names other data."""
    held = checkpoint.description
    is_named = held.settings or Path(checkpoint.source).with_name("labels.txt").is_file()
    if is_named or held.class_names != cifar.CIFAR10.class_names:
        return checkpoint
    _note_unnamed(checkpoint.source)
    return checkpoint.described(class_names=placeholder_names(10))


def _note_unnamed(source: str | Path) -> None:
    note(f"{source} does not name its classes. To name them, put a labels.txt beside it.")


def _class_names(prefix: Path, classes: int, *, is_resnet: bool) -> Sequence[str]:
    if classes and (file := prefix.with_name("labels.txt")).is_file():
        names = _read_labels(file, classes)
        note(f"The classes are those in {file}: {listing(names, 3)}.")
        return names
    if classes == 1001:
        return ("background", *imagenet.class_names())
    if is_resnet and classes == 10:
        return cifar.CIFAR10.class_names
    if classes:
        _note_unnamed(prefix)
    return placeholder_names(classes)


def _read_labels(file: Path, classes: int) -> Sequence[str]:
    """Slim writes "0:daisy". A name alone on each line is as common."""
    try:
        lines = [line.strip() for line in file.read_text("utf-8-sig").splitlines() if line.strip()]
    except UnicodeDecodeError as error:
        raise UserError(f"{file} is not UTF-8 text. Save it in that encoding.") from error
    numbered = [
        match for line in lines if (match := re.fullmatch(r"(\d+)\s*([:,;\s])\s*(.+)", line))
    ]
    is_numbered = len(numbered) == len(lines) or any(match[2] == ":" for match in numbered)
    names = {int(m[1]): m[3] for m in numbered} if is_numbered else dict(enumerate(lines))
    if len(lines) != classes or sorted(names) != list(range(classes)):
        raise UserError(
            f"{file} must have one line for each of the checkpoint's {classes} classes: all as "
            f"0:name to {classes - 1}:name, or all as names alone. It has {len(lines)} lines."
        )
    return imagenet.told_apart([names[index] for index in range(classes)])
