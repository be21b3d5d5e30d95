"""CIFAR images as NHWC arrays, and the augmentation that training runs: pad, crop, flip, whiten.

During training np.random is seeded by the step, so what you add here is reproducible too.
No function here changes its arguments.
"""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from hyper_parameters import FLAGS
from trainkit.data import batches, cifar
from trainkit.data.dataset import Images
from trainkit.data.folder import Photos
from trainkit.data.images import Crop
from trainkit.nn import layers
from trainkit.runtime import tf

IMG_WIDTH = 32
IMG_HEIGHT = 32
IMG_DEPTH = 3
NUM_CLASS = 10
EPOCH_SIZE = 50000


def is_on(augmentation: str) -> bool:
    return augmentation in FLAGS.augment.split(",")


def horizontal_flip(image: np.ndarray, axis: int) -> np.ndarray:
    """Flips one image half of the time. Axis 1 is left-right, and axis 0 is up-down."""
    return np.array(np.flip(image, axis) if batches.coin(axis) else image)


def random_crop_and_flip(batch_data: np.ndarray, padding_size: int) -> np.ndarray:
    """Cuts a random crop from each padded image, and flips half of them left-right."""
    batch_data = np.asarray(batch_data)
    height, width = (side - 2 * padding_size for side in batch_data.shape[1:3])
    cropped_batch = np.empty((len(batch_data), height, width, IMG_DEPTH), batch_data.dtype)
    for i, image in enumerate(batch_data):
        place = batches.crop_chance()[:2] if is_on("crop") else np.array([0.5, 0.5])
        top, left = (place * (2 * padding_size + 1)).astype(int)
        crop = image[top : top + height, left : left + width]
        cropped_batch[i] = horizontal_flip(crop, axis=1) if is_on("flip") else crop
    return cropped_batch


def random_photo_crop() -> Crop:
    """What photos get in place of padding: 35% to 100% of the area, at 3:4 to 4:3, anywhere."""
    area, aspect, across, down = batches.crop_chance()
    return Crop(0.35 + 0.65 * area, (4 / 3) ** (2 * aspect - 1), across, down)


