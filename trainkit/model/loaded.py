"""What cifar10_train.load returns: a trained model, for scripts and for graphs of their own."""

from __future__ import annotations

import functools
import itertools
import os
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from hyper_parameters import FLAGS, Settings
from trainkit.data.images import in_parallel
from trainkit.data.tree import Held, Row, Source
from trainkit.errors import UserError
from trainkit.model.classifier import load_for_use, open_for_use, tempered
from trainkit.nn import weights
from trainkit.nn.network import EndPoints, Mode
from trainkit.runtime import tf


class Model:
    """An image is a path, a PIL image or a uint8 array, of any size."""

    def __init__(self, settings: Settings) -> None:
        self._classifier = open_for_use(load_for_use(settings), settings)
        self._batch_size, held = settings.test_batch_size, self._classifier.description
        self._fit = held.fit()
        self.class_names = list(held.class_names)
        self.image_size = held.input_size

    def __repr__(self) -> str:
        return f"<{self._classifier.network.title}, {len(self.class_names):,} classes>"

    def predict(self, images: Any) -> np.ndarray:
        """A row of probabilities for each image, in the order of class_names."""
        return self._rows(self._classifier.probabilities, images)

    def features(self, images: Any) -> np.ndarray:
        """A row for each image: what the head gets."""
        return self._rows(self._classifier.outputs.features, images)

    def pixels(self, images: Any) -> np.ndarray:
        """The images, fitted to the model's size, as floats of 0 to 255. `apply` takes these."""
        empty = np.zeros((0, self.image_size, self.image_size, 3), np.float32)
        return np.concatenate([empty, *self._batches(images)])

    def apply(self, tensor: Any) -> tuple[tf.Tensor, EndPoints]:
        """Builds the network on these pixels. The softmax of the logits is what predict gives."""
        pixels, size = tf.cast(tensor, tf.float32), self.image_size
        if not pixels.shape.is_compatible_with([None, size, size, 3]):
            raise UserError(
                f"apply takes the shape [batch, {size}, {size}, 3], but got {pixels.shape}. "
                "The method pixels fits images to it."
            )
        if tf.executing_eagerly():
            logits, end_points = self._function(pixels)
            return logits, {name: end_points[name] for name in self._classifier.outputs.end_points}
        with pixels.graph.as_default():
            return self._build(tf.ensure_shape(pixels, [None, size, size, 3]))

    @functools.cached_property
    def _function(self) -> Any:
        shape = [None, self.image_size, self.image_size, 3]
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Cannot activate TF2")  # About summaries, which go.
            return tf.wrap_function(self._build, [tf.TensorSpec(shape, tf.float32)])

    def _build(self, pixels: tf.Tensor) -> tuple[tf.Tensor, EndPoints]:
        checkpoint, network = self._classifier.checkpoint, self._classifier.network
        summaries = tf.get_collection(tf.GraphKeys.SUMMARIES)

        def constant(name: str, weight: weights.Weight) -> tf.Tensor:
            return tf.constant(checkpoint.weights[name], weight.dtype)

        with (
            FLAGS.showing(checkpoint.settings),
            tf.name_scope("model"),
            # The caller's own scope must not become part of the weights' names.
            tf.variable_scope(tf.VariableScope(reuse=False), auxiliary_name_scope=False),
        ):
            outputs = weights.build(network, network.prepare(pixels), Mode(), constant)
            logits = tempered(outputs.logits, checkpoint.description.temperature)
        tf.get_collection_ref(tf.GraphKeys.SUMMARIES)[:] = summaries
        return logits, outputs.end_points

    def _rows(self, output: tf.Tensor, images: Any) -> np.ndarray:
        width, classifier = output.shape[1:].num_elements(), self._classifier
        rows = (
            classifier.session.run(output, {classifier.images: x}) for x in self._batches(images)
        )
        return np.concatenate(
            [np.zeros((0, width), np.float32), *(r.reshape(-1, width) for r in rows)]
        )

    def _batches(self, images: Any) -> Iterator[np.ndarray]:
        sources = itertools.starmap(_source, enumerate(_one_by_one(images)))
        while some := list(itertools.islice(sources, self._batch_size)):
            yield np.stack(in_parallel(self._fit.plain, some))


def _one_by_one(images: Any) -> Iterable[Any]:
    images = np.asarray(images) if tf.is_tensor(images) else images
    if isinstance(images, np.ndarray) and images.dtype.kind not in "OU":
        # With three rows it may have its channels first, which is then refused as one image.
        is_one = images.ndim < 3 or (
            images.ndim == 3 and (images.shape[2] <= 4 or len(images) == 3)
        )
    else:
        is_one = isinstance(images, str | bytes) or not isinstance(images, Iterable)
    return [images] if is_one else images


def _source(number: int, image: Any) -> Source:
    if isinstance(image, str | os.PathLike):
        if (path := Path(image).expanduser()).is_dir():
            raise UserError(f"{path} is a folder. Give a list of its files.")
        return path
    if isinstance(image, Image.Image):
        return Held(_content(image) or image.copy(), f"Image {number}")
    array = np.asarray(image)
    is_shaped = array.size and (array.ndim == 2 or (array.ndim == 3 and array.shape[2] <= 4))
    if array.dtype != np.uint8 or not is_shaped:
        raise UserError(
            f"Image {number} is {array.dtype} {list(array.shape)}. Give a path, a PIL image, or a "
            "uint8 array of 0 to 255 with the shape [height, width] or [height, width, channels]."
        )
    return Row(array[None], 0, f"Image {number}")


def _content(image: Any) -> bytes:
    """The file of an image that Pillow has only opened. We read more kinds of file correctly."""
    if not getattr(image, "tile", None) or not image.fp or image.fp.closed or image.tell():
        return b""
    place = image.fp.tell()
    image.fp.seek(0)
    content: bytes = image.fp.read()
    image.fp.seek(place)
    return content
