"""A new block, with a gate for each channel: --model=examples.squeeze_excite:SEResNet."""

import resnet
from resnet import tf


class SEResNet(resnet.ResNet):
    def unit(self, net: tf.Tensor, channels: int, stride: int, is_first: bool) -> tf.Tensor:
        net = super().unit(net, channels, stride, is_first)
        with tf.variable_scope("excite"):
            summary = tf.reduce_mean(tf.cast(net, tf.float32), [1, 2])
            gates = 2 * tf.sigmoid(resnet.output_layer(summary, net.shape[-1]))
        return tf.nn.dropout(net * tf.cast(gates, net.dtype)[:, None, None], rate=0.05)
