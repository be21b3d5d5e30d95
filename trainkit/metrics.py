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


# All that is kept of an image's logits, so that memory does not grow with the classes.
VERDICT = np.dtype([("rank", float), ("loss", float), ("predicted", int), ("probability", float)])


def verdicts(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """A label is in the top k if its rank is at most k. A tie or a NaN counts against it."""
    found, logs, own = (
        np.zeros(len(labels), VERDICT),
        log_softmax(logits),
        (np.arange(len(labels)), labels),
    )
    ranks = np.sum(~(logits < logits[own][:, None]), axis=1)
    found["rank"] = np.where(np.isnan(logits).any(axis=1), np.inf, ranks)
    found["loss"], found["predicted"] = -logs[own], logits.argmax(axis=1)
    found["probability"] = np.exp(logs.max(axis=1))
    return found
