"""What every source of images looks like to the rest of the program."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Protocol

import numpy as np

Split = Mapping[str, list[str]]  # The digests of the photos in "train", "validation" and "test".
Files = dict[str, dict[str, str]]  # For each of those parts, each file's name and digest.
Looks = dict[str, list[str]]  # For each digest: its class, its look, and its group in a table.


class Images(Protocol):
    @property
    def labels(self) -> np.ndarray: ...

    def plain(self, indices: np.ndarray) -> np.ndarray:
        """The images as evaluation sees them: uint8, NHWC."""

    def subset(self, indices: np.ndarray, labels: np.ndarray) -> "Images": ...


@dataclasses.dataclass(frozen=True)
class InMemory:
    values: np.ndarray  # Pixels, or the features that a frozen body has made of them.
    labels: np.ndarray

    def plain(self, indices: np.ndarray) -> np.ndarray:
        return self.values[indices]

    def subset(self, indices: np.ndarray, labels: np.ndarray) -> "InMemory":
        return InMemory(self.values[indices], labels)


@dataclasses.dataclass(frozen=True)
class Seen:
    """What a model's weights have had to do with photos. A new network has seen nothing."""

    split: Split = dataclasses.field(default_factory=dict)
    photos: Files = dataclasses.field(default_factory=dict)
    looks: Looks = dataclasses.field(default_factory=dict)
    class_names: tuple[str, ...] = ()
    fingerprint: str = ""
    crop_fraction: float | None = None
    white_level: float = 0


@dataclasses.dataclass(frozen=True)
class Dataset:
    title: str
    class_names: tuple[str, ...]
    parts: Mapping[str, Images]  # "train", and "validation" or "test" or both.
    fingerprint: str = ""  # Changes when an image or a label does.
    input_size: int = 32
    crop_fraction: float | None = 1.0  # See images.Fit for these two.
    white_level: float = 0
    photos: Files = dataclasses.field(default_factory=dict)
    looks: Looks = dataclasses.field(default_factory=dict)
    place: str = ""  # Of the user's data, as it stands in the title.

    @property
    def short_title(self) -> str:
        """For pictures. They get shared, and a path tells whose machine they came from."""
        name = Path(self.place).expanduser().resolve().name
        return self.title.removesuffix(self.place) + name if self.place else self.title

    @property
    def train(self) -> Images:
        return self.parts["train"]

    @property
    def validation_name(self) -> str:
        """The part that training reports on."""
        return "validation" if "validation" in self.parts else "test"

    @property
    def validation(self) -> Images:
        return self.parts[self.validation_name]

    def counts(self) -> dict[str, list[int]]:
        """For each part, the images of each class."""
        return {
            name: np.bincount(part.labels, minlength=len(self.class_names)).tolist()
            for name, part in self.parts.items()
        }

    def class_weights(self) -> np.ndarray:
        """With these, every class counts alike in training. Their mean over the images is 1."""
        counts = np.array(self.counts()["train"])
        return np.asarray(counts.sum() / np.count_nonzero(counts) / np.maximum(counts, 1))


def split_of(photos: Files, earlier: Split) -> Split:
    """Without the files' names. What the weights were trained on before stays in "train"."""
    split = {part: sorted(files.values()) for part, files in photos.items()}
    if gone := set(earlier.get("train", ())).difference(split.get("train", ())):
        split["train"] = [*split.get("train", ()), *sorted(gone)]
    return split
