"""A network that builds in a moment, for tests of what every network shares."""

import resnet
from trainkit.nn.network import Network
from trainkit.runtime import tf


class Toy(Network):
    def body(self, images, mode):
        with tf.variable_scope("only"):
            return {"only": resnet.conv_bn_relu_layer(tf.cast(images, mode.dtype), [4, 4, 3, 6], 4)}
