"""A new network: --model=examples.my_net:MyNet."""

from dataclasses import dataclass

from resnet import EndPoints, Mode, Network, conv_bn_relu_layer, output_layer, tf


@dataclass(frozen=True)
class MyNet(Network):
    width: int = 32  # Named like a flag, so --width sets it.
    stages: int = 3

    def body(self, images: tf.Tensor, mode: Mode) -> EndPoints:
        net, end_points = tf.cast(images, mode.dtype), {}
        for stage in range(self.stages):
            with tf.variable_scope(f"stage{stage}"):
                net = conv_bn_relu_layer(net, [3, 3, net.shape[-1], self.width * 2**stage], 1)
                net = end_points[f"stage{stage}"] = tf.nn.max_pool(net, 2, 2, "SAME")
        return end_points | {"pooled": tf.reduce_mean(net, [1, 2])}

    def head(self, features: tf.Tensor, mode: Mode) -> tf.Tensor:
        return output_layer(features, self.num_classes)
