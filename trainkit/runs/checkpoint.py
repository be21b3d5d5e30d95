"""A checkpoint: weights, the state that training continues from, and what both are."""

import dataclasses
import hashlib
import json
from pathlib import Path
from typing import Any

from trainkit.data.dataset import Files, Looks, Seen, Split
from trainkit.data.images import Fit
from trainkit.errors import UserError
from trainkit.nn.network import Network, look_up
from trainkit.nn.weights import Arrays
from trainkit.runs import tensor_files

FORMAT_VERSION = 2
NEXT_STEP = "Variable"  # The original's name for its step counter.
PRIVATE_FILE = "private.json"


@dataclasses.dataclass(frozen=True)
class Description:
    """Stored inside the checkpoint, as JSON. It holds no path and no file's name."""

    model: str
    variant: str
    fields: dict[str, Any]  # The network's.
    class_names: tuple[str, ...]
    input_size: int  # Of the uint8 images that go in. Inception enlarges CIFAR's.
    crop_fraction: float | None  # The part of a photo's short side that is kept. None keeps all.
    weights: dict[str, str]  # For each weight's name: "body", "head" or "auxiliary".
    behaviour: list[list[float]] = dataclasses.field(default_factory=list)
    lacks_statistics: bool = False  # The original keeps no moving statistics.
    white_level: float = 0  # Of images with more than 8 bits. With 0, each file has its own.
    temperature: float = 1  # In use, the logits are divided by it. `behaviour` is from before that.

    # The rest is empty if another program wrote the checkpoint.
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)
    given: list[str] = dataclasses.field(default_factory=list)  # The settings that were flags.
    kept: list[dict[str, Any]] = dataclasses.field(default_factory=list)  # These beat the tables.
    code: dict[str, str] | None = None  # Digests of the augmentation and of Train's overrides.
    epoch: list[int] | None = None  # The images and the batch size that `epochs` was counted in.
    fingerprint: str = ""
    split: Split = dataclasses.field(default_factory=dict)
    features_key: str = ""  # Under which its frozen body's features are cached.
    fitted_spread: float = 0  # Of a fitted head's first logits. See calibration.spread.
    replicas: int = 1
    arithmetic: str = ""  # What --precision came to.
    run_id: str = ""
    origin: str = ""  # A digest of the checkpoint that the run branched from.
    first_weights: str = ""  # A digest of those of --init_from.
    changes: list[str] = dataclasses.field(default_factory=list)  # What --is_use_ckpt let through.
    cost: dict[str, Any] = dataclasses.field(default_factory=dict)  # anatomy.totals and digest.
    seconds: float | None = None  # That training has taken, over all its commands.
    timed: str = ""  # Its own name, if it may be pruned. A copy under another name is the user's.

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Description":
        return dataclasses.replace(cls(**stored), class_names=tuple(stored["class_names"]))

    def network(self) -> Network:
        """The loader has made sure that the user named `model`, if it is a module."""
        network = look_up(self.model, self.variant)
        if gone := self.fields.keys() - network.field_names():
            raise UserError(f"These weights need the field {min(gone)}, which {self.model} lacks.")
        tuples = {name: tuple(v) for name, v in self.fields.items() if isinstance(v, list)}
        return network(**{**self.fields, **tuples})

    def was_mirrored(self) -> bool:
        """Whether training flipped its images. Other programs' scripts all do."""
        unrecorded = "" if self.settings.get("freeze_body") else "flip"
        return "flip" in self.settings.get("augment", unrecorded).split(",")

    def fit(self) -> Fit:
        return Fit(self.input_size, self.crop_fraction, self.white_level)

    def architecture(self) -> dict[str, Any]:
        """What these weights dictate, whatever the data."""
        fields = {k: v for k, v in self.fields.items() if k not in Network.field_names()}
        return {"model": self.model, "variant": self.variant, **fields}


@dataclasses.dataclass(frozen=True)
class Private:
    """Stored beside a run's checkpoints. Without it they still open, and continue."""

    paths: dict[str, str] = dataclasses.field(default_factory=dict)  # The settings, as typed.
    data_dir: str = ""  # Absolute.
    photos: Files = dataclasses.field(default_factory=dict)
    looks: Looks = dataclasses.field(default_factory=dict)

    def to_json(self, run_id: str) -> bytes:
        stored = {"cifar10_train_format": FORMAT_VERSION, "run_id": run_id, "private": vars(self)}
        return json.dumps(stored, indent=1).encode()

    @classmethod
    def beside(cls, prefix: Path, run_id: str) -> "Private":
        file = prefix.with_name(PRIVATE_FILE)
        try:
            stored = json.loads(file.read_bytes())
            return cls(**stored["private"]) if stored["run_id"] == run_id else cls()
        except FileNotFoundError:
            return cls()
        except (ValueError, TypeError, KeyError) as error:
            raise UserError(f"{file} is damaged. Remove it, and give --data_dir.") from error


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    source: str
    description: Description
    weights: Arrays
    state: Arrays = dataclasses.field(default_factory=dict)  # The optimiser's, step and history.
    private: Private = Private()

    @property
    def next_step(self) -> int:
        return int(self.state.get(NEXT_STEP, 0))

    @property
    def settings(self) -> dict[str, Any]:
        return self.description.settings | self.private.paths

    def described(self, **changes: Any) -> "Checkpoint":
        return dataclasses.replace(
            self, description=dataclasses.replace(self.description, **changes)
        )

    def seen(self) -> Seen:
        held, private = self.description, self.private
        fit = held.crop_fraction, held.white_level
        return Seen(
            held.split, private.photos, private.looks, held.class_names, held.fingerprint, *fit
        )

    def digest(self) -> str:
        arrays = (self.weights[name].tobytes() for name in sorted(self.weights))
        return hashlib.sha256(b"".join(arrays)).hexdigest()[:16]

    def part(self, *parts: str) -> Arrays:
        return {k: v for k, v in self.weights.items() if self.description.weights[k] in parts}

    def write(self, prefix: Path) -> None:
        description = {**vars(self.description), "format": FORMAT_VERSION}
        tensor_files.write(prefix, self.weights | self.state, description)


def as_stored(value: Any) -> Any:
    """Tuples come back from a checkpoint as lists."""
    return json.loads(json.dumps(value))
