"""Makes the random numbers of edited code a function of the seed and the step."""

from __future__ import annotations

import contextlib
import random
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.random import mtrand

from trainkit.errors import UserError
from trainkit.runtime import tf

_RANDOM_OPS = ("Random", "Multinomial", "TruncatedNormal", "ParameterizedTruncatedNormal")
_TWINS = {
    "RandomUniform": "stateless_uniform",
    "RandomStandardNormal": "stateless_normal",
    "TruncatedNormal": "stateless_truncated_normal",
}
_DEFAULT_RNG = np.random.default_rng
_SEEDING = threading.RLock()  # The streams are global, and batches are made in another thread.


def _seeded_rng(seed: Any = None) -> np.random.Generator:
    """Without a seed, NumPy's own would ask the operating system for one."""
    return _DEFAULT_RNG(np.random.randint(2**31, size=4) if seed is None else seed)


@contextlib.contextmanager
def numpy_seeded(*seed: int) -> Iterator[None]:
    """Seeds np.random and Python's random, and afterwards gives the caller's streams back."""
    with _SEEDING:
        numpy_stream, python_stream = mtrand.get_bit_generator(), random.getstate()
        usual_rng, vars(np.random)["default_rng"] = np.random.default_rng, _seeded_rng
        mtrand.set_bit_generator(np.random.PCG64(seed))
        random.seed(str(seed))
        try:
            yield
        finally:
            mtrand.set_bit_generator(numpy_stream)
            random.setstate(python_stream)
            vars(np.random)["default_rng"] = usual_rng


def dropout_off() -> Any:
    """While this is open, every spelling of tf.nn.dropout passes its input on unchanged."""
    from unittest import mock

    from tensorflow.python.ops import nn_ops

    return mock.patch.object(nn_ops, "_dropout", lambda x, **unused: x)


def make_stateless(ops: Sequence[tf.Operation], seed: tf.Tensor) -> None:
    """Replaces the random ops among `ops`. They count their calls, which a resumed run cannot."""
    if any(op.type in ("If", "While", "Case", "StatefulPartitionedCall") for op in ops):
        functions = seed.graph.as_graph_def().library.function
        if any(node.op.startswith(_RANDOM_OPS) for f in functions for node in f.node_def):
            raise UserError(
                "A random op inside tf.cond, tf.map_fn or tf.function would draw other numbers "
                "after a resume. Draw them outside. Dropout needs no tf.cond: it is off in "
                "evaluation by itself."
            )
    for index, op in enumerate(op for op in ops if op.type.startswith(_RANDOM_OPS)):
        own_seed = seed + tf.constant([0, (index + 1) << 32], tf.int64)
        shape, *bounds = op.inputs
        if op.type == "RandomUniformInt":
            twin = tf.random.stateless_uniform(shape, own_seed, *bounds, op.outputs[0].dtype)
        elif op.type in _TWINS:
            twin = getattr(tf.random, _TWINS[op.type])(shape, own_seed, dtype=op.outputs[0].dtype)
        else:
            raise UserError(
                f"{op.name} would draw other numbers after a resume. Use one of "
                "tf.random.stateless_*, with the seed in mode.seed."
            )
        for consumer in op.outputs[0].consumers():
            for place, tensor in enumerate(consumer.inputs):
                if tensor is op.outputs[0]:
                    consumer._update_input(place, twin)
