"""From a location to a Checkpoint in today's format, whoever wrote it."""

import dataclasses
from pathlib import Path

from trainkit.errors import UserError
from trainkit.model import imagenet, older
from trainkit.nn.network import is_users
from trainkit.runs import tensor_files
from trainkit.runs.checkpoint import FORMAT_VERSION, Checkpoint, Description, Private

PRETRAINED_CIFAR10 = Path(__file__).parent / "pretrained" / "cifar10"


def load(location: str | Path, model: str = "") -> Checkpoint:
    """Takes a run's folder, a checkpoint, pretrained:cifar10 or pretrained:imagenet.

    `model` is the user's --model. Only that can name a module to import.
    """
    if location == "pretrained:imagenet":
        return imagenet.checkpoint()
    if location == "pretrained:cifar10":
        return dataclasses.replace(_read(PRETRAINED_CIFAR10), source=str(location))
    if str(location).startswith("pretrained:"):
        raise UserError(f"There is no {location}. Use pretrained:cifar10 or pretrained:imagenet.")
    checkpoint = _read(tensor_files.find(location))
    if not is_users(stored := checkpoint.description.model):
        return checkpoint
    if not is_users(model):
        raise UserError(
            f"{checkpoint.source} holds the network {stored}. A checkpoint cannot make us run "
            f"code, so if you have that file and trust it, add --model={stored}."
        )
    description = dataclasses.replace(checkpoint.description, model=model)  # It may have moved.
    return dataclasses.replace(checkpoint, description=description)


def _read(prefix: Path) -> Checkpoint:
    arrays, stored = tensor_files.read(prefix), tensor_files.read_description(prefix)
    if not stored:
        return older.from_another_program(str(prefix), arrays)
    if (version := stored.pop("format")) > FORMAT_VERSION:
        raise UserError(f"{prefix} was written by a newer release. Upgrade to open it.")
    if version == 1:
        return older.from_format_1(str(prefix), arrays, stored)
    try:
        description = Description.from_json(stored)
    except (TypeError, KeyError) as error:
        raise UserError(f"{prefix} is damaged, or from a newer release: {error}.") from error
    weights = {name: arrays.pop(name) for name in description.weights if name in arrays}
    private = Private.beside(prefix, description.run_id)
    return Checkpoint(str(prefix), description, weights, arrays, private)
