"""Reads a built network's layers, sizes and cost off its graph, whoever wrote the network."""

from __future__ import annotations

import hashlib
import math
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from trainkit.nn import weights
from trainkit.nn.network import Mode, Network
from trainkit.runtime import tf

_PASSING_ON = ("Cast", "Identity", "ReadVariableOp", "Const", "VarHandleOp", "Placeholder")
_BATCH = 2  # Some ops fold pixels into the batch, so its size must be known.


class Layer(NamedTuple):
    name: str  # The variable scope of its weights.
    shape: list[int]  # Of its output, for one image.
    parameters: int
    flops: int


def ops_before(output: tf.Tensor) -> list[tf.Operation]:
    """Every op that the output depends on, in the order in which they were built."""
    found, waiting = {output.op}, [output.op]
    while waiting:
        new = {tensor.op for tensor in waiting.pop().inputs} - found
        found |= new
        waiting += new
    return [op for op in output.graph.get_operations() if op in found]


def _flops(op: tf.Operation) -> int:
    """As in He et al., a multiplication with its addition counts once."""
    if op.type == "Einsum":
        operands = op.get_attr("equation").decode().split("->")[0].split(",")
        sizes: dict[str | int, int] = {}
        for letters, tensor in zip(operands, op.inputs, strict=True):
            before, _, after = letters.partition("...")
            unnamed = range(len(before) + len(after) - tensor.shape.rank, 0)
            sizes |= zip([*before, *unnamed, *after], tensor.shape, strict=True)
        return math.prod(size or 0 for size in sizes.values()) * (len(operands) > 1)
    if op.type == "Conv2DBackpropInput":  # A transposed convolution.
        return _size(op.inputs[2].shape) * _size(op.inputs[1].shape[:3])
    if op.type.startswith(("MatMul", "BatchMatMul")):
        is_turned = op.get_attr("transpose_a" if op.type == "MatMul" else "adj_x")
        return _size(op.outputs[0].shape) * (op.inputs[0].shape[-1 - is_turned] or 0)
    if op.type in ("Conv2D", "DepthwiseConv2dNative"):
        return _size(op.outputs[0].shape) * _size(op.inputs[1].shape[: 2 + (op.type == "Conv2D")])
    return 0


def _size(shape: tf.TensorShape) -> int:
    return int(shape.num_elements() or 0)


def digest(logits: tf.Tensor) -> str:
    """It differs between networks with other kinds of op, or other constants, such as dropout's."""
    kinds: Counter[str] = Counter()
    for op in ops_before(logits):
        if op.type == "Const" and op.outputs[0].dtype.is_floating and not op.outputs[0].shape.rank:
            kinds[f"{float(tf.get_static_value(op.outputs[0])):.3g}"] += 1
        elif op.type not in _PASSING_ON:
            kinds[op.type] += 1
    return hashlib.sha256(str(sorted(kinds.items())).encode()).hexdigest()[:8]


def totals(rows: Sequence[Layer]) -> dict[str, Any]:
    return {"parameters": sum(x.parameters for x in rows), "flops": sum(x.flops for x in rows)}


def layers(network: Network) -> list[Layer]:
    """Without the auxiliary head."""
    owners: dict[tf.Operation, tuple[str, int]] = {}

    def stand_in(name: str, weight: weights.Weight) -> tf.Tensor:
        tensor = tf.placeholder(weight.dtype, weight.shape)
        scope = name.rpartition("/")[0].removesuffix("/BatchNorm") or name
        owners[tensor.op] = scope, math.prod(weight.shape) * weight.trainable
        return tensor

    with tf.Graph().as_default():
        tf.set_random_seed(0)
        images = tf.placeholder(tf.float32, [_BATCH, network.image_size, network.image_size, 3])
        logits = weights.build(network, network.prepare(images), Mode(), stand_in).logits

    rows: dict[str, Layer] = {}
    name, of_images, latest = "input", {images.op}, None
    for op in ops_before(logits):
        sources = [tensor.op for tensor in op.inputs]
        scopes = [owners[source][0] for source in sources if source in owners]
        if op in owners:
            scope, count = owners[op]
            row = rows.get(scope, Layer(scope, [], 0, 0))
            rows[scope] = row._replace(parameters=row.parameters + count)
        elif of_images.isdisjoint(sources):  # It only reshapes or casts a weight.
            owners |= {op: (scopes[0], 0)} if scopes else {}
        else:
            of_images.add(op)
            name = scopes[0] if scopes else name
            is_unfolding = op.type in ("BatchToSpaceND", "Reshape") and sources[0] is latest
            if scopes or _flops(op) or is_unfolding:
                row = rows.get(name, Layer(name, [], 0, 0))
                shape, latest = op.outputs[0].shape.as_list()[1:], op if _flops(op) else None
                rows[name] = row._replace(shape=shape, flops=row.flops + _flops(op) // _BATCH)
    return list(rows.values())
