"""A model for sharing: one safetensors file, with its description and nothing private."""

import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy

from trainkit.errors import UserError
from trainkit.nn.weights import BODY, HEAD
from trainkit.runs import history
from trainkit.runs.checkpoint import FORMAT_VERSION, Checkpoint, Description

_KEY = "cifar10_train"


def to_bytes(checkpoint: Checkpoint, metadata: Mapping[str, str]) -> bytes:
    held, weights = checkpoint.description, checkpoint.part(BODY, HEAD)
    # The photos' digests would tell whoever has a photo whether it was trained on.
    public = dataclasses.replace(
        held,
        weights={name: held.weights[name] for name in weights},
        settings={name: value for name, value in held.settings.items() if name != "version"},
        kept=[],
        split={},
        run_id="",
        origin="",
        timed="",
    )
    curve = {name: array.tolist() for name, array in history.curve_arrays(checkpoint.state).items()}
    stored = {"format": FORMAT_VERSION, "description": vars(public), "history": curve}
    arrays = {name: np.array(array, order="C") for name, array in weights.items()}
    return safetensors.numpy.save(arrays, {**metadata, _KEY: json.dumps(stored)})


def is_one(location: str | Path) -> bool:
    return Path(location).suffix == ".safetensors" or start_of(location)[8:10] == b'{"'


def start_of(location: str | Path) -> bytes:
    if not (path := Path(location).expanduser()).is_file():
        return b""
    with path.open("rb") as file:
        return file.read(32)


def read(path: Path) -> Checkpoint:
    if not path.is_file():
        raise UserError(f"There is no file {path}.")
    try:
        with safetensors.safe_open(path, "numpy") as file:
            if _KEY not in (metadata := file.metadata() or {}):
                raise UserError(
                    f"Another program wrote {path}, so it does not say which network it holds. "
                    "Only the files of export --format=weights can be opened."
                )
            stored = json.loads(metadata[_KEY])
            if stored["format"] > FORMAT_VERSION:
                raise UserError(f"{path} was written by a newer release. Upgrade to open it.")
            description = Description.from_json(stored["description"])
            weights = {name: file.get_tensor(name) for name in description.weights}
            state = {name: np.array(values) for name, values in stored["history"].items()}
    except (safetensors.SafetensorError, ValueError, TypeError, KeyError) as error:
        raise UserError(f"{path} is truncated or damaged: {error}.") from error
    return Checkpoint(str(path), description, weights, state)
