"""What is added around Train.loss: label smoothing, class weights, mixup and an auxiliary head."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from trainkit.errors import UserError
from trainkit.nn import layers
from trainkit.nn.network import Outputs
from trainkit.runtime import tf

AUX_LOSS_WEIGHT = 0.4

Loss = Callable[["tf.Tensor", "tf.Tensor"], "tf.Tensor"]  # Of logits and labels.


class Targets(NamedTuple):
    labels: tf.Tensor
    partners: tf.Tensor | None  # With mixup: the labels of the images that were blended in.
    share: tf.Tensor  # The part of each image that is its own.


class Objective:
    def __init__(self, smoothing: float = 0, class_weights: np.ndarray | None = None) -> None:
        self._smoothing, self._class_weights = smoothing, class_weights

    def smoothed(self, one_hot: tf.Tensor) -> tf.Tensor:
        """For a loss that smooths its labels itself."""
        self._has_smoothed = True
        return one_hot * (1 - self._smoothing) + self._smoothing / one_hot.shape[-1]

    def of(self, outputs: Outputs, targets: Targets, loss: Loss) -> tf.Tensor:
        """All of a replica's loss, except the weight decay."""
        added = tf.losses.get_losses()  # By the network itself, with tf.losses.add_loss.
        total = sum(added, self._mixed(outputs.logits, targets, loss))
        if outputs.auxiliary_logits is not None:
            total += AUX_LOSS_WEIGHT * self._mixed(outputs.auxiliary_logits, targets, loss)
        return total

    def _mixed(self, logits: tf.Tensor, targets: Targets, loss: Loss) -> tf.Tensor:
        own = self._with_smoothing(logits, targets.labels, loss)
        if targets.partners is None:
            return own
        other = self._with_smoothing(logits, targets.partners, loss)
        return targets.share * own + (1 - targets.share) * other

    def _with_smoothing(self, logits: tf.Tensor, labels: tf.Tensor, loss: Loss) -> tf.Tensor:
        """A loss that knows nothing of label smoothing is mixed with that of uniform labels."""
        self._has_smoothed = False
        mean = loss(logits := self._weighed(logits, labels), labels)
        if mean.shape.rank != 0:
            raise UserError(f"loss must return one number, the batch's mean, and not {mean.shape}.")
        if self._has_smoothed or not self._smoothing:
            return mean
        uniform = -tf.reduce_mean(tf.nn.log_softmax(logits))
        return (1 - self._smoothing) * mean + self._smoothing * uniform

    def _weighed(self, logits: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        """The same logits. Each image's gradient gets its class's weight, whatever the loss is."""
        if self._class_weights is None or (self._class_weights == 1).all():
            return logits
        return layers.scale_gradient(logits, tf.gather(self._class_weights, labels)[:, None])
