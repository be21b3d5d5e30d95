"""Update rules. Each replica applies the same summed gradients to its own copy of the weights."""

from collections.abc import Callable, Sequence

from trainkit.runtime import tf

SLOT_SUFFIX = "/Momentum"  # tf.train.MomentumOptimizer's name, as in the original's checkpoints.

# (weights, their velocity, their gradient, the learning rate) -> the update op
Rule = Callable[[tf.Variable, tf.Variable, tf.Tensor, tf.Tensor], tf.Operation]


def _apply_momentum(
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
    matrix /= tf.norm(matrix) + 1e-7
    identity = tf.eye(matrix.shape[1])
    for _ in range(3):
        gram = tf.matmul(matrix, matrix, transpose_a=True)
        # Keller Jordan's coefficients for Muon: fast growth, at the price of a loose fit to 1.
        matrix = matrix @ (3.4445 * identity - 4.7750 * gram + 2.0315 * gram @ gram)
    return matrix


def _apply_muon(
    weights: tf.Variable, velocity: tf.Variable, gradient: tf.Tensor, rate: tf.Tensor
) -> tf.Operation:
    """Orthogonalised momentum for the filters, and Nesterov momentum for the rest."""
    if len(weights.shape) != 4:
        return _apply_momentum(weights, velocity, gradient, rate * (0.3 / 0.09), 0.85, True)
    decay, channels = 0.6, weights.shape[-1]
    direction = gradient + decay * velocity.assign(decay * velocity + gradient)
    direction = tf.reshape(orthogonalize(tf.reshape(direction, [-1, channels])), weights.shape)
    # A fixed norm does the work of weight decay: the rate alone sets how fast filters turn.
    rescaled = weights * (channels**0.5 / tf.norm(weights))
    return tf.group(weights.assign(rescaled - rate * direction))


_RULES: dict[str, Rule] = {"momentum": _apply_momentum, "muon": _apply_muon}


def apply(
    rule: str, variables: Sequence[tf.Variable], gradients: Sequence[tf.Tensor], rate: tf.Tensor
) -> list[tf.Operation]:
    """Creates a velocity for each variable, and returns the ops that update both."""
    updates = []
    for weights, gradient in zip(variables, gradients, strict=True):
        name, zeros = weights.name.removesuffix(":0") + SLOT_SUFFIX, tf.zeros_initializer()
        velocity = tf.get_variable(name, weights.shape, initializer=zeros, trainable=False)
        updates.append(_RULES[rule](weights, velocity, gradient, rate))
    return updates
