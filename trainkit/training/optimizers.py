"""Update rules. Each replica applies the same summed gradients to its own copy of the weights."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from trainkit.errors import UserError
from trainkit.runtime import tf

# A graph collection: for each call of `apply`, the names and their gradients' squared norms. It
# stays empty if a subclass has an optimiser of its own.
APPLIED = "optimizer_updates"

# Under Muon, the rates of what is not a filter, as multiples of the filters' rate.
BETA_RATE, HEAD_RATE = 150.0, 3.3


def slot(weights: tf.Variable, name: str, shape: Sequence[int] | None = None) -> tf.Variable:
    """State of the optimiser, which starts at zero and is saved. The names are tf.train's."""
    name, zeros = f"{weights.name.removesuffix(':0')}/{name}", tf.zeros_initializer()
    with tf.variable_scope(tf.get_variable_scope(), reuse=tf.AUTO_REUSE):
        shape = weights.shape if shape is None else shape
        return tf.get_variable(name, shape, initializer=zeros, trainable=False)


def momentum(
    weights: tf.Variable, gradient: tf.Tensor, rate: tf.Tensor, decay: float, ahead: bool = False
) -> tf.Operation:
    """velocity = decay * velocity + gradient; weights -= rate * velocity."""
    return tf.raw_ops.ResourceApplyMomentum(
        var=weights.handle,
        accum=slot(weights, "Momentum").handle,
        lr=rate,
        grad=gradient,
        momentum=decay,
        use_nesterov=ahead,
    )


def nesterov(
    weights: tf.Variable, gradient: tf.Tensor, rate: tf.Tensor, decay: float
) -> tf.Operation:
    """The same velocity, but weights -= rate * (gradient + decay * velocity)."""
    return momentum(weights, gradient, rate, decay, ahead=True)


def adam(weights: tf.Variable, gradient: tf.Tensor, rate: tf.Tensor, decay: float) -> tf.Operation:
    """Algorithm 1 of Kingma and Ba, with `decay` as its first beta."""
    mean, square = slot(weights, "Adam"), slot(weights, "Adam_1")
    count = slot(weights, "Adam_2", ()).assign_add(1)
    mean = mean.assign(decay * mean + (1 - decay) * gradient) / (1 - decay**count)
    square = square.assign(0.999 * square + 0.001 * tf.square(gradient)) / (1 - 0.999**count)
    return tf.group(weights.assign_sub(rate * mean / (tf.sqrt(square) + 1e-8)))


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


def muon(weights: tf.Variable, gradient: tf.Tensor, rate: tf.Tensor, decay: float) -> tf.Operation:
    """Orthogonalised momentum for the filters, and Nesterov's for the rest, with its own decays."""
    if len(weights.shape) != 4:
        scale = BETA_RATE if weights.name.endswith("/beta:0") else HEAD_RATE
        return nesterov(weights, gradient, scale * rate, 0.85)
    decay, channels, velocity = 0.6, weights.shape[-1], slot(weights, "Momentum")
    direction = gradient + decay * velocity.assign(decay * velocity + gradient)
    direction = tf.reshape(orthogonalize(tf.reshape(direction, [-1, channels])), weights.shape)
    # A fixed norm does the work of weight decay: the rate alone sets how fast filters turn.
    rescaled = weights * (channels**0.5 / tf.norm(weights))
    return tf.group(weights.assign(rescaled - rate * direction))


# (weights, their gradient, the learning rate, --momentum) -> the update op
OPTIMIZERS: dict[str, Callable[..., tf.Operation]] = {
    rule.__name__: rule for rule in (momentum, nesterov, adam, muon)
}


def gradients(loss: tf.Tensor, variables: Sequence[tf.Variable]) -> list[tf.Tensor]:
    found = tf.gradients(loss, variables)
    for variable, gradient in zip(variables, found, strict=True):
        if gradient is None:
            raise UserError(f"{variable.op.name} cannot learn: the loss does not depend on it.")
    return list(map(tf.convert_to_tensor, found))


def apply(
    rule: str,
    variables: Sequence[tf.Variable],
    gradients: Sequence[tf.Tensor],
    rate: tf.Tensor,
    decay: float,
) -> list[tf.Operation]:
    pairs = list(zip(variables, gradients, strict=True))
    squares = 2 * tf.stack([tf.nn.l2_loss(gradient) for gradient in gradients])
    tf.add_to_collection(
        APPLIED, ([weights.name.removesuffix(":0") for weights in variables], squares)
    )
    return [OPTIMIZERS[rule](weights, gradient, rate, decay) for weights, gradient in pairs]
