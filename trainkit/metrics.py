"""Scores of logits against labels."""

from typing import NamedTuple

import numpy as np


class Score(NamedTuple):
    loss: float
    error: float
    balanced_error: float
    steady_error: float  # On more images, which are the same in every report and every run.
    is_full: bool  # Whether every image was scored.


def balanced_error(wrong: np.ndarray, labels: np.ndarray) -> float:
    """The mean of the classes' errors, so that a rare class counts as much as a common one."""
    counts = np.bincount(labels)
    return float(np.mean(np.bincount(labels, wrong)[counts > 0] / counts[counts > 0]))


def interval(wrong: int, count: int) -> tuple[float, float]:
    """Wilson's 95% interval for the error on other images of the same kind."""
    z = 1.959964
    centre, spread = wrong + z**2 / 2, z * (wrong * (count - wrong) / count + z**2 / 4) ** 0.5
    return max((centre - spread) / (count + z**2), 0), min((centre + spread) / (count + z**2), 1)


def describe_count(wrong: int, count: int) -> str:
    low, high = interval(wrong, count)
    return f"{wrong:,} of {count:,} wrong, 95% interval {low:.2%} to {high:.2%}"


def commonest_class(labels: np.ndarray) -> tuple[int, float]:
    """That class, and the error of always guessing it."""
    counts = np.bincount(labels)
    return int(counts.argmax()), float(1 - counts.max() / len(labels))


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
