"""Fits a linear head by ridge regression on one-hot labels, and cross-validates it.

One eigendecomposition gives every image's left-out prediction, for every strength of the penalty.
"""

from typing import NamedTuple

import numpy as np

from trainkit import metrics

PENALTIES = (10, 3, 1, 0.3, 0.1, 0.03, 0.01, 0.003)  # For features whose mean squared length is 1.
_ROWS_AT_ONCE = 4096


class Trial(NamedTuple):
    penalty: float
    sharpness: float  # Turns the regression's outputs into logits.
    logits: np.ndarray  # Of each image, from a fit without its family.
    losses: np.ndarray  # Weighted.
    error: float


class Head(NamedTuple):
    mean: np.ndarray
    scale: np.ndarray
    weights: np.ndarray
    biases: np.ndarray

    def __call__(self, features: np.ndarray) -> np.ndarray:
        return np.asarray((features - self.mean) * self.scale @ self.weights + self.biases)


def _standardizer(features: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    mean = (weights / weights.sum()).astype(np.float32) @ features
    starts = range(0, len(features), _ROWS_AT_ONCE)
    variance = sum(np.square(features[i : i + _ROWS_AT_ONCE] - mean).sum(axis=0) for i in starts)
    variance = np.asarray(variance / len(features))
    # The floor keeps a channel that hardly ever fires from being blown up.
    floor = 1e-3 * variance.mean() + 1e-8 * np.mean(mean**2) + 1e-20
    return mean, ((variance + floor) * features.shape[1]) ** -0.5


def _design(
    features: np.ndarray, mean: np.ndarray, scale: np.ndarray, roots: np.ndarray
) -> np.ndarray:
    return np.asarray(
        np.pad((features - mean) * scale, [(0, 0), (0, 1)], constant_values=1) * roots
    )


def _targets(labels: np.ndarray, classes: int) -> np.ndarray:
    return np.asarray((labels[:, None] == np.arange(classes)) - np.float32(1 / classes), np.float32)


def cross_validate(
    features: np.ndarray, labels: np.ndarray, weights: np.ndarray, families: np.ndarray
) -> Trial:
    """The best penalty, judged by leaving out each family of images in turn."""
    labels = np.unique(labels, return_inverse=True)[1]
    roots = np.sqrt(weights, dtype=np.float32)[:, None]
    design = _design(features, *_standardizer(features, weights), roots)
    targets = _targets(labels, labels.max() + 1)
    values, vectors = np.linalg.eigh((design @ design.T).astype(np.float64))
    projected, squares = vectors.T @ (roots * targets), vectors**2
    shared = [
        np.flatnonzero(families == f)
        for f, n in zip(*np.unique(families, return_counts=True), strict=True)
        if n > 1
    ]
    trials = []
    for penalty in PENALTIES:
        inverse = 1 / (np.maximum(values, 0) + penalty)
        duals = vectors @ (inverse[:, None] * projected)
        residuals = duals / (squares @ inverse)[:, None]
        for rows in shared:
            residuals[rows] = np.linalg.solve(
                vectors[rows] * inverse @ vectors[rows].T, duals[rows]
            )
        outputs = targets - residuals / roots
        sharpness = metrics.sharpness(outputs, labels, weights)
        logits = sharpness * outputs
        losses = -metrics.log_softmax(logits)[np.arange(len(labels)), labels] * weights
        error = float(np.average(logits.argmax(axis=1) != labels, weights=weights))
        trials.append(Trial(penalty, sharpness, logits, losses, error))
    return min(trials, key=lambda trial: trial.losses.mean())


def fit(
    features: np.ndarray, labels: np.ndarray, weights: np.ndarray, classes: int, trial: Trial
) -> Head:
    mean, scale = _standardizer(features, weights)
    roots, width = np.sqrt(weights, dtype=np.float32)[:, None], features.shape[1] + 1
    if len(features) < width:  # Either way, the system to solve is the smaller one.
        design = _design(features, mean, scale, roots)
        solution = design.T @ _solve(
            design @ design.T, roots * _targets(labels, classes), trial.penalty
        )
    else:
        gram, moments = np.zeros((width, width), np.float32), np.zeros((width, classes), np.float32)
        for start in range(0, len(features), _ROWS_AT_ONCE):
            rows = slice(start, start + _ROWS_AT_ONCE)
            design = _design(features[rows], mean, scale, roots[rows])
            gram += design.T @ design
            moments += design.T @ (roots[rows] * _targets(labels[rows], classes))
        solution = _solve(gram, moments, trial.penalty)
    solution = (trial.sharpness * solution).astype(np.float32)
    return Head(mean, scale, solution[:-1], solution[-1])


def _solve(gram: np.ndarray, right: np.ndarray, penalty: float) -> np.ndarray:
    gram[np.diag_indices_from(gram)] += penalty
    return np.linalg.solve(gram, right)
