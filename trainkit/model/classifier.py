"""A checkpoint's network, checked and ready to answer. eval, predict and export share it."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from hyper_parameters import FLAGS, Settings
from trainkit.console import note
from trainkit.data import cifar, sources
from trainkit.data.batches import mixed_batches
from trainkit.data.dataset import Dataset, Seen
from trainkit.errors import UserError
from trainkit.model import loading
from trainkit.nn import behaviour, layers, statistics, weights
from trainkit.nn.network import Mode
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
        self.checkpoint = checkpoint
        size, supply = self.description.input_size, weights.constants(checkpoint.weights)
        with tf.Graph().as_default() as self.graph:
            tf.set_random_seed(0)  # TF_DETERMINISTIC_OPS refuses even an unused op without one.
            self.images = tf.placeholder(tf.uint8, [None, size, size, 3], "images")
            self._pixels = tf.cast(self.images, tf.float32)
            self.prepared = self.network.prepare(self._pixels)
            self.outputs = weights.build(self.network, self.prepared, mode, supply)
            self._logits = tempered(self.outputs.logits, self.description.temperature)
            self.probabilities = tf.nn.softmax(self._logits, name="probabilities")
        self.session = tf.Session(graph=self.graph, config=session_config())

    def __enter__(self) -> Classifier:
        return self

    def __exit__(self, *exception: object) -> None:
        self.session.close()

    def logits(self, images: np.ndarray, *, is_prepared: bool = False) -> np.ndarray:
        """With the model's temperature."""
        feeds = {self.prepared if is_prepared else self._pixels: images}
        logits: np.ndarray = self.session.run(self._logits, feeds)
        return logits

    def deviations(self, outputs: list[tf.Tensor], images: np.ndarray) -> list[float]:
        """The standard deviation of each of these layers, over all its values for the images."""
        with self.graph.as_default():
            moments = [[tf.reduce_mean(x), tf.reduce_mean(tf.square(x))] for x in outputs]
        batches = np.array_split(images, -(-len(images) // STATISTICS_BATCH_SIZE))
        values = [self.session.run(moments, {self.images: batch}) for batch in batches]
        mean, square = np.average(values, axis=0, weights=list(map(len, batches))).T
        return list(np.sqrt(np.maximum(square - mean**2, 0)))

    def logits_with_tta(self, images: np.ndarray) -> np.ndarray:
        """The mean over each image, its four diagonal one-pixel shifts, and maybe their mirrors."""
        padded = np.pad(images, [(0, 0), (1, 1), (1, 1), (0, 0)], "reflect")
        sides = slice(None, -2), slice(2, None)
        views = [images, *(padded[:, rows, columns] for rows in sides for columns in sides)]
        views += [view[:, :, ::-1] for view in views if self.description.was_mirrored()]
        return np.asarray(np.mean([self.logits(view) for view in views], axis=0))


def tempered(logits: tf.Tensor, temperature: float) -> tf.Tensor:
    return logits if temperature == 1 else logits / temperature


def load_for_use(settings: Settings) -> Checkpoint:
    """The checkpoint that --test_ckpt_path or --version names."""
    folder = run.folder_of(settings.version)
    if not settings.test_ckpt_path and not tensor_files.in_folder(folder):
        raise UserError(
            f"{folder} holds no checkpoint. Name a trained run with --version or --test_ckpt_path, "
            "or try --test_ckpt_path=pretrained:cifar10."
        )
    checkpoint = loading.load_trained(settings.test_ckpt_path or folder, settings)
    named_twice = settings.test_ckpt_path and "version" in settings.given
    if named_twice and Path(checkpoint.source).resolve().parent != folder.resolve():
        note(f"Using {checkpoint.source}, and not the run of --version={settings.version}.")
    if "model" in settings.given and (held := checkpoint.description.model) != settings.model:
        raise UserError(f"{checkpoint.source} holds a {held}. Leave --model={settings.model} out.")
    size = checkpoint.description.fields["image_size"]
    if loading.given_size(settings) not in (None, size):
        raise UserError(f"{checkpoint.source} records its size, {size} px. Leave --image_size out.")
    return checkpoint


def open_for_use(checkpoint: Checkpoint, settings: Settings) -> Classifier:
    with FLAGS.showing(checkpoint.settings):
        network = checkpoint.description.network()
        if not checkpoint.description.settings:
            network.check(dataclasses.replace(settings, dataset="folder"))
        require_weights(checkpoint, weights.declare(network), BODY, HEAD)
        if settings.batch_statistics:
            require_same_behaviour(checkpoint)
            return Classifier(checkpoint, Mode(statistics=layers.Statistics("batch")))
        if checkpoint.description.lacks_statistics:
            checkpoint = with_statistics(checkpoint, _training_data(checkpoint, settings))
        classifier = Classifier(checkpoint)
        require_same_behaviour(checkpoint, classifier)
        return classifier


def _training_data(checkpoint: Checkpoint, settings: Settings) -> Dataset:
    model = checkpoint.description
    if "dataset" not in settings.given and model.class_names != cifar.CIFAR10.class_names:
        raise UserError(
            f"{checkpoint.source} has no moving statistics, so they must be measured on its "
            "training images, and its classes are not CIFAR-10's. Give --dataset and --data_dir."
        )
    dataset = settings.dataset if "dataset" in settings.given else "cifar10"
    wanted = dataclasses.replace(
        settings, dataset=dataset, image_size=model.input_size, validation_size=0
    )
    if dataset == "folder" and "image_size" not in settings.given:
        note(f"Taking its photos to be {model.input_size} px. If they were not, give --image_size.")
    data = sources.load(wanted, Seen(crop_fraction=model.crop_fraction))
    if (len(data.class_names), data.input_size) != (len(model.class_names), model.input_size):
        raise UserError(
            f"{checkpoint.source} has {len(model.class_names)} classes at {model.input_size} px, "
            f"so it was not trained on {data.title}. Its statistics must come from its own data."
        )
    return data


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
        FLAGS.names_read.clear()
        with Classifier(checkpoint) as classifier:
            return require_same_behaviour(checkpoint, classifier)
    size, temperature = checkpoint.description.input_size, checkpoint.description.temperature
    now = behaviour.observe(lambda images: classifier.logits(images) * temperature, size)
    if not behaviour.differs(before, now):
        return
    for name in sorted(FLAGS.names_read):
        if (was := checkpoint.settings.get(name)) not in (None, getattr(FLAGS, name)):
            raise UserError(
                f"{checkpoint.source} was trained with --{name}={was}, and the network answers "
                "differently now. Give that flag again."
            )
    raise UserError(
        f"The network has changed since {checkpoint.source} was trained: with the same weights, "
        f"{classifier.network.title} now gives other answers.\n{_WAY_ON}"
    )


def with_statistics(checkpoint: Checkpoint, data: Dataset) -> Checkpoint:
    """Adds the moving statistics that the original's checkpoints lack."""
    count = min(STATISTICS_IMAGES, len(data.train.labels))
    note(f"Computing moving statistics from {count:,} training images of {data.title}.")
    declared = weights.declare(checkpoint.description.network())
    zeros = {k: np.zeros(w.shape, np.float32) for k, w in declared.items() if not w.trainable}
    measured: list[layers.Measured] = []
    mode = Mode(statistics=layers.Statistics("update", measured=measured))
    blank = dataclasses.replace(checkpoint, weights=zeros | checkpoint.weights)
    with Classifier(blank, mode) as classifier:
        batches = map(data.train.plain, mixed_batches(data.train, STATISTICS_BATCH_SIZE, count))
        values = statistics.measure(classifier.session, measured, classifier.images, batches)
    names = [stored.op.name for layer in measured for stored in layer.stored]
    means = dict(zip(names, values, strict=True))
    parts = checkpoint.description.weights | {name: declared[name].part for name in means}
    whole = checkpoint.described(weights=parts, lacks_statistics=False)
    return dataclasses.replace(whole, weights=checkpoint.weights | means)
