"""Translates release 0.1's checkpoints, which do not list their weights."""

import dataclasses
import re
from typing import Any

from trainkit.data.dataset import split_of
from trainkit.nn.network import ORIGINAL_RESNET
from trainkit.nn.weights import AUXILIARY, BODY, HEAD, Arrays
from trainkit.runs.checkpoint import Checkpoint, Description, Private

_STATE = re.compile(r"(^|/)(Momentum|RMSProp|Adam|ExponentialMovingAverage|progress)(_\d+)?(/|$)")
_SIZES = {"resnet": ("num_residual_blocks", "width"), "inception_v3": ("depth_multiplier",)}
_ONLY_CHOICES = {"resnet": ORIGINAL_RESNET, "inception_v3": {}}
_NOT_YET_SETTINGS = {
    "balance_classes": False,
    "train_size": 0,
    "random_labels": 0.0,
    "momentum": 0.9,
    "warmup_steps": 0,
    "calibrate": False,
    "skip_learnt": 0.0,
}


def is_weight(name: str, arrays: Arrays) -> bool:
    """Scalars are counters and averages, unless an optimiser has kept a velocity for them."""
    is_slot = name.rpartition("/")[0] in arrays  # Every optimiser names its state after the weight.
    return not (is_slot or _STATE.search(name)) and bool(
        arrays[name].ndim or f"{name}/Momentum" in arrays
    )


def _part(name: str) -> str:
    if name.startswith("InceptionV3/AuxLogits/"):
        return AUXILIARY
    return HEAD if name.startswith(("fc/fc_", "InceptionV3/Logits/")) else BODY


def dictated_by(network: dict[str, Any]) -> dict[str, Any]:
    """The settings that such weights fix, whatever the defaults are."""
    names = "model", "variant", *_SIZES[network["model"]]
    return {name: network[name] for name in names} | _ONLY_CHOICES[network["model"]]


def described(source: str, arrays: Arrays, network: dict[str, Any], **more: Any) -> Checkpoint:
    """`network` is format 1's "architecture"."""
    model, names = network["model"], tuple(network["class_names"])
    fields = {name: network[name] for name in ("image_size", *_SIZES[model])} | _ONLY_CHOICES[model]
    weights = {name: array for name, array in arrays.items() if is_weight(name, arrays)}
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


def translate(source: str, arrays: Arrays, stored: dict[str, Any]) -> Checkpoint:
    settings, given = dict(stored["settings"]), list(stored.get("given", ()))
    settings["small_images"] = ",".join(f"{end}:{scale}" for end, scale in settings["small_images"])
    settings["freeze_body"] = settings["recipe"] == "finetune"
    settings |= _NOT_YET_SETTINGS | _ONLY_CHOICES[settings["model"]]
    if not settings["freeze_body"] or settings.get("unfreeze_from"):
        settings["augment"] = "crop,flip"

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
        kept |= dictated_by(stored["architecture"])
    photos = stored.get("photos", {})
    checkpoint = described(
        source,
        arrays,
        stored["architecture"],
        settings=settings,
        given=given,
        kept=[kept, length],
        split=split_of(photos, {}),
        **{k: stored[k] for k in ("fingerprint", "replicas", "run_id", "origin") if k in stored},
    )
    private = Private(paths, stored.get("data_dir", ""), photos)
    return dataclasses.replace(checkpoint, private=private)


def epoch_size(checkpoint: Checkpoint) -> int:
    """Format 1 stores a length in epochs, but not how many training images there were."""
    if photos := checkpoint.description.split.get("train"):
        return len(photos)
    settings = checkpoint.settings
    return (6000 if settings["dataset"] == "shapes" else 50_000) - int(settings["validation_size"])
