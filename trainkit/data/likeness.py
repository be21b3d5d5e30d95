"""Finds photos that show the same thing: re-saved, resized, or under another exposure."""

from collections.abc import Iterator

import numpy as np
from PIL import Image

# Distances are 1 less the correlation of two looks. Unrelated photos are about 1 apart.
NEAR = 0.2
_SAME = 0.01
_GAP = 3
_GRID = 13
_NEIGHBOURS = 30
_EXACT_UP_TO, _BLOCK, _TREES = 4096, 512, 10


def look_of(image: Image.Image) -> np.ndarray:
    """360 signed bytes: the edges of a thumbnail, and its hues. Light changes neither much."""
    thumbnail = np.asarray(image.resize((64, 64), Image.Resampling.BOX), np.float32)

    def shrunk(plane: np.ndarray, side: int) -> np.ndarray:
        return np.asarray(Image.fromarray(plane).resize((side, side), Image.Resampling.BILINEAR))

    red, green, blue = thumbnail.transpose(2, 0, 1)
    grey = shrunk((red + 2 * green + blue) / 4, _GRID)
    edges = np.array([grey[1:, 1:] - grey[:-1, :-1], grey[1:, :-1] - grey[:-1, 1:]])
    strength = np.hypot(*edges)
    if strength.max() < 0.5:  # Such a photo resembles nothing.
        return np.zeros(edges.size + 72, np.int8)
    edges /= np.sqrt(strength + 0.3 * strength.mean())  # Or the strongest would decide alone.
    edges -= edges.mean(axis=(1, 2), keepdims=True)
    hues = np.array([shrunk(red - green, 6), shrunk((red + green) / 2 - blue, 6)])
    hues -= hues.mean(axis=(1, 2), keepdims=True)
    hues *= 0.6 / (np.linalg.norm(hues) + 0.2 * grey.mean())  # A faint tint counts little.
    look = np.append(edges / (np.linalg.norm(edges) + 1e-6), hues)
    return np.rint(look * 127 / (abs(look).max() + 1e-6)).astype(np.int8)


def _unit(looks: np.ndarray) -> np.ndarray:
    values = looks.astype(np.float32)
    return np.asarray(values / (np.linalg.norm(values, axis=-1, keepdims=True) + 1e-6))


def distance(first: np.ndarray, second: np.ndarray) -> float:
    return float(1 - _unit(first) @ _unit(second))


def _blocks(units: np.ndarray) -> Iterator[np.ndarray]:
    """Sets of rows that are likely to hold each other's neighbours. All pairs would cost n * n."""
    if len(units) <= _EXACT_UP_TO:
        yield np.arange(len(units))
        return
    random, waiting = np.random.default_rng(0), [np.arange(len(units))] * _TREES
    while waiting:
        if len(rows := waiting.pop()) <= _BLOCK:
            yield rows
        else:
            first, second = units[random.choice(rows, 2, replace=False)]
            waiting += np.array_split(rows[np.argsort(units[rows] @ (first - second))], 2)


def _neighbours(units: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """For each row, the `count` nearest others and their distances, nearest first."""
    nearest, apart = np.full((len(units), count), -1), np.full((len(units), count), 2, np.float32)
    for rows in _blocks(units):
        distances = 1 - units[rows] @ units[rows].T
        np.fill_diagonal(distances, 2)
        places = np.argpartition(distances, count - 1, axis=1)[:, :count]
        is_known = (rows[places][:, :, None] == nearest[rows][:, None]).any(axis=2)
        new = np.where(is_known, 2, np.take_along_axis(distances, places, axis=1))
        both = np.hstack([nearest[rows], rows[places]]), np.hstack([apart[rows], new])
        best = np.argsort(both[1], axis=1, kind="stable")[:, :count]
        nearest[rows], apart[rows] = (np.take_along_axis(each, best, axis=1) for each in both)
    return nearest, apart


def near_pairs(looks: np.ndarray) -> np.ndarray:
    """Digits, or parts under one camera, all look much alike without being copies. So a photo's
    copies are those neighbours that are near, and far nearer than the ones that follow.
    """
    if len(looks) < 2:
        return np.zeros((0, 2), int)
    nearest, apart = _neighbours(_unit(looks), min(_NEIGHBOURS, len(looks)))
    is_near = apart < np.minimum(apart[:, -1:] / 3, NEAR)
    has_gap = is_near & (_GAP * apart < np.roll(apart, -1, axis=1))
    is_before_a_gap = np.logical_or.accumulate(has_gap[:, ::-1], axis=1)[:, ::-1]
    own, rank = np.nonzero(is_before_a_gap | (apart < _SAME))
    return np.unique(np.sort(np.stack([own, nearest[own, rank]], 1), axis=1), axis=0)


def families(count: int, pairs: np.ndarray) -> np.ndarray:
    """For each of `count` items, the lowest item that a chain of pairs leads to."""
    parents = list(range(count))

    def root(item: int) -> int:
        while (parent := parents[item]) != item:
            parents[item], item = parents[parent], parent
        return item

    for pair in pairs.tolist():
        low, high = sorted(map(root, pair))
        parents[high] = low
    return np.array([root(item) for item in range(count)], int)
