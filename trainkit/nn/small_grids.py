"""Convolution of small grids, where oneDNN is slow at the filters' gradient.

That gradient is computed in two other ways here, which take as little as a quarter of the time.
"""

from __future__ import annotations

from trainkit.nn import layers
from trainkit.runtime import gpu_count, tf

MAX_SIDE = 7


def conv2d(x: tf.Tensor, filters: tf.Tensor, padding: str) -> tf.Tensor:
    """tf.nn.conv2d at stride 1, for any arguments."""
    is_known = (*filters.shape[:2], padding) in [(2, 2, "VALID"), (3, 3, "SAME")]
    pays = is_known and max(x.shape[1:3]) <= MAX_SIDE and not gpu_count()
    with x.graph.gradient_override_map({"Conv2D": layers.registered(_gradients)} if pays else {}):
        return layers.conv2d(x, filters, padding=padding)


def _gradients(op: tf.Operation, up: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    (x, filters), padding = op.inputs, op.get_attr("padding").decode()
    of_input = tf.nn.conv2d_backprop_input(tf.shape(x), filters, up, [1, 1, 1, 1], padding)
    return of_input, (_of_2x2_filters if padding == "VALID" else _of_3x3_filters)(x, up)


def _of_2x2_filters(x: tf.Tensor, up: tf.Tensor) -> tf.Tensor:
    """One matrix product, of every patch with its output's gradient."""
    inputs, outputs = x.shape[-1], up.shape[-1]
    patches = tf.concat([x[:, :-1, :-1], x[:, :-1, 1:], x[:, 1:, :-1], x[:, 1:, 1:]], axis=3)
    patches, up = tf.reshape(patches, [-1, 4 * inputs]), tf.reshape(up, [-1, outputs])
    return tf.reshape(tf.matmul(patches, up, transpose_a=True), [2, 2, inputs, outputs])


def _of_3x3_filters(x: tf.Tensor, up: tf.Tensor) -> tf.Tensor:
    """A forward convolution, in which the batch and the channels have changed places."""
    x, up = tf.transpose(x, [3, 1, 2, 0]), tf.transpose(up, [1, 2, 0, 3])
    return tf.transpose(tf.nn.conv2d(x, up, 1, [[0, 0], [1, 1], [1, 1], [0, 0]]), [1, 2, 0, 3])
