"""What every source of images looks like to the rest of the program."""

import dataclasses
from collections.abc import Mapping
from typing import Protocol

import numpy as np

Split = Mapping[str, list[str]]  # The digests of the photos in "train", "validation" and "test".


class Images(Protocol):
    @property
    def labels(self) -> np.ndarray: ...

    def plain(self, indices: np.ndarray) -> np.ndarray:
        """The images as evaluation sees them: uint8, NHWC."""


@dataclasses.dataclass(frozen=True)
class InMemory:
    values: np.ndarray  # Pixels, or the features that a frozen body has made of them.
    labels: np.ndarray

    def plain(self, indices: np.ndarray) -> np.ndarray:
        return self.values[indices]


@dataclasses.dataclass(frozen=True)
class Dataset:
    title: str
    class_names: tuple[str, ...]
    parts: Mapping[str, Images]  # "train", and "validation" or "test" or both.
    fingerprint: str = ""  # Changes when an image or a label does.
    input_size: int = 32
    crop_fraction: float = 1.0  # The part of a photo's short side that evaluation keeps.
    # For each part of a folder, the digest of each file.
    photos: dict[str, dict[str, str]] = dataclasses.field(default_factory=dict)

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


def split_of(photos: Mapping[str, Mapping[str, str]]) -> Split:
    """Without the files' names."""
    return {part: sorted(files.values()) for part, files in photos.items()}
