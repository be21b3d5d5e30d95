"""Reads a built network's layers, sizes and cost off its graph, whoever wrote the network."""

from __future__ import annotations

import hashlib
import math
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

from trainkit.nn import weights
from trainkit.nn.network import Mode, Network
from trainkit.runtime import tf

_PASSING_ON = ("Cast", "Identity", "ReadVariableOp", "Const", "VarHandleOp", "Placeholder")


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


def flops(op: tf.Operation) -> int:
    """For one image. As in He et al., a multiplication with its addition counts once."""
    if not op.type.startswith(("Conv2D", "DepthwiseConv2d", "MatMul", "BatchMatMul")):
        return 0
    first, second = (tensor.shape for tensor in op.inputs[:2])
    if "MatMul" in op.type:
        terms = first[-1]
    else:
        terms = second[: 2 if op.type.startswith("Depthwise") else 3].num_elements()
    return int((op.outputs[0].shape[1:].num_elements() or 0) * (terms or 0))


def cost(logits: tf.Tensor, declared: Mapping[str, weights.Weight]) -> dict[str, Any]:
    """Without the auxiliary head. `graph` differs between networks that compute differently."""
    ops = ops_before(logits)
    kinds = Counter(op.type for op in ops if op.type not in _PASSING_ON)
    learnt = (w for w in declared.values() if w.trainable and w.part != weights.AUXILIARY)
    return {
        "parameters": sum(math.prod(weight.shape) for weight in learnt),
        "flops": sum(map(flops, ops)),
        "graph": hashlib.sha256(str(sorted(kinds.items())).encode()).hexdigest()[:8],
    }


def layers(network: Network) -> list[Layer]:
    owners: dict[tf.Operation, tuple[str, int]] = {}

    def stand_in(name: str, weight: weights.Weight) -> tf.Tensor:
        tensor = tf.placeholder(weight.dtype, weight.shape)
        scope = name.rpartition("/")[0].removesuffix("/BatchNorm") or name
        owners[tensor.op] = scope, math.prod(weight.shape) * weight.trainable
        return tensor

    with tf.Graph().as_default():
        tf.set_random_seed(0)
        images = tf.placeholder(tf.float32, [None, network.image_size, network.image_size, 3])
        logits = weights.build(network, network.prepare(images), Mode(), stand_in).logits

    rows: dict[str, Layer] = {}
    name, of_images = "input", {images.op}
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
            if scopes or flops(op):
                row = rows.get(name, Layer(name, [], 0, 0))
                shape = op.outputs[0].shape.as_list()[1:]
                rows[name] = row._replace(shape=shape, flops=row.flops + flops(op))
    return list(rows.values())
