"""Estimates a run's memory before anything is built, and refuses what cannot fit.

The estimate errs low, so that it never stands in the way of a run that would have worked.
"""

import contextlib
import dataclasses
import math
import sys
from pathlib import Path
from typing import Any

import numpy as np

from hyper_parameters import FLAGS, Settings
from trainkit.errors import UserError
from trainkit.nn import weights
from trainkit.nn.network import Mode, Network
from trainkit.runtime import arithmetic, gpu_count, tf
from trainkit.settings import trains_head_only, used

_BYTES_FOR_AN_OP = 20_000  # With its gradient, in Python and in the session.
_KEEP_THEIR_INPUT = ("Conv2D", "DepthwiseConv2dNative", "FusedBatchNormV3", "MatMul", "MaxPool")
_SIZES = (
    "train_batch_size image_size width depth_multiplier num_residual_blocks num_replicas".split()
)
_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def _counts(network: Network) -> np.ndarray:
    """Weights; ops; and for one image, the values kept for the gradient and the largest layer's."""
    blocks = getattr(network, "num_residual_blocks", 0)
    if blocks > 3:  # Even the bare graph of a very deep network would take hours to build.
        shallow: list[dict[str, Any]] = [
            {"num_residual_blocks": n, "head_inputs": ()} for n in (2, 3)
        ]
        two, three = (_counts(dataclasses.replace(network, **fields)) for fields in shallow)
        return np.asarray(three + (blocks - 3) * (three - two))
    shapes = []

    def stand_in(name: str, weight: weights.Weight) -> tf.Tensor:
        shapes.append(weight.shape)
        return tf.placeholder(weight.dtype, weight.shape)

    with tf.Graph().as_default() as graph:
        tf.set_random_seed(0)
        images = tf.placeholder(tf.float32, [None, network.image_size, network.image_size, 3])
        weights.build(network, network.prepare(images), Mode(), stand_in)
    ops = graph.get_operations()
    kept = {op.inputs[0] for op in ops if op.type in _KEEP_THEIR_INPUT} | {images}
    sizes = [tensor.shape[1:].num_elements() or 0 for tensor in kept]
    return np.array([sum(map(math.prod, shapes)), len(ops), sum(sizes), max(sizes)], float)


def needed(settings: Settings, network: Network, workers: int) -> float:
    """In bytes of this machine's memory."""
    images = settings.train_batch_size / workers
    if trains_head_only(settings):  # The weights are in memory already, and batches are features.
        return 2000 * images
    parameters, ops, kept, largest = _counts(network)
    # A frozen body has no gradients, and a GPU has a memory of its own.
    values = 0 if gpu_count() else 2 * largest + (0 if settings.freeze_body else kept)
    value_bytes = 2 if arithmetic(settings.precision) == "bfloat16" else 4
    pixels = 2 * 4 * 3 * (settings.image_size if settings.dataset == "folder" else 32) ** 2
    # The weights, their gradients and their momentum, and a copy of the weights at each end.
    replica = 12 * parameters + _BYTES_FOR_AN_OP * ops
    return float(
        settings.num_replicas * replica + 8 * parameters + images * (values * value_bytes + pixels)
    )


def available() -> float:
    import psutil

    limits = [psutil.virtual_memory().total]
    for path in _CGROUP_LIMITS:  # A container's share.
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    if sys.platform == "linux":
        process = psutil.Process()
        if (address_space := process.rlimit(psutil.RLIMIT_AS)[0]) != psutil.RLIM_INFINITY:
            # ulimit -v also counts what is only reserved, and TensorFlow crashes on reaching it.
            limits.append((address_space - process.memory_info().vms) / 1.4)
    return float(min(limits))


def require_room_for_features(images: int, width: int) -> None:
    if (need := 4 * images * width) > (have := available()):
        raise UserError(
            f"The features of {images:,} images need {need / 1e9:,.1f} GB of memory, and there are "
            f"{have / 1e9:,.1f} GB. Train on fewer images."
        )


def require_room(settings: Settings, network: Network, workers: int) -> None:
    need, have = needed(settings, network, workers), available()
    if need > have:
        sizes = {name: value for name, value in used(settings).items() if name in _SIZES}
        name = max(sizes, key=lambda name: sizes[name] / FLAGS.declared[name].default)
        smaller = dataclasses.replace(settings, train_batch_size=8)
        also = name != "train_batch_size" and needed(smaller, network, workers) < have
        raise UserError(
            f"This run would need at least {need / 1e9:,.1f} GB of memory, and there are "
            f"{have / 1e9:,.1f} GB. Lower --{name}, which is {sizes[name]}"
            f"{', or --train_batch_size' * also}."
        )
