"""--skip_learnt: a step is offered more images than it needs, and takes those it knows least."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

STORED = "skip_learnt/confidence"
_FADING = 0.85  # With each offer. So an image that was once learnt still gets its turn again.


class Choice(NamedTuple):
    offered: np.ndarray
    taken: np.ndarray


class Skipping:
    """Remembers the probability that each image's label got, when it was last trained on."""

    def __init__(self, part: float, size: int, state: Mapping[str, np.ndarray]) -> None:
        self.confidence = np.array(state.get(STORED, np.zeros(size, np.float32)))
        self._part = part

    def offer_size(self, batch_size: int) -> int:
        """No more than there are images, unless the batch itself is larger than that."""
        return max(min(round(batch_size / (1 - self._part)), len(self.confidence)), batch_size)

    def least_learnt(self, offered: np.ndarray, batch_size: int) -> np.ndarray:
        """Places in `offered`. They keep their order, so that replicas get like shares."""
        return np.sort(np.argsort(self.confidence[offered], kind="stable")[:batch_size])

    def learn(self, choice: Choice, probabilities: np.ndarray) -> None:
        self.confidence[choice.offered] *= _FADING
        self.confidence[choice.taken] = probabilities

    def arrays(self) -> dict[str, np.ndarray]:
        return {STORED: self.confidence.copy()}
