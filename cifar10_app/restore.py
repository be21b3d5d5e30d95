"""From a path to checked weights that know their architecture."""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np

from cifar10_app import imagenet, weights
from cifar10_app.models import MODELS, Architecture, Mode
from hyper_parameters import Settings, UserError, run_folder
from trainkit import checkpoints, layers
from trainkit.checkpoints import Arrays, Checkpoint
from trainkit.console import note
from trainkit.data import cifar
from trainkit.data.dataset import Images, index_batches
from trainkit.runtime import session_config, tf

PRETRAINED_CIFAR10 = Path(__file__).parent / "pretrained" / "cifar10"
STATISTICS_IMAGES = 5000
STATISTICS_BATCH_SIZE = 125


@dataclasses.dataclass(frozen=True)
class Restored:
    checkpoint: Checkpoint
    architecture: Architecture

    @property
    def description(self) -> dict[str, Any]:
        return self.checkpoint.description

    @property
    def has_statistics(self) -> bool:
        """Only the original's checkpoints have none."""
        return any(map(weights.is_statistic, self.checkpoint.arrays))

    def checked_weights(self, *, with_head: bool = True) -> Arrays:
        """The weights that evaluation needs. Raises unless they are all there, and no others."""
        row = self.architecture.row
        left_out = (*([row.aux_head] if row.aux_head else []), *([] if with_head else [row.head]))
        may_lack_statistics = not self.description and self.architecture.variant == "original"
        expected = {
            name: shape
            for name, shape in weights.shapes(self.architecture, training=False).items()
            if not name.startswith(left_out)
            and (self.has_statistics or not may_lack_statistics or not weights.is_statistic(name))
        }
        found = {k: v for k, v in self.checkpoint.weights.items() if not k.startswith(left_out)}
        weights.require(found, expected, self.checkpoint.source, self.architecture)
        return found


def load(location: str | Path) -> Restored:
    """Takes a run's folder, a checkpoint, pretrained:cifar10 or pretrained:imagenet."""
    if location == "pretrained:imagenet":
        return _imagenet()
    if location == "pretrained:cifar10":
        checkpoint = dataclasses.replace(checkpoints.read(PRETRAINED_CIFAR10), source=str(location))
    elif str(location).startswith("pretrained:"):
        raise UserError(f"There is no {location}. Use pretrained:cifar10 or pretrained:imagenet.")
    else:
        checkpoint = checkpoints.read(checkpoints.find(location))
    if checkpoint.description:
        return Restored(checkpoint, Architecture.from_json(checkpoint.description["architecture"]))
    return Restored(checkpoint, _recognise(checkpoint))


def load_for_use(settings: Settings) -> Restored:
    """The model that eval, predict and export work with."""
    folder = Path(run_folder(settings.version))
    if not settings.test_ckpt_path and not checkpoints.in_folder(folder):
        raise UserError(
            f"{folder} holds no checkpoint. Name a trained run with --version or --test_ckpt_path, "
            "or try --test_ckpt_path=pretrained:cifar10."
        )
    return load(settings.test_ckpt_path or folder)


def _imagenet() -> Restored:
    unnamed = Architecture("inception_v3", "torchvision", ("",) * 1000, 299, 299, 299 / 341)
    arrays = imagenet.weights(list(weights.shapes(unnamed, training=False)))
    architecture = dataclasses.replace(unnamed, class_names=imagenet.class_names())
    return Restored(Checkpoint("pretrained:imagenet", arrays, {}), architecture)


def _recognise(checkpoint: Checkpoint) -> Architecture:
    for model, row in MODELS.items():
        if found := row.recognise(checkpoint.weights):
            classes = found.pop("classes")
            if classes == 1001:
                names = ("background", *imagenet.class_names())
            elif (model, classes) == ("resnet", 10):
                names = cifar.CIFAR10.class_names
            else:
                names = tuple(f"class_{index}" for index in range(max(classes, 1)))
            return Architecture(model=model, class_names=names, **found)
    raise UserError(f"{checkpoint.source} holds neither the 6n+2 ResNet nor Slim's Inception-v3.")


def measure_statistics(
    architecture: Architecture, arrays: Arrays, images: Images, title: str
) -> Arrays:
    """Returns the moving statistics that the original's checkpoints lack."""
    count = min(STATISTICS_IMAGES, len(images.labels))
    note(f"Computing moving statistics from the first {count:,} training images of {title}.")

    def statistics_only(getter: Any, name: str, **options: Any) -> Any:
        if weights.is_statistic(name):
            return getter(name, **options)
        return tf.Variable(arrays[name], name=name)

    with tf.Graph().as_default(), tf.Session(config=session_config()) as session:
        batch, decay = architecture.placeholder(), tf.placeholder(tf.float32, [])
        with tf.variable_scope("", custom_getter=statistics_only):
            architecture.build(
                architecture.prepare(batch), Mode(layers.Statistics("update", decay))
            )
        session.run(tf.global_variables_initializer())
        updates = tf.get_collection(tf.GraphKeys.UPDATE_OPS)
        for done, indices in enumerate(index_batches(np.arange(count), STATISTICS_BATCH_SIZE)):
            # This decay makes the moving average a plain mean.
            session.run(updates, {batch: images.plain(indices), decay: done / (done + 1)})
        statistics = {
            v.op.name: v for v in tf.global_variables() if weights.is_statistic(v.op.name)
        }
        measured: Arrays = session.run(statistics)
        return measured
