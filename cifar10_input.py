"""CIFAR images as NHWC arrays, and their augmentation: pad, crop, flip, whiten.

No function here changes its arguments.
"""

import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from hyper_parameters import resolve
from trainkit.data import cifar
from trainkit.runtime import tf

IMG_WIDTH = 32
IMG_HEIGHT = 32
IMG_DEPTH = 3
NUM_CLASS = 10
EPOCH_SIZE = 50000


def maybe_download_and_extract() -> None:
    """Makes sure that --data_dir holds CIFAR-10, as files that read_in_all_images can take."""
    cifar.unpack(cifar.CIFAR10, resolve().data_dir)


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


def horizontal_flip(image: np.ndarray, axis: int) -> np.ndarray:
    """Flips one image half of the time. Axis 1 is left-right, and axis 0 is up-down."""
    return np.array(np.flip(image, axis) if np.random.randint(2) else image)


def whitening_image(image_np: np.ndarray) -> np.ndarray:
    """Gives each image of a batch mean 0 and standard deviation 1, as float32."""
    images = np.asarray(image_np, np.float32)
    centred = images - images.mean(axis=(1, 2, 3), keepdims=True)
    floor = np.float32(1 / np.sqrt(np.prod(images.shape[1:])))
    return centred / np.maximum(centred.std(axis=(1, 2, 3), keepdims=True), floor)


def whiten_in_graph(images: tf.Tensor) -> tf.Tensor:
    """whitening_image as TensorFlow ops, so that training and exported models can take uint8."""
    images = tf.cast(images, tf.float32)
    centred = images - tf.reduce_mean(images, [1, 2, 3], keepdims=True)
    deviation = tf.sqrt(tf.reduce_mean(tf.square(centred), [1, 2, 3], keepdims=True))
    return centred / tf.maximum(deviation, images.shape[1:].num_elements() ** -0.5)


def _pad(images: np.ndarray, padding_size: int, reflect: bool = False) -> np.ndarray:
    sides = [(0, 0), (padding_size, padding_size), (padding_size, padding_size), (0, 0)]
    return np.pad(images, sides, "reflect") if reflect else np.pad(images, sides)


def _crop_and_flip(
    padded: np.ndarray, padding_size: int, chance: np.ndarray, flips: np.ndarray
) -> np.ndarray:
    height, width = (side - 2 * padding_size for side in padded.shape[1:3])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (1, height, width, IMG_DEPTH))
    top, left = (chance[:, :2].T * (2 * padding_size + 1)).astype(int)
    crops = windows[np.arange(len(padded)), top, left, 0, 0]
    crops[flips] = crops[flips, :, ::-1]
    return crops


def random_crop_and_flip(batch_data: np.ndarray, padding_size: int) -> np.ndarray:
    """Cuts a random crop from each padded image, and flips half of them left-right."""
    chance = np.random.random((len(batch_data), 3))
    return _crop_and_flip(np.asarray(batch_data), padding_size, chance, chance[:, 2] < 0.5)


def prepare_train_data(padding_size: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the training images in --data_dir, shuffled and zero-padded, as uint8, and labels."""
    (images, labels), _ = cifar.read(cifar.CIFAR10, resolve().data_dir)
    order = np.random.permutation(len(labels))
    return _pad(images[order], padding_size), labels[order]


def read_validation_data() -> tuple[np.ndarray, np.ndarray]:
    """Returns the whitened test images in --data_dir, in file order, and their labels."""
    _, (images, labels) = cifar.read(cifar.CIFAR10, resolve().data_dir)
    return whitening_image(images), labels


@dataclasses.dataclass(frozen=True)
class ImagesInMemory:
    """Small uint8 images, which training pads, crops and flips one batch at a time."""

    pixels: np.ndarray
    labels: np.ndarray
    padding_size: int = 0
    reflect: bool = False

    def plain(self, indices: np.ndarray) -> np.ndarray:
        return self.pixels[indices]

    def augmented(self, indices: np.ndarray, chance: np.ndarray, flips: np.ndarray) -> np.ndarray:
        padded = _pad(self.pixels[indices], self.padding_size, self.reflect)
        return _crop_and_flip(padded, self.padding_size, chance, flips)
