"""The fast gradient sign method (arXiv 1412.6572): python -m examples.adversarial cat.jpg"""

import sys

from PIL import Image

import cifar10_train
from resnet import tf

STEP = 8  # How far each pixel moves, on its scale of 0 to 255.

model = cifar10_train.load("pretrained:cifar10")
with tf.Graph().as_default(), tf.Session() as session:
    image = tf.constant(model.pixels(sys.argv[1]))
    logits, _ = model.apply(image)
    loss = tf.nn.sparse_softmax_cross_entropy_with_logits(
        labels=tf.argmax(logits, 1), logits=logits
    )
    (gradient,) = tf.gradients(loss, image)
    changed = tf.clip_by_value(image + STEP * tf.sign(gradient), 0, 255)
    answers = tf.nn.softmax(tf.concat([logits, model.apply(changed)[0]], 0))
    pixels, (before, after) = session.run([changed, answers])

for name, answer in (("Before", before), ("After", after)):
    print(f"{name}: {model.class_names[answer.argmax()]} ({answer.max():.0%})")
Image.fromarray(pixels[0].astype("uint8")).save("adversarial.png")
