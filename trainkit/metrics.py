"""Scores of logits against labels."""

from typing import NamedTuple

import numpy as np


class Score(NamedTuple):
    loss: float
    error: float
    is_full: bool  # Whether every image was scored.


def log_softmax(logits: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        shifted = logits.astype(np.float64) - logits.max(axis=1, keepdims=True)
        return shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))


def softmax(logits: np.ndarray) -> np.ndarray:
    return np.exp(log_softmax(logits)).astype(np.float32)


def cross_entropy(logits: np.ndarray, labels: np.ndarray) -> float:
    return float(-log_softmax(logits)[np.arange(len(labels)), labels].mean())


def mistakes(logits: np.ndarray, labels: np.ndarray, k: int = 1) -> np.ndarray:
    """Whether each label misses the top k. A tie or a NaN counts against it."""
    own = logits[np.arange(len(labels)), labels, None]
    rank = np.sum(~(logits < own), axis=1)
    return (rank > k) | np.isnan(logits).any(axis=1)
