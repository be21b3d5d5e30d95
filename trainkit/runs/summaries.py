"""What TensorBoard gets besides the curves: a batch, the weights, and their gradients."""

import io
from collections.abc import Mapping

import numpy as np
from PIL import Image

from trainkit.runtime import tf

_IMAGES, _COLUMNS, _LARGEST_SIDE, _BINS = 16, 8, 96, 30


def of_batch(images: np.ndarray) -> bytes:
    images = images[:_IMAGES]
    if abs(images).max() < 20 and images.min() < 0:  # An edit has whitened them.
        images = 128 + 50 * images
    side, columns = min(images.shape[1], _LARGEST_SIDE), min(len(images), _COLUMNS)
    sheet = Image.new("RGB", (side * columns, side * -(-len(images) // columns)))
    for index, image in enumerate(np.nan_to_num(images).clip(0, 255).astype(np.uint8)):
        place = side * (index % columns), side * (index // columns)
        sheet.paste(Image.fromarray(image).resize((side, side)), place)
    sheet.save(file := io.BytesIO(), "PNG")
    picture = tf.Summary.Image(
        height=sheet.height, width=sheet.width, colorspace=3, encoded_image_string=file.getvalue()
    )
    return bytes(
        tf.Summary(value=[{"tag": "training_batch", "image": picture}]).SerializeToString()
    )


def of_weights(weights: Mapping[str, np.ndarray]) -> bytes:
    """With few bins. TensorFlow's own histograms would make the file several times as large."""
    summary = tf.Summary()
    for name, array in weights.items():
        if np.isfinite(values := array.astype(np.float64).ravel()).all():
            counts, edges = np.histogram(values, _BINS)
            histogram = tf.HistogramProto(
                min=values.min(),
                max=values.max(),
                num=values.size,
                sum=values.sum(),
                sum_squares=np.square(values).sum(),
                bucket_limit=edges[1:].tolist(),
                bucket=counts.tolist(),
            )
            summary.value.add(tag=f"weights/{name}", histo=histogram)
    return bytes(summary.SerializeToString())


def gradient_norms(squares: Mapping[str, float]) -> dict[str, float]:
    """From each weight's squared norm to each layer's norm, by its tag."""
    layers: dict[str, float] = {}
    for name, square in squares.items():
        tag = "gradient_norm/" + (name.rpartition("/")[0].removesuffix("/BatchNorm") or name)
        layers[tag] = layers.get(tag, 0) + float(square)
    return {tag: square**0.5 for tag, square in layers.items()}
