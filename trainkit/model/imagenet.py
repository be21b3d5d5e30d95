"""ImageNet weights and class names, from the Hugging Face Hub."""

import json
import logging
from collections import Counter
from pathlib import Path

import safetensors.numpy

from trainkit.errors import UserError
from trainkit.nn import weights
from trainkit.nn.network import look_up
from trainkit.runs.checkpoint import Checkpoint, Description

_WEIGHTS = (
    "timm/inception_v3.tv_in1k",
    "model.safetensors",
    "393d84cc85c467d8fbc0dc81a65c04e87a32572c",
)
_NAMES = ("microsoft/resnet-50", "config.json", "34c2154c194f829b11125337b98c8f5f9965ff19")

_BATCH_NORM = {
    "bn.bias": "beta",
    "bn.weight": "gamma",
    "bn.running_mean": "moving_mean",
    "bn.running_var": "moving_variance",
}

# For each kind of block, torchvision's convolutions in the order in which ours are created.
_35X35 = "1x1 5x5_1 5x5_2 3x3dbl_1 3x3dbl_2 3x3dbl_3 _pool"
_17X17 = "1x1 7x7_1 7x7_2 7x7_3 7x7dbl_1 7x7dbl_2 7x7dbl_3 7x7dbl_4 7x7dbl_5 _pool"
_8X8 = "1x1 3x3_1 3x3_2a 3x3_2b 3x3dbl_1 3x3dbl_2 3x3dbl_3a 3x3dbl_3b _pool"
_BRANCHES = {
    **dict.fromkeys(("Mixed_5b", "Mixed_5c", "Mixed_5d"), _35X35),
    "Mixed_6a": "3x3 3x3dbl_1 3x3dbl_2 3x3dbl_3",
    **dict.fromkeys(("Mixed_6b", "Mixed_6c", "Mixed_6d", "Mixed_6e"), _17X17),
    "Mixed_7a": "3x3_1 3x3_2 7x7x3_1 7x7x3_2 7x7x3_3 7x7x3_4",
    **dict.fromkeys(("Mixed_7b", "Mixed_7c"), _8X8),
}


def _fetch(repository: str, name: str, revision: str) -> Path:
    """A pinned revision that is in the cache is used without asking the network."""
    from huggingface_hub import constants, hf_hub_download  # Slow, and seldom needed.

    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    try:
        return Path(hf_hub_download(repository, name, revision=revision))
    except Exception as error:  # The Hub's errors, and those of whichever HTTP client it uses.
        cache = Path(constants.HF_HUB_CACHE)
        place = cache / f"models--{repository.replace('/', '--')}" / "snapshots" / revision / name
        raise UserError(
            f"Could not download {name} of {repository} ({type(error).__name__}). Fetch\n"
            f"  https://huggingface.co/{repository}/resolve/{revision}/{name}\n"
            f"and save it as\n  {place}"
        ) from error


def class_names() -> tuple[str, ...]:
    """The first synonym of each class."""
    labels = json.loads(_fetch(*_NAMES).read_bytes())["id2label"]
    return told_apart([labels[str(index)].split(",")[0] for index in range(len(labels))])


def told_apart(names: list[str]) -> tuple[str, ...]:
    """Names that repeat get their index: "crane (134)"."""
    counts = Counter(names)
    return tuple(name if counts[name] == 1 else f"{name} ({i})" for i, name in enumerate(names))


def checkpoint() -> Checkpoint:
    network = look_up("inception_v3", "torchvision")(num_classes=1000, image_size=299)
    declared = weights.declare(network).items()
    parts = {name: weight.part for name, weight in declared if weight.part != weights.AUXILIARY}
    arrays = _arrays(list(parts))
    description = Description(
        "inception_v3", "torchvision", vars(network), class_names(), 299, 299 / 341, parts
    )
    return Checkpoint("pretrained:imagenet", description, arrays)


def _arrays(variable_names: list[str]) -> weights.Arrays:
    """torchvision's weights under our `variable_names`, which must be in the order of creation."""
    path = _fetch(*_WEIGHTS)
    try:
        source = safetensors.numpy.load_file(path)
    except safetensors.SafetensorError as error:
        raise UserError(f"{path.resolve()} is damaged. Remove it to download it again.") from error
    *scopes, head = (n.removesuffix("/weights") for n in variable_names if n.endswith("/weights"))
    stem = [scope.split("/")[1] for scope in scopes if "Mixed" not in scope]
    blocks = [
        f"{block}.branch{name}" for block, names in _BRANCHES.items() for name in names.split()
    ]

    arrays = {
        f"{head}/weights": source["fc.weight"].T[None, None],
        f"{head}/biases": source["fc.bias"],
    }
    for ours, theirs in zip(scopes, stem + blocks, strict=True):
        arrays[f"{ours}/weights"] = source[f"{theirs}.conv.weight"].transpose(2, 3, 1, 0)
        for their_name, our_name in _BATCH_NORM.items():
            arrays[f"{ours}/BatchNorm/{our_name}"] = source[f"{theirs}.{their_name}"]
    return arrays
