"""Train.test: arrays of pixels, or of whitened images, in whatever form a script has them."""

from typing import Any

import numpy as np

from hyper_parameters import Settings
from trainkit import metrics
from trainkit.data.batches import index_batches
from trainkit.errors import UserError
from trainkit.model.classifier import load_for_use, open_for_use
from trainkit.nn import behaviour
from trainkit.nn.network import Network
from trainkit.runtime import tf

# A whitened image has mean 0 and deviation 1, or less if it is all but blank.
_WHITENED_WITHIN = 0.02
_ALL_BUT_BLACK = 4


def classify(images: Any, settings: Settings) -> np.ndarray:
    """Returns the softmax probabilities."""
    checkpoint = load_for_use(settings)
    shape = (checkpoint.description.input_size,) * 2 + (3,)
    try:
        images = np.asarray(images)
    except ValueError as error:
        raise UserError(f"Each image must have the shape {shape}, but they differ.") from error
    if images.shape[1:] != shape or images.dtype.kind not in "uif":
        raise UserError(
            f"Images must be NHWC numbers, each of shape {shape}, "
            f"but got {images.dtype} {images.shape}."
        )
    is_whitened = _are_whitened(images)
    logits = np.zeros((len(images), len(checkpoint.description.class_names)), np.float32)
    with open_for_use(checkpoint, settings) as classifier:
        if is_whitened and not whitens(classifier.network):
            title = classifier.network.title
            raise UserError(
                f"{title} was not trained on whitened images. Give it pixels of 0 to 255."
            )
        for rows in index_batches(np.arange(len(images)), settings.test_batch_size):
            logits[rows] = classifier.logits(images[rows], is_prepared=is_whitened)
    return metrics.softmax(logits)


def _are_whitened(images: np.ndarray) -> bool:
    if images.dtype == np.uint8 or not len(images):
        return False
    low, high = images.min(), images.max()
    # Fractions in an image that is all but black mean that it was scaled to about 1.
    is_scaled = images.dtype.kind == "f" and (
        0 < high <= 1 or any(x.max() < _ALL_BUT_BLACK and (x % 1).any() for x in images)
    )
    if low >= 0 and high <= 255 and not is_scaled:
        return False
    means, deviations = np.transpose([(x.mean(dtype=float), x.std(dtype=float)) for x in images])
    if abs(means).max() < _WHITENED_WITHIN > abs(deviations.max() - 1):
        return True
    raise UserError(
        f"These images run from {low:.3g} to {high:.3g}. Some or all are neither pixels "
        "of 0 to 255 nor whitened one by one. Give their pixels."
    )


def whitens(network: Network) -> bool:
    """Whether it makes the same of an image, whatever the scale of its pixels."""
    pixels = behaviour.fixed_images(network.image_size, 1).astype(np.float32)
    with tf.Graph().as_default(), tf.Session() as session:
        both = session.run([network.normalize(tf.constant(x)) for x in (pixels, pixels / 50 - 2)])
    return bool(np.allclose(both[0], both[1], atol=1e-3))
