"""Update rules. Each replica applies the same summed gradients to its own copy of the weights."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from trainkit.errors import UserError
from trainkit.runtime import tf

SLOT_SUFFIX = "/Momentum"  # tf.train.MomentumOptimizer's name, as in the original's checkpoints.
APPLIED = "optimizer_updates"  # A graph collection. It stays empty if a subclass has its own.

# Under Muon, the rates of what is not a filter, as multiples of the filters' rate.
BETA_RATE, HEAD_RATE = 150.0, 3.3


def momentum(
    weights: tf.Variable,
    velocity: tf.Variable,
    gradient: tf.Tensor,
    rate: tf.Tensor,
    decay: float = 0.9,
    nesterov: bool = False,
) -> tf.Operation:
    """velocity = decay * velocity + gradient; weights -= rate * velocity."""
    return tf.raw_ops.ResourceApplyMomentum(
        var=weights.handle,
        accum=velocity.handle,
        lr=rate,
        grad=gradient,
        momentum=decay,
        use_nesterov=nesterov,
    )


def orthogonalize(matrix: tf.Tensor) -> tf.Tensor:
    """Pushes the singular values of a matrix towards 1, by three Newton-Schulz steps."""
    # Each step multiplies by a polynomial of the Gram matrix. That is far smaller than a tall
    # matrix of filters, so the steps work on it alone, and their product is applied once.
    gram = tf.matmul(matrix, matrix, transpose_a=True)
    squared_norm = tf.linalg.trace(gram) + 1e-14
    gram, factors = gram / squared_norm, []
    for _ in range(3):
        # Keller Jordan's coefficients for Muon: fast growth, at the price of a loose fit to 1.
        factors.append(3.4445 * tf.eye(gram.shape[0]) - 4.7750 * gram + 2.0315 * gram @ gram)
        gram = factors[-1] @ gram @ factors[-1]
    return matrix @ (factors[0] @ factors[1] @ factors[2] * tf.rsqrt(squared_norm))


def muon(
    weights: tf.Variable, velocity: tf.Variable, gradient: tf.Tensor, rate: tf.Tensor
) -> tf.Operation:
    """Orthogonalised momentum for the filters, and Nesterov momentum for the rest."""
    if len(weights.shape) != 4:
        scale = BETA_RATE if weights.name.endswith("/beta:0") else HEAD_RATE
        return momentum(weights, velocity, gradient, scale * rate, 0.85, nesterov=True)
    decay, channels = 0.6, weights.shape[-1]
    direction = gradient + decay * velocity.assign(decay * velocity + gradient)
    direction = tf.reshape(orthogonalize(tf.reshape(direction, [-1, channels])), weights.shape)
    # A fixed norm does the work of weight decay: the rate alone sets how fast filters turn.
    rescaled = weights * (channels**0.5 / tf.norm(weights))
    return tf.group(weights.assign(rescaled - rate * direction))


# (weights, their velocity, their gradient, the learning rate) -> the update op
OPTIMIZERS: dict[str, Callable[..., tf.Operation]] = {"momentum": momentum, "muon": muon}


def gradients(loss: tf.Tensor, variables: Sequence[tf.Variable]) -> list[tf.Tensor]:
    found = tf.gradients(loss, variables)
    for variable, gradient in zip(variables, found, strict=True):
        if gradient is None:
            raise UserError(f"{variable.op.name} cannot learn: the loss does not depend on it.")
    return list(map(tf.convert_to_tensor, found))


def apply(
    rule: str, variables: Sequence[tf.Variable], gradients: Sequence[tf.Tensor], rate: tf.Tensor
) -> list[tf.Operation]:
    """Creates a velocity for each variable, and returns the ops that update both."""
    updates = []
    for weights, gradient in zip(variables, gradients, strict=True):
        name, zeros = weights.name.removesuffix(":0") + SLOT_SUFFIX, tf.zeros_initializer()
        with tf.variable_scope(tf.get_variable_scope(), reuse=tf.AUTO_REUSE):
            velocity = tf.get_variable(name, weights.shape, initializer=zeros, trainable=False)
        updates.append(OPTIMIZERS[rule](weights, velocity, gradient, rate))
    tf.add_to_collection(APPLIED, rule)
    return updates
