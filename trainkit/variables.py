"""Moves a graph's variables to and from arrays, and freezes some of them."""

from collections.abc import Callable, Container
from typing import Any

import numpy as np

from trainkit.checkpoints import Arrays
from trainkit.runtime import tf


def train_only(names: Container[str]) -> Callable[..., tf.Variable]:
    """A custom_getter that freezes all other variables. Their batch norm stays as it is, too."""

    def get(getter: Callable[..., tf.Variable], name: str, **options: Any) -> tf.Variable:
        frozen = {} if name in names else {"trainable": False, "regularizer": None}
        return getter(name, **options | frozen)

    return get


def assign_all(session: tf.Session, arrays: Arrays) -> None:
    """Sets every variable, on every local replica. Momentum that `arrays` lacks starts at zero."""
    feeds, assignments = {}, []
    for variable in tf.global_variables():
        value = tf.placeholder(tf.float32, variable.shape)
        name = variable.op.name
        feeds[value] = arrays[name] if name in arrays else np.zeros(variable.shape, np.float32)
        assignments.append(variable.assign(value, read_value=False))
    session.run(assignments, feeds)


def read_all(session: tf.Session) -> Arrays:
    arrays: Arrays = session.run({v.op.name: v for v in tf.global_variables()})
    return arrays
