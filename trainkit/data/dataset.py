"""What every source of images looks like to the rest of the program."""

import dataclasses
from typing import Any, Protocol

import numpy as np

RANDOM_NUMBERS_PER_IMAGE = 4


class Images(Protocol):
    """Labelled images. Both methods return uint8 NHWC."""

    @property
    def labels(self) -> np.ndarray: ...

    def plain(self, indices: np.ndarray) -> np.ndarray:
        """The images as evaluation sees them."""

    def augmented(self, indices: np.ndarray, chance: np.ndarray, flips: np.ndarray) -> np.ndarray:
        """Random crops. Each image has a row of `chance`, uniform in [0, 1), and one of `flips`."""


@dataclasses.dataclass(frozen=True)
class Dataset:
    title: str
    class_names: tuple[str, ...]
    train: Images
    validation: Images  # What training reports on.
    test: Images  # What eval scores. It may be the same as `validation`.
    validation_name: str  # "test" if training reports on the test set, or else "validation".
    fingerprint: str  # Changes when an image or a label does.
    input_size: int = 32
    crop_fraction: float = 1.0  # The part of a photo's short side that evaluation keeps.
    photos: dict[str, Any] = dataclasses.field(default_factory=dict)  # A folder's split.


def index_batches(indices: np.ndarray, batch_size: int) -> list[np.ndarray]:
    return [indices[start : start + batch_size] for start in range(0, len(indices), batch_size)]
