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


def sharpness(outputs: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> float:
    """The factor on these outputs with the least cross-entropy, by bisection on its slope."""
    doubt = 1 / (len(labels) + 2)  # n images without a mistake do not prove that there are none.
    wanted = (1 - doubt) * outputs[np.arange(len(labels)), labels] + doubt * outputs.mean(axis=1)
    low, high = 1 / 64, 1024.0
    for _ in range(11):
        middle = (low * high) ** 0.5
        expected = (np.exp(log_softmax(middle * outputs)) * outputs).sum(axis=1)
        low, high = (low, middle) if weights @ (expected - wanted) > 0 else (middle, high)
    return float(middle)


class Reliability(NamedTuple):
    """The answers, in bins of equal width by their probability."""

    counts: np.ndarray
    probability: np.ndarray  # The mean of each bin. That of an empty one is 0.
    accuracy: np.ndarray

    @classmethod
    def of(cls, probability: np.ndarray, is_right: np.ndarray, bins: int = 15) -> "Reliability":
        probability = np.nan_to_num(probability)
        places = np.ceil(probability * bins).astype(int).clip(1, bins) - 1
        counts = np.bincount(places, minlength=bins)
        sums = (np.bincount(places, values, bins) for values in (probability, is_right))
        return cls(counts, *(total / np.maximum(counts, 1) for total in sums))

    @property
    def error(self) -> float:
        """The expected calibration error."""
        return float(np.average(abs(self.probability - self.accuracy), weights=self.counts))


# All that is kept of an image's logits, so that memory does not grow with the classes.
VERDICT = np.dtype([("rank", float), ("loss", float), ("predicted", int), ("probability", float)])


def verdicts(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """A label is in the top k if its rank is at most k. A tie or a NaN counts against it."""
    found, logs = np.zeros(len(labels), VERDICT), log_softmax(logits)
    own = np.arange(len(labels)), labels
    ranks = np.sum(~(logits < logits[own][:, None]), axis=1)
    found["rank"] = np.where(np.isnan(logits).any(axis=1), np.inf, ranks)
    found["loss"], found["predicted"] = -logs[own], logits.argmax(axis=1)
    found["probability"] = np.exp(logs.max(axis=1))
    return found
