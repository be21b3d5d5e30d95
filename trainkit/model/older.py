"""Translates checkpoints that do not list their weights: format 1, the original's, and Slim's."""

import dataclasses
import re
from typing import Any

from trainkit.data import cifar
from trainkit.data.dataset import split_of
from trainkit.errors import UserError
from trainkit.model import imagenet
from trainkit.nn.weights import AUXILIARY, BODY, HEAD, Arrays
from trainkit.runs.checkpoint import Checkpoint, Description, Private

_STATE = re.compile(r"(^|/)(Momentum|RMSProp|Adam|ExponentialMovingAverage|progress)(_\d+)?(/|$)")
_SIZES = {"resnet": ("num_residual_blocks", "width"), "inception_v3": ("depth_multiplier",)}


def _is_weight(name: str, arrays: Arrays) -> bool:
    """Scalars are counters and averages, unless an optimiser has kept a velocity for them."""
    return not _STATE.search(name) and bool(arrays[name].ndim or f"{name}/Momentum" in arrays)


def _part(name: str) -> str:
    if name.startswith("InceptionV3/AuxLogits/"):
        return AUXILIARY
    return HEAD if name.startswith(("fc/fc_", "InceptionV3/Logits/")) else BODY


def _described(source: str, arrays: Arrays, network: dict[str, Any], **more: Any) -> Checkpoint:
    """`network` is format 1's "architecture"."""
    model, names = network["model"], tuple(network["class_names"])
    fields = {name: network[name] for name in ("image_size", *_SIZES[model])}
    weights = {name: array for name, array in arrays.items() if _is_weight(name, arrays)}
    description = Description(
        model,
        network["variant"],
        fields | {"num_classes": len(names)},
        names,
        network["input_size"],
        network["crop_fraction"],
        {name: _part(name) for name in weights},
        **more,
    )
    state = {name: array for name, array in arrays.items() if name not in weights}
    return Checkpoint(source, description, weights, state)


def from_format_1(source: str, arrays: Arrays, stored: dict[str, Any]) -> Checkpoint:
    settings, given = dict(stored["settings"]), list(stored.get("given", ()))
    settings["small_images"] = ",".join(f"{end}:{scale}" for end, scale in settings["small_images"])
    settings["freeze_body"] = settings["recipe"] == "finetune"

    # Defaults change between releases, and the same command must still continue the run. The
    # length comes in a layer of its own: with `epochs`, decay steps moved from a run of 80,000.
    local = ("version", "data_dir", "is_use_ckpt", "ckpt_path", "num_replicas")
    kept = {k: v for k, v in settings.items() if k not in (*given, *local)}
    length = {"epochs": kept.pop("epochs")} if kept.get("epochs") else {}
    if "train_steps" not in settings:
        kept["train_steps"] = 80_000

    paths = {k: settings.pop(k) for k in ("data_dir", "ckpt_path") if k in settings}
    if settings["init_from"] and not settings["init_from"].startswith("pretrained:"):
        paths["init_from"] = settings.pop("init_from")
        kept.pop("init_from", None)
    if stored.get("inherits_architecture"):
        network = stored["architecture"]
        kept |= {name: network[name] for name in ("model", "variant", *_SIZES[network["model"]])}
    photos = stored.get("photos", {})
    checkpoint = _described(
        source,
        arrays,
        stored["architecture"],
        settings=settings,
        given=given,
        kept=[kept, length],
        split=split_of(photos),
        **{k: stored[k] for k in ("fingerprint", "replicas", "run_id", "origin") if k in stored},
    )
    private = Private(paths, stored.get("data_dir", ""), photos)
    return dataclasses.replace(checkpoint, private=private)


def from_another_program(source: str, arrays: Arrays) -> Checkpoint:
    network: dict[str, Any]
    if blocks := [
        int(match[1]) for name in arrays if (match := re.match(r"conv[123]_(\d+)/", name))
    ]:
        classes = len(arrays.get("fc/fc_bias", range(10)))
        network = {"model": "resnet", "variant": "original", "crop_fraction": 1.0}
        network |= {"num_residual_blocks": max(blocks) + 1, "width": 16, "image_size": 32}
    elif any(name.startswith("InceptionV3/") for name in arrays):
        classes = len(arrays.get("InceptionV3/Logits/Conv2d_1c_1x1/biases", ()))
        widest = arrays.get(
            "InceptionV3/Mixed_7c/Branch_2/Conv2d_0a_1x1/BatchNorm/beta", range(448)
        )
        network = {"model": "inception_v3", "variant": "slim", "crop_fraction": 0.875}
        network |= {"depth_multiplier": round(len(widest) / 448, 2), "image_size": 299}
    else:
        raise UserError(f"{source} holds neither the 6n+2 ResNet nor Slim's Inception-v3.")

    if classes == 1001:
        names = ("background", *imagenet.class_names())
    elif blocks and classes == 10:
        names = cifar.CIFAR10.class_names
    else:
        names = tuple(f"class_{index}" for index in range(max(classes, 1)))
    kept = {k: network[k] for k in ("model", "variant", *_SIZES[network["model"]])}
    network |= {"class_names": names, "input_size": network["image_size"]}
    lacks_statistics = bool(blocks) and not any(name.endswith("/moving_mean") for name in arrays)
    return _described(source, arrays, network, kept=[kept], lacks_statistics=lacks_statistics)
