"""A new block, with a gate for each channel: --model=examples.squeeze_excite:SEResNet."""

import resnet
from resnet import tf


class SEResNet(resnet.ResNet):
    def block(self, net: tf.Tensor, channels: int, first_block: bool) -> tf.Tensor:
        net = resnet.residual_block(net, channels, first_block)
        with tf.variable_scope("excite"):
            summary = tf.reduce_mean(tf.cast(net, tf.float32), [1, 2])
            gates = 2 * tf.sigmoid(resnet.output_layer(summary, channels))
        return tf.nn.dropout(net * tf.cast(gates, net.dtype)[:, None, None], rate=0.05)
