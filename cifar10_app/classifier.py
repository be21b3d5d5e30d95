"""A restored model, ready to answer. eval, predict and export share it."""

import dataclasses
from typing import Any

import numpy as np

from cifar10_app import datasets, restore
from cifar10_app.models import Architecture, Mode
from cifar10_input import whiten_in_graph
from hyper_parameters import Settings, UserError
from trainkit import layers, metrics
from trainkit.checkpoints import Arrays
from trainkit.console import note
from trainkit.data.dataset import index_batches
from trainkit.runtime import session_config, tf


class Classifier:
    """A float32 graph with the weights as constants, so that TensorFlow can fold and fuse them."""

    def __init__(
        self, architecture: Architecture, weights: Arrays, *, batch_statistics: bool = False
    ) -> None:
        def constant(getter: Any, name: str, **unused: Any) -> tf.Tensor:
            with self.graph.name_scope(None):
                return tf.constant(weights[name], tf.float32, name=name)

        self.architecture = architecture
        self.graph = tf.Graph()
        mode = Mode(layers.Statistics("batch" if batch_statistics else "moving"))
        with self.graph.as_default():
            self.images = architecture.placeholder()
            self.prepared = architecture.prepare(self.images)
            with tf.variable_scope("", custom_getter=constant):
                self._logits = architecture.build(self.prepared, mode).logits
            self.probabilities = tf.nn.softmax(self._logits, name="probabilities")
        self.session = tf.Session(graph=self.graph, config=session_config())

    def __enter__(self) -> "Classifier":
        return self

    def __exit__(self, *exception: object) -> None:
        self.session.close()

    def logits(self, images: np.ndarray, *, is_prepared: bool = False) -> np.ndarray:
        feeds = {self.prepared if is_prepared else self.images: images}
        logits: np.ndarray = self.session.run(self._logits, feeds)
        return logits

    def logits_with_tta(self, images: np.ndarray) -> np.ndarray:
        """The mean over each image, its four diagonal one-pixel shifts, and their mirrors."""
        padded = np.pad(images, [(0, 0), (1, 1), (1, 1), (0, 0)], "reflect")
        sides = slice(None, -2), slice(2, None)
        views = [images, *(padded[:, rows, columns] for rows in sides for columns in sides)]
        views += [view[:, :, ::-1] for view in views]
        return np.asarray(np.mean([self.logits(view) for view in views], axis=0))


def open_classifier(restored: restore.Restored, settings: Settings) -> Classifier:
    architecture, weights = restored.architecture, restored.checked_weights()
    if not restored.has_statistics and not settings.batch_statistics:
        note(f"{restored.checkpoint.source} has no moving statistics, so they come from CIFAR-10.")
        data = datasets.load(dataclasses.replace(settings, dataset="cifar10", validation_size=0))
        weights |= restore.measure_statistics(architecture, weights, data.train, data.title)
    return Classifier(architecture, weights, batch_statistics=settings.batch_statistics)


def classify_array(
    restored: restore.Restored, images: np.ndarray, settings: Settings
) -> np.ndarray:
    """Softmax probabilities of uint8 images, or of whitened ones if the model was trained so."""
    net, images = restored.architecture, np.asarray(images)
    shape, is_whitened = (net.input_size, net.input_size, 3), images.dtype != np.uint8
    if images.shape[1:] != shape:
        raise UserError(f"Images must be NHWC, each of shape {shape}, but got {images.shape}.")
    if is_whitened and net.row.normalizers[net.variant] is not whiten_in_graph:
        raise UserError(f"{net.title} was not trained on whitened images. Give it raw uint8 ones.")
    logits = np.zeros((len(images), len(net.class_names)), np.float32)
    with open_classifier(restored, settings) as classifier:
        for rows in index_batches(np.arange(len(images)), settings.test_batch_size):
            logits[rows] = classifier.logits(images[rows], is_prepared=is_whitened)
    return metrics.softmax(logits)
