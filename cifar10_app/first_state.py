"""The arrays that training starts from."""

import dataclasses

import numpy as np

from cifar10_app import restore, weights
from cifar10_app.models import Architecture
from cifar10_app.restore import Restored
from trainkit.checkpoints import Arrays
from trainkit.console import note
from trainkit.data.dataset import Dataset


def continued(earlier: Restored, dataset: Dataset, num_replicas: int) -> Arrays:
    """Weights, momentum, step and history of a run that goes on."""
    net, checkpoint = earlier.architecture, earlier.checkpoint
    state = dict(checkpoint.arrays)
    if not earlier.has_statistics:
        state |= restore.measure_statistics(
            net, earlier.checked_weights(), dataset.train, dataset.title
        )
    found = dataclasses.replace(checkpoint, arrays=state).weights
    weights.require(found, weights.shapes(net, training=True), checkpoint.source, net)
    if (before := earlier.description.get("replicas", 1)) != num_replicas:
        note(
            f"The run had {before} replica(s) and now has {num_replicas}. Batch norm works per "
            "replica, so the result will not be bit-identical to that of an unchanged run."
        )
    return state


def new(net: Architecture, source: Restored | None, dataset: Dataset, seed: int) -> Arrays:
    """Weights for a new run: fresh ones, or those of `source` with fresh heads where needed."""
    shapes = weights.shapes(net, training=True)
    if not source:
        return weights.fresh(net, seed, list(shapes)) | net.row.weights_from_data(
            net, dataset.train
        )

    state, available = source.checked_weights(with_head=False), source.checkpoint.weights
    note(f"Starting from the weights of {source.checkpoint.source}.")
    for head in filter(None, (net.row.head, net.row.aux_head)):
        wanted = {name: shape for name, shape in shapes.items() if name.startswith(head)}
        offered = {name: array for name, array in available.items() if name.startswith(head)}
        if not offered:
            cause = "those weights have none"
        elif source.architecture.class_names != net.class_names:
            cause = "the classes differ"
        elif source.architecture.image_size != net.image_size and not _fits(offered, wanted):
            cause = "the image size differs"
        else:
            weights.require(offered, wanted, source.checkpoint.source, net)
            state |= offered
            continue
        note(f"The head {head}* starts afresh: {cause}.")
        state |= weights.fresh(net, seed, list(wanted))
    if not source.has_statistics:
        state |= restore.measure_statistics(net, state, dataset.train, dataset.title)
    return state


def _fits(arrays: Arrays, shapes: weights.Shapes) -> bool:
    return {name: np.shape(array) for name, array in arrays.items()} == shapes
