"""A network's weights as arrays: which there are, fresh ones, and strict checks of loaded ones."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from cifar10_app.models import Architecture, Mode
from hyper_parameters import UserError
from trainkit.checkpoints import Arrays
from trainkit.console import listing
from trainkit.runtime import tf

Shapes = dict[str, tuple[int, ...]]


def is_statistic(name: str) -> bool:
    return name.endswith(("/moving_mean", "/moving_variance"))


@functools.lru_cache(maxsize=8)
def _declared(architecture: Architecture, training: bool) -> dict[str, tuple[tuple[int, ...], Any]]:
    """The shape and initialiser of each variable, in the order of creation."""
    declared = {}

    def record(getter: Any, name: str, shape: Any, initializer: Any, **unused: Any) -> tf.Tensor:
        declared[name] = tuple(shape), initializer or tf.zeros_initializer()
        return tf.placeholder(tf.float32, shape)

    with tf.Graph().as_default(), tf.variable_scope("", custom_getter=record):
        architecture.build(
            architecture.prepare(architecture.placeholder()), Mode(training=training)
        )
    return declared


def shapes(architecture: Architecture, *, training: bool) -> Shapes:
    return {name: shape for name, (shape, _) in _declared(architecture, training).items()}


def fresh(architecture: Architecture, seed: int, names: list[str]) -> Arrays:
    """Initial values. They have a graph of their own, so that only the seed decides them."""
    declared = _declared(architecture, True)
    with tf.Graph().as_default(), tf.device("/cpu:0"), tf.Session() as session:
        tf.set_random_seed(seed)
        values: Arrays = session.run({name: declared[name][1](declared[name][0]) for name in names})
        return values


def _mismatches(weights: Arrays, expected: Shapes) -> Iterator[str]:
    if missing := [name for name in expected if name not in weights]:
        yield f"missing {listing(missing, 3)}"
    if surplus := [name for name in weights if name not in expected]:
        yield f"surplus {listing(surplus, 3)}"
    present = [name for name in expected if name in weights]
    if misshapen := [name for name in present if weights[name].shape != expected[name]]:
        texts = (f"{n} is {list(weights[n].shape)}, not {list(expected[n])}" for n in misshapen)
        yield f"misshapen: {listing(texts, 3)}"
    if broken := [name for name in present if not np.isfinite(weights[name]).all()]:
        yield f"not finite: {listing(broken, 3)}"


def require(weights: Arrays, expected: Shapes, source: str, architecture: Architecture) -> None:
    """Refuses weights that are not exactly the expected ones."""
    if problems := list(_mismatches(weights, expected)):
        raise UserError(f"{source} is not a whole {architecture.title}: {'; '.join(problems)}.")
