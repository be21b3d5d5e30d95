"""A new loss, which attends to hard images: python -m examples.focal_loss --version=focal."""

from cifar10_train import Train, tf


class FocalTrain(Train):
    def loss(self, logits: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels=labels, logits=logits)
        return tf.reduce_mean((1 - tf.exp(-losses)) ** 2 * losses)


if __name__ == "__main__":
    FocalTrain().train()
