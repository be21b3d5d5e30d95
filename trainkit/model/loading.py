"""From a location to a Checkpoint in today's format, whoever wrote it."""

import dataclasses
import math
from pathlib import Path

from hyper_parameters import Settings
from trainkit.console import note
from trainkit.errors import Damaged, UserError
from trainkit.model import foreign, format_1, imagenet, weights_file
from trainkit.nn.network import is_users
from trainkit.runs import tensor_files
from trainkit.runs.checkpoint import FORMAT_VERSION, PRIVATE_FILE, Checkpoint, Description, Private
from trainkit.runs.history import closing_row

SHIPPED = {
    f"pretrained:{name}": Path(__file__).parent / "pretrained" / f"{name}.safetensors"
    for name in ("cifar10", "resnet32")
}


def read(location: str | Path, image_size: int | None = None) -> Checkpoint:
    """Takes a run's folder, a checkpoint, exported weights, or the name of a pretrained model.

    `image_size` is for other programs' checkpoints, which do not record theirs. Whoever builds
    the network must use `load`.
    """
    if location == "pretrained:imagenet":
        return imagenet.checkpoint()
    if file := SHIPPED.get(str(location)):
        return dataclasses.replace(weights_file.read(file), source=str(location))
    if str(location).startswith("pretrained:"):
        raise UserError(f"There is no {location}. Use {', '.join(SHIPPED)} or pretrained:imagenet.")
    if weights_file.is_one(location):
        return weights_file.read(Path(location).expanduser())
    if kind := _kind_of_export(Path(location).expanduser()):
        raise UserError(
            f"{location} is {kind}, which is for other programs. Name the run that it came from, "
            "or a file from export --format=weights."
        )
    try:
        return _read(prefix := tensor_files.find(location), image_size)
    except Damaged as error:
        earlier = tensor_files.in_folder(prefix.parent)[:-1]
        if tensor_files.names_one_checkpoint(location) or not earlier:
            raise
        raise Damaged(f"{error}\nYou can name the one before it: {earlier[-1]}.") from error


def _kind_of_export(path: Path) -> str:
    start = weights_file.start_of(path)
    if start[4:8] == b"TFL3":
        return "a TFLite model"
    if start and (path.suffix == ".onnx" or b"tf2onnx" in start):
        return "an ONNX model"
    is_saved_model = path.name == "saved_model.pb" or (path / "saved_model.pb").exists()
    return "a SavedModel" * (is_saved_model and not tensor_files.in_folder(path))


def load(location: str | Path, model: str = "", image_size: int | None = None) -> Checkpoint:
    """Like read. `model` is the user's --model, and only that can name a module to import."""
    checkpoint = read(location, image_size)
    if not is_users(stored := checkpoint.description.model):
        return checkpoint
    if not is_users(model):
        raise UserError(
            f"{checkpoint.source} holds the network {stored}. A checkpoint cannot make us run "
            f"code, so if you have that file and trust it, add --model={stored}."
        )
    return checkpoint.described(model=model)  # It may have moved.


def load_trained(location: str | Path, settings: Settings) -> Checkpoint:
    """Like load, for commands that rely on the weights. Says if their run had not ended."""
    checkpoint = load(location, settings.model, given_size(settings))
    if (
        "dataset" in settings.given
        and settings.dataset != "cifar10"
        and not weights_file.is_one(location)
    ):
        checkpoint = foreign.without_assumed_names(checkpoint)
    done, steps = checkpoint.next_step, planned_steps(checkpoint)
    if not done or (steps is None and done > 1) or (steps is not None and done >= steps):
        return checkpoint
    at = f"step {done - 1:,}" + (f" of {steps:,}" if steps else "")
    if done == 1 and not tensor_files.names_one_checkpoint(location):
        raise UserError(
            f"The run in {location} has saved nothing since {at}, so its weights are untrained. "
            f"Train it first. To use them anyway, name the checkpoint: {checkpoint.source}."
        )
    note(f"{checkpoint.source} is from an unfinished run: {at}.")
    return checkpoint


def note_unknown_photos(checkpoint: Checkpoint) -> None:
    if checkpoint.settings.get("dataset") != "folder" or checkpoint.private.photos:
        return
    lack = "does not record its training photos, so they"
    if checkpoint.description.split:
        lack = f"has no {PRIVATE_FILE} beside it, so altered copies of its training photos"
    note(f"{checkpoint.source} {lack} cannot be left out. If any are scored, the error is too low.")


def given_size(settings: Settings) -> int | None:
    return settings.image_size if "image_size" in settings.given else None


def planned_steps(checkpoint: Checkpoint) -> int | None:
    """None if another program wrote the checkpoint."""
    settings = checkpoint.settings
    if "train_steps" in settings or not settings:
        return settings.get("train_steps")
    if closing_row(checkpoint.state):
        return checkpoint.next_step
    images = format_1.epoch_size(checkpoint)
    steps: int = math.ceil(settings["epochs"] * images / settings["train_batch_size"])
    return steps


def _read(prefix: Path, image_size: int | None = None) -> Checkpoint:
    arrays, stored = tensor_files.read(prefix), tensor_files.read_description(prefix)
    if not stored:
        return foreign.translate(prefix, arrays, image_size)
    if (version := stored.pop("format")) > FORMAT_VERSION:
        raise UserError(f"{prefix} was written by a newer release. Upgrade to open it.")
    if version == 1:
        return format_1.translate(str(prefix), arrays, stored)
    try:
        description = Description.from_json(stored)
    except (TypeError, KeyError) as error:
        raise UserError(f"{prefix} is damaged, or from a newer release: {error}.") from error
    weights = {name: arrays.pop(name) for name in description.weights if name in arrays}
    private = Private.beside(prefix, description.run_id)
    return Checkpoint(str(prefix), description, weights, arrays, private)
