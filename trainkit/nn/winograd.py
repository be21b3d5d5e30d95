"""3x3 convolution of small grids with a third to a fifth of the multiplications (Toom-Cook).

Convolving n pixels with 3 taps multiplies two polynomials. So evaluate both at n+2 points,
multiply the values, and interpolate. In two dimensions that is (n+2)^2 products for each pair of
channels, in place of 9 n^2. Every stage is a matrix product, so the gradients save as much.
"""

from __future__ import annotations

import numpy as np

from trainkit.runtime import tf

# Beyond this, the transforms cost what the products save, and rounding errors pass 1e-4.
MAX_SIDE = 8


def _evaluation(coefficients: int, points: int) -> np.ndarray:
    """A Vandermonde matrix. Points (cos, sin) around a half circle keep it well conditioned."""
    angles, powers = np.pi * (np.arange(points)[:, None] + 0.5) / points, np.arange(coefficients)
    return np.cos(angles) ** powers * np.sin(angles) ** powers[::-1]


def _along_both_axes(matrix: np.ndarray, grid: tf.Tensor) -> tf.Tensor:
    """Transforms a grid whose two axes come first."""
    both = tf.constant(np.kron(matrix, matrix), tf.float32)
    return both @ tf.reshape(grid, [both.shape[1], -1])


def suits(x: tf.Tensor, filters: tf.Tensor) -> bool:
    return filters.shape[:2] == [3, 3] and x.shape[1] == x.shape[2] <= MAX_SIDE


def conv3x3(x: tf.Tensor, filters: tf.Tensor) -> tf.Tensor:
    """tf.nn.conv2d at stride 1 with SAME padding, for square float32 NHWC grids."""
    side, inputs, outputs = x.shape[1], filters.shape[2], filters.shape[3]
    points = side + 2
    pixels = _along_both_axes(_evaluation(side, points), tf.transpose(x, [1, 2, 0, 3]))
    taps = _along_both_axes(_evaluation(3, points)[:, ::-1], filters)  # conv2d does not flip them.
    products = tf.reshape(pixels, [points**2, -1, inputs]) @ tf.reshape(taps, [-1, inputs, outputs])
    result = _along_both_axes(np.linalg.inv(_evaluation(points, points))[1:-1], products)
    return tf.transpose(tf.reshape(result, [side, side, -1, outputs]), [2, 0, 1, 3])
