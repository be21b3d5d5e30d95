"""The fast recipe's networks: the ResNet's blocks, with whitened patches, max pools and ELU."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import numpy as np

import resnet
from hyper_parameters import Settings, UserError
from trainkit.data.dataset import Images
from trainkit.nn import layers, small_grids, winograd
from trainkit.nn.network import Mode, Network
from trainkit.runtime import gpu_count, tf

GAMMA = 3.0  # With inputs this wide, ELU is a ReLU with a rounded corner.


@dataclasses.dataclass(frozen=True)
class FastResNet(resnet.ResNet):
    normalize = Network.normalize

    def stem(self, images: tf.Tensor, mode: Mode) -> tf.Tensor:
        zeros = tf.zeros_initializer()  # weights_from_data gives the real values.
        filters = tf.get_variable("whitening", [2, 2, 3, 24], initializer=zeros, trainable=False)
        net = tf.nn.relu(layers.conv2d(images, filters, padding="VALID"))
        return resnet.conv_bn_relu_layer(tf.cast(net, mode.dtype), [3, 3, 24, self.width], 2)

    def head(self, features: tf.Tensor, mode: Mode) -> tf.Tensor:
        return super().head(features / GAMMA, mode)

    def convolution(self, x: tf.Tensor, filters: tf.Tensor, stride: int) -> tf.Tensor:
        pays = resnet.current_mode().training and x.dtype == tf.float32 and not gpu_count()
        x = (winograd.conv3x3 if pays and winograd.suits(x, filters) else layers.conv2d)(x, filters)
        return tf.nn.max_pool(x, stride, stride, "VALID") if stride > 1 else x

    def activation(self, x: tf.Tensor) -> tf.Tensor:
        return layers.elu(x)

    @property
    def fixed_gamma(self) -> float:
        return GAMMA

    @property
    def title(self) -> str:
        return super().title.replace("FastResNet", "fast ResNet")

    @classmethod
    def unused_fields(cls) -> list[str]:
        return ["block", "normalization"]

    def check(self, settings: Settings) -> None:
        super().check(settings)
        if self.image_size < 12:
            raise UserError("The fast ResNet needs an --image_size of 12 or more.")

    def weights_from_data(self, images: Images) -> dict[str, np.ndarray]:
        count = min(len(images.labels), max(5000 * 32**2 // self.image_size**2, 1))
        sample = images.plain(np.linspace(0, len(images.labels) - 1, count).astype(int))
        return {"conv0/whitening": whitening_filters(sample / np.float32(127.5) - 1)}


@dataclasses.dataclass(frozen=True)
class LeanResNet(FastResNet):
    """The convolutions before a max pool cost most, so here their filters are 2x2."""

    def stem(self, images: tf.Tensor, mode: Mode) -> tf.Tensor:
        return super().stem(tf.cast(images, mode.dtype), mode)

    def filter_shape(self, asked: Sequence[int], stride: int) -> Sequence[int]:
        return [2, 2, *asked[2:]] if stride == 2 and list(asked[:2]) == [3, 3] else asked

    def convolution(self, x: tf.Tensor, filters: tf.Tensor, stride: int) -> tf.Tensor:
        is_2x2 = stride == 2 and filters.shape[:2] == [2, 2]
        if x.dtype == tf.float32 and not is_2x2:
            return super().convolution(x, filters, stride)
        # Of an odd number of rows, the pool would drop the last.
        x = small_grids.conv2d(x, filters, "VALID" if is_2x2 and x.shape[1] % 2 else "SAME")
        return tf.nn.max_pool(x, stride, stride, "VALID") if stride > 1 else x

    @property
    def title(self) -> str:
        return super().title.replace("LeanResNet", "lean ResNet")


def whitening_filters(images: np.ndarray) -> np.ndarray:
    """The fixed first layer, which decorrelates the 2x2 patches of `images`."""
    windows = np.lib.stride_tricks.sliding_window_view(images, (1, 2, 2, 3))
    patches = windows.reshape(-1, 12).astype(np.float64)
    variances, directions = np.linalg.eigh(patches.T @ patches / len(patches))
    filters = (directions / np.sqrt(variances + 1.25e-4)).reshape(2, 2, 3, 12)
    # With both signs, the ReLU that follows loses nothing.
    return np.concatenate([filters, -filters], axis=3).astype(np.float32)
