"""A network's weights, kept apart from its graph: which there are, and building on given ones."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import traceback
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from trainkit.console import listing
from trainkit.errors import UserError
from trainkit.nn import layers, randomness
from trainkit.nn.network import Mode, Network, Outputs
from trainkit.runtime import tf

Arrays = dict[str, np.ndarray]

BODY, AUXILIARY, HEAD = "body", "auxiliary", "head"
_RESERVED = ("Variable", "description")  # A checkpoint has other uses for these names.


@dataclasses.dataclass
class Weight:
    shape: tuple[int, ...]
    dtype: tf.DType
    initializer: Any  # A function of the shape, or a tensor.
    trainable: bool
    decays: bool
    is_own_state: bool  # It is not trained, and not made by our batch norm.
    part: str = BODY
    layer: str = ""  # The first end point that comes after it.


def _weight(shape: Any = None, dtype: Any = None, initializer: Any = None, **asked: Any) -> Weight:
    """Reads the arguments of tf.get_variable as TensorFlow does."""
    dtype, trainable = tf.as_dtype(dtype or tf.float32), asked.get("trainable") is not False
    if initializer is None:
        initializer = tf.glorot_uniform_initializer if dtype.is_floating else tf.zeros_initializer
    if isinstance(initializer, type):
        initializer = initializer()
    if shape is None or not callable(initializer):
        value = initializer() if callable(initializer) else initializer
        initializer = tf.convert_to_tensor(value, dtype_hint=dtype)
        dtype, shape = initializer.dtype, initializer.shape
    is_own_state = not trainable and asked.get("collections") != layers.STATISTICS
    decays = bool(asked.get("regularizer"))
    return Weight(tuple(tf.TensorShape(shape)), dtype, initializer, trainable, decays, is_own_state)


def build(
    network: Network, prepared: tf.Tensor, mode: Mode, supply: Callable[[str, Weight], Any]
) -> Outputs:
    """Builds a copy of the network. `supply` stands in for tf.get_variable and tf.Variable."""
    supplied: dict[str, Any] = {}
    is_supplying = False

    def get(getter: Any, name: str, **asked: Any) -> Any:
        nonlocal is_supplying
        if name in _RESERVED or (name in supplied and not asked.get("reuse")):
            raise UserError(
                f"In {network.title}, the name {name} is taken. Give each layer a "
                "tf.variable_scope of its own."
            )
        if name not in supplied:
            weight, is_supplying = _weight(**asked), True
            value, is_supplying = supply(name, weight), False
            if weight.decays and mode.training and getattr(value, "trainable", False):
                penalty = asked["regularizer"](value)
                tf.add_to_collection(tf.GraphKeys.REGULARIZATION_LOSSES, penalty)
            supplied[name] = value if value.dtype == weight.dtype else tf.cast(value, weight.dtype)
        return supplied[name]

    def create(creator: Any, **asked: Any) -> Any:
        if is_supplying:
            return creator(**asked)
        callers = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
        if any(module.startswith("keras.") for module in callers):
            raise UserError(
                f"{network.title} uses a Keras layer, whose updates and regularizers would be lost "
                "in a graph. Use the functions of resnet.py, or tf.nn and tf.get_variable."
            )
        # tf.Variable's own name would differ between the copies for training and validation.
        stem = f"{tf.get_variable_scope().name}/{asked.get('name') or 'Variable'}".lstrip("/")
        names = itertools.chain([stem], (f"{stem}_{number}" for number in itertools.count(1)))
        name = next(name for name in names if name not in supplied and name not in _RESERVED)
        options = {key: asked.get(key) for key in ("dtype", "trainable")}
        return get(None, name, initializer=asked["initial_value"], **options)

    with (
        tf.variable_scope(tf.get_variable_scope(), custom_getter=get, auxiliary_name_scope=False),
        tf.variable_creator_scope(create),
        contextlib.nullcontext() if mode.training else randomness.dropout_off(),
    ):
        return network.build(prepared, mode)


def constants(arrays: Mapping[str, np.ndarray]) -> Callable[[str, Weight], tf.Tensor]:
    """A `supply` of fixed weights, which TensorFlow can fold and fuse."""

    def supply(name: str, weight: Weight) -> tf.Tensor:
        with tf.get_default_graph().name_scope(None):
            return tf.constant(arrays[name], weight.dtype, name=name)

    return supply


def declare(network: Network, seed: int = 0) -> dict[str, Weight]:
    """Every weight that training needs: the body's, the auxiliary head's, and then the head's."""
    declared: dict[str, Weight] = {}
    stand_ins = {}

    def record(name: str, weight: Weight) -> Any:
        stand_in = tf.placeholder(weight.dtype, weight.shape)  # Far quicker than a variable.
        declared[name], stand_ins[name] = weight, stand_in
        return tf.Variable(stand_in) if weight.is_own_state else stand_in  # It may be assigned to.

    with tf.Graph().as_default() as graph, randomness.numpy_seeded(seed):
        tf.set_random_seed(seed)
        images = tf.placeholder(tf.float32, [None, network.image_size, network.image_size, 3])
        mode = Mode(training=True, weight_decay=1.0)
        outputs = build(network, network.prepare(images), mode, record)

    place = {op: index for index, op in enumerate(graph.get_operations())}
    ends = [(place[end.op], BODY, name) for name, end in outputs.end_points.items()]
    ends += [(place[outputs.logits.op], HEAD, "Logits"), (len(place), AUXILIARY, "AuxLogits")]
    for name, weight in declared.items():
        _, weight.part, weight.layer = min(e for e in ends if e[0] > place[stand_ins[name].op])
        if (last := network.last_end_point) and weight.part == BODY:
            # A body may build later layers, which nothing reads.
            weight.trainable &= place[stand_ins[name].op] < place[outputs.end_points[last].op]
    return dict(sorted(declared.items(), key=lambda w: (BODY, AUXILIARY, HEAD).index(w[1].part)))


def fresh(weights: Mapping[str, Weight], seed: int) -> Arrays:
    """First values. They have a graph of their own, so that only the seed decides them."""
    tensors = {k: w.initializer for k, w in weights.items() if not callable(w.initializer)}
    values: Arrays = {}
    if tensors:
        with tf.Session(graph=next(iter(tensors.values())).graph) as session:
            values = session.run(tensors)
    with tf.Graph().as_default(), tf.device("/cpu:0"), tf.Session() as session:
        tf.set_random_seed(seed)
        rest = {name: w for name, w in weights.items() if name not in values}
        with randomness.numpy_seeded(seed):
            rest = {name: w.initializer(w.shape, dtype=w.dtype) for name, w in rest.items()}
        return values | session.run(tf.nest.map_structure(tf.convert_to_tensor, rest))


def mismatches(arrays: Arrays, expected: Mapping[str, Weight]) -> Iterator[str]:
    if missing := [name for name in expected if name not in arrays]:
        yield f"missing {listing(missing, 3)}"
    if surplus := [name for name in arrays if name not in expected]:
        yield f"surplus {listing(surplus, 3)}"
    shapes = {name: list(weight.shape) for name, weight in expected.items() if name in arrays}
    if misshapen := [name for name in shapes if list(arrays[name].shape) != shapes[name]]:
        texts = (f"{n} is {list(arrays[n].shape)}, not {shapes[n]}" for n in misshapen)
        yield f"misshapen: {listing(texts, 3)}"
    if broken := [name for name in shapes if not np.isfinite(arrays[name]).all()]:
        yield f"not finite: {listing(broken, 3)}"
