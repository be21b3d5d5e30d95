"""A new update rule: python -m examples.adam --version=adam --init_lr=0.001."""

from cifar10_train import Train, tf


class AdamTrain(Train):
    def train_operation(
        self, global_step: tf.Variable, total_loss: tf.Tensor, top1_error: tf.Tensor
    ) -> tuple[tf.Operation, tf.Operation]:
        optimizer = tf.train.AdamOptimizer(self.lr_placeholder)
        return optimizer.minimize(total_loss, global_step), tf.no_op()


if __name__ == "__main__":
    AdamTrain().train()
