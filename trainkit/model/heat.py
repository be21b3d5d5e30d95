"""Grad-CAM (Selvaraju et al., arXiv 1610.02391): where an image speaks for the model's answer."""

from __future__ import annotations

import numpy as np

from trainkit.errors import UserError
from trainkit.model.classifier import Classifier
from trainkit.runtime import tf

SIZE = 256
_FEWEST_CELLS = 5  # A side. In a coarser grid each cell sees the whole image, and the centre wins.
_SMOOTHED_CELLS = 8


class HeatMaps:
    def __init__(self, classifier: Classifier) -> None:
        self._classifier, (logits, features, _, end_points) = classifier, classifier.outputs
        fine = [x for x in end_points.values() if _cells(x) >= _FEWEST_CELLS]
        grids = _last_grids(features)
        with classifier.graph.as_default():
            # Against the other classes, because what raises every logit decides nothing.
            lead = tf.reduce_max(logits, 1) - tf.reduce_mean(logits, 1)
            if fine and max(map(_cells, grids), default=0) < _FEWEST_CELLS:
                # LayerCAM (Jiang et al. 2021), which suits a layer further from the head.
                total = _share(fine[-1], tf.nn.relu(_slopes(lead, fine[-1:])[0]))
            else:
                total = tf.add_n([*map(_share, grids, _slopes(lead, grids))])
                # Biases belong to no place. With them, the map's mean is the class's lead.
                total += lead[:, None, None, None] - tf.reduce_mean(total, [1, 2], keepdims=True)
            if classifier.network.head_inputs:  # Fitted to averages, it is noisy at single places.
                coarse = tf.compat.v2.image.resize(total, [_SMOOTHED_CELLS] * 2, antialias=True)
                total = _enlarged(coarse)
            peak = tf.reduce_max(total, [1, 2], keepdims=True)
            self._heat = tf.div_no_nan(tf.nn.relu(total), peak)[..., 0]

    def of(self, image: np.ndarray) -> np.ndarray:
        """From 0 to 1, and SIZE pixels a side."""
        classifier = self._classifier
        return np.asarray(classifier.session.run(self._heat, {classifier.images: image[None]})[0])


def _cells(tensor: tf.Tensor) -> int:
    """The side of a layer's grid, or 0 if the tensor is no square NHWC grid."""
    shape = tensor.shape
    return (shape[1] or 0) if shape.rank == 4 and shape[0] is None and shape[1] == shape[2] else 0


def _last_grids(features: tf.Tensor) -> list[tf.Tensor]:
    """The layers that are pooled into the features. A fine-tuned head reads several."""
    grids, seen, waiting = [], {features.op}, [features]
    while waiting:
        if _cells(tensor := waiting.pop()) > 1:
            grids.append(tensor)
        elif tensor.dtype.is_floating:
            waiting += [source for source in tensor.op.inputs if source.op not in seen]
            seen.update(source.op for source in tensor.op.inputs)
    return grids


def _slopes(lead: tf.Tensor, grids: list[tf.Tensor]) -> list[tf.Tensor]:
    slopes = tf.gradients(lead, grids, stop_gradients=grids) if grids else [None]
    if any(slope is None for slope in slopes):
        raise UserError("A heat map needs a gradient from the logits back to a grid of features.")
    return list(slopes)


def _share(grid: tf.Tensor, slope: tf.Tensor) -> tf.Tensor:
    """Under an average, every place has the same slope, which is Grad-CAM's channel weight."""
    return _enlarged(grid.shape[1:3].num_elements() * tf.reduce_sum(grid * slope, 3, keepdims=True))


def _enlarged(grid: tf.Tensor) -> tf.Tensor:
    return tf.image.resize_bilinear(grid, [SIZE, SIZE], half_pixel_centers=True)
