"""A network that builds in a moment, for tests of what every network shares."""

import resnet
from trainkit.nn.network import Network
from trainkit.runtime import tf


class Toy(Network):
    def body(self, images, mode):
        with tf.variable_scope("only"):
            return {"only": resnet.conv_bn_relu_layer(tf.cast(images, mode.dtype), [4, 4, 3, 6], 4)}


class TwoHeads(Toy):
    """With what Inception adds to a step: dropout and an auxiliary head."""

    def head(self, features, mode):
        return super().head(tf.nn.dropout(features, rate=0.2), mode)

    def auxiliary_head(self, end_points, mode):
        return resnet.output_layer(tf.reduce_max(end_points["only"], [1, 2]), self.num_classes)
