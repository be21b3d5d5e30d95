"""A checkpoint's network, checked and ready to answer. eval, predict and export share it."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from hyper_parameters import FLAGS, Settings
from trainkit import metrics
from trainkit.console import note
from trainkit.data import sources
from trainkit.data.batches import index_batches
from trainkit.data.dataset import Dataset
from trainkit.errors import UserError
from trainkit.model import loading
from trainkit.nn import behaviour, layers, statistics, weights
from trainkit.nn.network import Mode, Network
from trainkit.nn.weights import BODY, HEAD, Weight
from trainkit.runs import run, tensor_files
from trainkit.runs.checkpoint import Checkpoint
from trainkit.runtime import session_config, tf

STATISTICS_IMAGES = 5000
STATISTICS_BATCH_SIZE = 125
_WAY_ON = (
    "To use these weights, undo the edit. To keep the edit, train a new --version. To have both, "
    "make the edit a network of its own: see docs/changing.md."
)


class Classifier:
    """A float32 graph with the weights as constants."""

    def __init__(self, checkpoint: Checkpoint, mode: Mode = Mode()) -> None:
        self.description, self.network = checkpoint.description, checkpoint.description.network()
        size, supply = self.description.input_size, weights.constants(checkpoint.weights)
        with tf.Graph().as_default() as self.graph:
            self.images = tf.placeholder(tf.uint8, [None, size, size, 3], "images")
            self.prepared = self.network.prepare(self.images)
            self._logits = weights.build(self.network, self.prepared, mode, supply).logits
            self.probabilities = tf.nn.softmax(self._logits, name="probabilities")
        self.session = tf.Session(graph=self.graph, config=session_config())

    def __enter__(self) -> Classifier:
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


def load_for_use(settings: Settings) -> Checkpoint:
    """The checkpoint that --test_ckpt_path or --version names."""
    folder = run.folder_of(settings.version)
    if not settings.test_ckpt_path and not tensor_files.in_folder(folder):
        raise UserError(
            f"{folder} holds no checkpoint. Name a trained run with --version or --test_ckpt_path, "
            "or try --test_ckpt_path=pretrained:cifar10."
        )
    checkpoint = loading.load(settings.test_ckpt_path or folder, settings.model)
    if "model" in settings.given and (held := checkpoint.description.model) != settings.model:
        raise UserError(f"{checkpoint.source} holds a {held}. Leave --model={settings.model} out.")
    return checkpoint


def open_for_use(checkpoint: Checkpoint, settings: Settings) -> Classifier:
    with FLAGS.showing(checkpoint.settings):
        require_weights(checkpoint, weights.declare(checkpoint.description.network()), BODY, HEAD)
        if settings.batch_statistics:
            require_same_behaviour(checkpoint)
            return Classifier(checkpoint, Mode(statistics=layers.Statistics("batch")))
        if checkpoint.description.lacks_statistics:
            note(f"{checkpoint.source} has no moving statistics, so they come from CIFAR-10.")
            data = sources.load(dataclasses.replace(settings, dataset="cifar10"), {})
            checkpoint = with_statistics(checkpoint, data)
        classifier = Classifier(checkpoint)
        require_same_behaviour(checkpoint, classifier)
        return classifier


def with_data_of(checkpoint: Checkpoint, settings: Settings) -> Settings:
    """Points the settings at the data that a run used, unless the user has named another place."""
    stored = checkpoint.private.data_dir
    if "data_dir" in settings.given or not stored or not Path(stored).exists():
        return settings
    return dataclasses.replace(settings, data_dir=stored)


def require_weights(checkpoint: Checkpoint, declared: Mapping[str, Weight], *parts: str) -> None:
    """Refuses unless the checkpoint has exactly the network's weights in these parts."""
    description = checkpoint.description
    expected = {
        name: weight
        for name, weight in declared.items()
        if weight.part in parts and not (description.lacks_statistics and not weight.trainable)
    }
    if problems := "; ".join(weights.mismatches(checkpoint.part(*parts), expected)):
        cause = f"\nHas its code been edited? {_WAY_ON}" if description.settings else ""
        title = description.network().title
        raise UserError(f"{checkpoint.source} is not a whole {title}: {problems}.{cause}")


def require_same_behaviour(checkpoint: Checkpoint, classifier: Classifier | None = None) -> None:
    """Refuses a network that, with these weights, no longer answers as it did."""
    if not (before := checkpoint.description.behaviour):
        return
    if not classifier:
        with Classifier(checkpoint) as classifier:
            return require_same_behaviour(checkpoint, classifier)
    now = behaviour.observe(classifier.logits, checkpoint.description.input_size)
    if behaviour.differs(before, now):
        raise UserError(
            f"The network has changed since {checkpoint.source} was trained: with the same "
            f"weights, {classifier.network.title} now gives other answers. Its code, its whitening "
            f"or a flag that they read is not what it was.\n{_WAY_ON}"
        )


def with_statistics(checkpoint: Checkpoint, data: Dataset) -> Checkpoint:
    """Adds the moving statistics that the original's checkpoints lack."""
    count = min(STATISTICS_IMAGES, len(data.train.labels))
    note(f"Computing moving statistics from the first {count:,} training images of {data.title}.")
    declared = weights.declare(checkpoint.description.network())
    zeros = {k: np.zeros(w.shape, np.float32) for k, w in declared.items() if not w.trainable}
    measured: list[layers.Measured] = []
    mode = Mode(statistics=layers.Statistics("update", measured=measured))
    blank = dataclasses.replace(checkpoint, weights=checkpoint.weights | zeros)
    with Classifier(blank, mode) as classifier:
        batches = map(data.train.plain, index_batches(np.arange(count), STATISTICS_BATCH_SIZE))
        values = statistics.measure(classifier.session, measured, classifier.images, batches)
    names = [stored.op.name for layer in measured for stored in layer.stored]
    means = dict(zip(names, values, strict=True))
    parts = checkpoint.description.weights | {name: declared[name].part for name in means}
    description = dataclasses.replace(checkpoint.description, weights=parts, lacks_statistics=False)
    return dataclasses.replace(
        checkpoint, description=description, weights=checkpoint.weights | means
    )


def classify_array(images: np.ndarray, settings: Settings) -> np.ndarray:
    """Softmax probabilities of uint8 images, or of whitened ones if the model was trained so."""
    checkpoint, images = load_for_use(settings), np.asarray(images)
    size, is_whitened = checkpoint.description.input_size, images.dtype != np.uint8
    if images.shape[1:] != (shape := (size, size, 3)):
        raise UserError(f"Images must be NHWC, each of shape {shape}, but got {images.shape}.")
    logits = np.zeros((len(images), len(checkpoint.description.class_names)), np.float32)
    with open_for_use(checkpoint, settings) as classifier:
        if is_whitened and not whitens(classifier.network):
            title = classifier.network.title
            raise UserError(f"{title} was not trained on whitened images. Give it raw uint8 ones.")
        for rows in index_batches(np.arange(len(images)), settings.test_batch_size):
            logits[rows] = classifier.logits(images[rows], is_prepared=is_whitened)
    return metrics.softmax(logits)


def whitens(network: Network) -> bool:
    """Whether it makes the same of an image, whatever the scale of its pixels."""
    pixels = behaviour.fixed_images(network.image_size, 1).astype(np.float32)
    with tf.Graph().as_default(), tf.Session() as session:
        both = session.run([network.normalize(tf.constant(x)) for x in (pixels, pixels / 50 - 2)])
    return bool(np.allclose(both[0], both[1], atol=1e-3))