def shift(image: np.ndarray) -> np.ndarray:
    """Shrinks an image by up to a fifth each way, and moves it. Unlike a crop, it keeps it all."""
    chance, side = batches.crop_chance(), len(image)
    # Half stay as evaluation sees them. A number's later digits serve as the coin.
    if chance[0] * 64 % 1 >= 0.5:
        return image
    spare = (chance[:2] * (side // 5 + 1)).astype(int)
    before = (chance[2:] * (spare + 1)).astype(int)
    height, width = (side - spare).tolist()
    small = np.asarray(Image.fromarray(image).resize((width, height), Image.Resampling.BICUBIC))
    return np.pad(small, [*zip(before, spare - before, strict=True), (0, 0)], "edge")


def pad(images: np.ndarray, padding_size: int, reflect: bool = False) -> np.ndarray:
    sides = [(0, 0), (padding_size, padding_size), (padding_size, padding_size), (0, 0)]
    return np.pad(images, sides, "reflect") if reflect else np.pad(images, sides)


def cutout(image: np.ndarray) -> np.ndarray:
    """Paints a square, half as wide as the image, in its mean colour (arXiv 1708.04552)."""
    side, painted = len(image), image.copy()
    row, column = (batches.cutout_chance() * side).astype(int)  # Its centre, so it may stick out.
    rows, columns = (slice(max(x - side // 4, 0), x + side // 4) for x in (row, column))
    painted[rows, columns] = image.mean(axis=(0, 1))
    return painted


def mixup(images: np.ndarray, labels: np.ndarray) -> batches.Batch:
    """Blends each image with its neighbour, as the loss does their labels (arXiv 1710.09412)."""
    share = 0.5 + batches.mixup_chance() / 2  # The larger part of a uniform draw, so alpha is 1.
    neighbours = np.minimum(np.arange(len(images)) ^ 1, len(images) - 1)
    blended = share * images + (1 - share) * images[neighbours]
    return batches.Batch(blended, labels, labels[neighbours], share)


def after_cropping(images: np.ndarray, labels: np.ndarray) -> batches.Batch:
    if is_on("cutout"):
        images = np.stack([cutout(image) for image in images])
    if is_on("mixup") and not batches.is_for_statistics():  # Blends vary less than real images.
        return mixup(images, labels)
    return batches.Batch(images, labels)


def training_statistics(images: Images, normalization: str) -> dict[str, np.ndarray]:
    """The values that `standardize` stores in the model."""
    if normalization == "whiten":
        return {}
    total, squares, count = np.zeros(()), np.zeros(()), len(images.labels)
    for rows in batches.index_batches(np.arange(count), 100):
        pixels = images.plain(rows).astype(np.float64)
        total, squares = total + pixels.sum(axis=0), squares + np.square(pixels).sum(axis=0)
    mean, deviation = total / count, np.full(3, 128.0)
    if normalization == "channels":
        mean = mean.mean(axis=(0, 1))
        deviation = np.sqrt(np.maximum(squares.mean(axis=(0, 1)) / count - mean**2, 1))
    return {"input/mean": mean.astype(np.float32), "input/deviation": deviation.astype(np.float32)}


def standardize(images: tf.Tensor, normalization: str) -> tf.Tensor:
    """Subtracts the training images' mean, of each pixel or of each channel."""
    shape = images.shape[1:] if normalization == "pixel_mean" else [3]
    with tf.variable_scope("input"):
        return (images - layers.fixed("mean", shape, 128)) / layers.fixed("deviation", [3], 128)


def whiten_in_graph(images: tf.Tensor) -> tf.Tensor:
    """Gives each image mean 0 and standard deviation 1. It is part of the model, and of exports."""
    images = tf.cast(images, tf.float32)
    centred = images - tf.reduce_mean(images, [1, 2, 3], keepdims=True)
    deviation = tf.sqrt(tf.reduce_mean(tf.square(centred), [1, 2, 3], keepdims=True))
    return centred / tf.maximum(deviation, images.shape[1:].num_elements() ** -0.5)


def whitening_image(image_np: Any) -> Any:
    """Whitens a batch. A tensor gives a tensor, and an array gives a float32 array."""
    if tf.is_tensor(image_np):
        return whiten_in_graph(image_np)
    with tf.Graph().as_default(), tf.Session() as session:
        images = tf.placeholder(tf.float32, np.shape(image_np))
        return session.run(whiten_in_graph(images), {images: image_np})


@dataclasses.dataclass(frozen=True)
class TrainData:
    """Stands for an array of all training images, padded, as float32 from 0 to 255.

    Only the rows that are asked for are made, because photos would not fit in memory.
    """

    images: Images
    padding_size: int
    reflect: bool = False

    def __len__(self) -> int:
        return len(self.images.labels)

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self), *self[0].shape)

    def __getitem__(self, key: Any) -> np.ndarray:
        first, *rest = key if isinstance(key, tuple) else (key,)
        rows = np.arange(len(self))[first]
        if isinstance(self.images, Photos) and is_on("crop"):
            batch = self.images.cropped(rows.ravel(), [random_photo_crop() for _ in rows.flat])
        else:
            batch = self.images.plain(rows.ravel())
        if is_on("shift"):
            batch = np.stack([shift(image) for image in batch])
        batch = pad(batch, self.padding_size, self.reflect)
        within = (slice(None) if rows.ndim else 0, *rest)
        return batch.astype(np.float32)[within]


# For scripts of your own. Training reads its data through trainkit/data/sources.py.


def maybe_download_and_extract() -> None:
    """Makes sure that --data_dir holds CIFAR-10, as files that read_in_all_images can take."""
    cifar.unpack(cifar.CIFAR10, FLAGS.data_dir)


def read_in_all_images(
    address_list: Sequence[str | os.PathLike[str]],
    shuffle: bool = True,
    is_random_label: bool = False,
) -> tuple[np.ndarray, np.ndarray]:
    """Reads batch files of either layout. Returns float32 images (0 to 255) and their labels."""
    parts = [cifar.read_file(cifar.CIFAR10, Path(address)) for address in address_list]
    images, labels = cifar.concatenate(parts)
    if is_random_label:
        labels = np.random.randint(NUM_CLASS, size=len(labels), dtype=np.int32)
    order = np.random.permutation(len(labels)) if shuffle else slice(None)
    return images[order].astype(np.float32), labels[order]


def prepare_train_data(padding_size: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the training images in --data_dir, shuffled and zero-padded, as uint8, and labels."""
    (images, labels), _ = cifar.read(cifar.CIFAR10, FLAGS.data_dir)
    order = np.random.permutation(len(labels))
    return pad(images[order], padding_size), labels[order]


def read_validation_data() -> tuple[np.ndarray, np.ndarray]:
    """Returns the whitened test images in --data_dir, in file order, and their labels."""
    _, (images, labels) = cifar.read(cifar.CIFAR10, FLAGS.data_dir)
    return whitening_image(images), labels
