"""One contender of step_time.py. For each count that it reads, it prints the seconds a step took.

Each is a generator that does one step for each `next`. Imports are local, so that no process
holds two frameworks.
"""

import contextlib
import itertools
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from unittest import mock

import numpy as np

Steps = Iterator[Any]
INCEPTION_BATCH = 16
INCEPTION = {"model": "inception_v3", "image_size": 299, "train_batch_size": INCEPTION_BATCH}
# Without the small early images, so that every step does the same work.
FAST = {"recipe": "fast", "precision": "float32", "small_images": ""}


@contextlib.contextmanager
def _trainer(flags: dict[str, Any]) -> Iterator[tuple[Any, Any]]:
    from cifar10_train import Train

    trainer = Train()
    quiet = mock.patch("trainkit.runs.progress.note")  # Its estimates would count others' turns.
    with quiet, trainer.prepared({"data_dir": sys.argv[2], **flags}) as run:
        yield trainer, run


def our_training(flags: dict[str, Any], with_input: bool = True) -> Steps:
    with _trainer(flags) as (trainer, run):
        batches = trainer.batches_of(itertools.count())
        for step, batch in enumerate(batches if with_input else itertools.repeat(trainer.batch(0))):
            run.add_step(step, *trainer.step(step, batch))
            yield trainer.cluster.gather_numbers(0)  # As the loop asks the workers for a signal.


def our_report() -> Steps:
    """What every report_freq-th step adds: a validation batch, the summaries and the curves."""
    from trainkit import plots

    with _trainer({}) as (trainer, _):
        for step in itertools.count():
            trainer.validate(step, full=False)
            trainer.summarize(step, trainer.batch(step))
            yield plots.curves([(391 * row, 0.1, 0.2) for row in range(200)], "")


def our_evaluation(model: str, variant: str, size: int, batch_size: int) -> Steps:
    from trainkit.model.classifier import Classifier
    from trainkit.nn import weights
    from trainkit.runs.checkpoint import Checkpoint, Description

    description = Description(model, variant, {"image_size": size}, (), size, 1, {})
    arrays = weights.fresh(weights.declare(description.network()), 0)
    classifier = Classifier(Checkpoint("", description, arrays))
    images = np.random.randint(256, size=(batch_size, size, size, 3), dtype=np.uint8)
    while True:
        yield classifier.logits(images)


def _operations_of_step(flags: dict[str, Any]) -> int:
    """The floating-point operations in the convolutions and matrix products that a step runs."""
    from trainkit.runtime import tf

    with _trainer(flags) as (trainer, _):
        graph, total = trainer.cluster.graph, 0
        needed = tf.graph_util.extract_sub_graph(
            graph.as_graph_def(), [trainer.train_ops[32][0].loss.op.name]
        )
        for op in (graph.get_operation_by_name(node.name) for node in needed.node):
            if op.type.startswith("Conv2D"):
                filters = op.outputs[0] if op.type == "Conv2DBackpropFilter" else op.inputs[1]
                result = op.outputs[0] if op.type == "Conv2D" else op.inputs[2]
                total += 2 * result.shape.num_elements() * filters.shape[:3].num_elements()
            elif "MatMul" in op.type:
                total += 2 * op.inputs[0].shape.num_elements() * op.outputs[0].shape[-1]
        return total


def matmul_of_fast_step() -> Steps:
    """One large float32 product, with as many operations as a fast step has."""
    from trainkit.runtime import session_config, tf

    operations = _operations_of_step(FAST)
    print(f"A fast step is {operations / 1e9:.1f} GFLOP.", file=sys.stderr)
    side = 64 * round((operations / 2) ** (1 / 3) / 64)
    with tf.Graph().as_default(), tf.Session(config=session_config()) as session:
        left = tf.Variable(tf.random.normal([round(operations / 2 / side**2), side]))
        product = left @ tf.Variable(tf.random.normal([side, side]))
        session.run(tf.global_variables_initializer())
        while True:
            yield session.run(product)


def original_resnet() -> Steps:
    """The original's graph: batch norm from moments, and TensorFlow's default session."""
    import resnet
    from trainkit.runtime import tf

    def unfused(input_layer: Any, dimension: int) -> Any:
        beta = tf.get_variable("beta", [dimension], initializer=tf.zeros_initializer())
        gamma = tf.get_variable("gamma", [dimension], initializer=tf.ones_initializer())
        mean, variance = tf.nn.moments(input_layer, [0, 1, 2])
        return tf.nn.batch_normalization(input_layer, mean, variance, beta, gamma, 0.001)

    resnet.batch_normalization_layer = unfused
    with tf.Graph().as_default(), tf.Session() as session:
        images = tf.placeholder(tf.float32, [128, 32, 32, 3])
        tf.losses.sparse_softmax_cross_entropy(
            np.arange(128) % 10, resnet.inference(images, 5, False)
        )
        update = tf.train.MomentumOptimizer(0.1, 0.9).minimize(tf.losses.get_total_loss())
        session.run(tf.global_variables_initializer())
        feeds = {images: np.random.randn(128, 32, 32, 3).astype(np.float32)}
        while True:
            yield session.run(update, feeds)


def _torch_resnet() -> Any:
    from torch import nn

    class Block(nn.Module):
        def __init__(self, before: int, after: int, first: bool) -> None:
            super().__init__()
            self.added = (after - before) // 2
            self.residual = nn.Sequential(
                *([] if first else [nn.BatchNorm2d(before), nn.ReLU(inplace=True)]),
                nn.Conv2d(before, after, 3, after // before, 1, bias=False),
                nn.BatchNorm2d(after),
                nn.ReLU(inplace=True),
                nn.Conv2d(after, after, 3, 1, 1, bias=False),
            )

        def forward(self, x: Any) -> Any:
            if not self.added:
                return self.residual(x) + x
            sides = (0, 0, 0, 0, self.added, self.added)
            return self.residual(x) + nn.functional.pad(nn.functional.avg_pool2d(x, 2), sides)

    widths = itertools.pairwise([16] * 6 + [32] * 5 + [64] * 5)
    return nn.Sequential(
        *[nn.Conv2d(3, 16, 3, 1, 1, bias=False), nn.BatchNorm2d(16), nn.ReLU(inplace=True)],
        *[Block(before, after, index == 0) for index, (before, after) in enumerate(widths)],
        *[nn.BatchNorm2d(64), nn.ReLU(inplace=True), nn.AdaptiveAvgPool2d(1), nn.Flatten()],
        nn.Linear(64, 10),
    )


def _torch_papers_resnet(block: str, n: int) -> Any:
    from torch import nn

    def activated(channels: int) -> list[Any]:
        return [nn.BatchNorm2d(channels), nn.ReLU(inplace=True)]

    def conv(before: int, after: int, kernel: int, stride: int = 1) -> Any:
        return nn.Conv2d(before, after, kernel, stride, kernel // 2, bias=False)

    class Postact(nn.Module):
        def __init__(self, before: int, after: int, stride: int) -> None:
            super().__init__()
            self.sides = (0, 0, 0, 0, before // 2, before // 2) if stride == 2 else None
            first = [conv(before, after, 3, stride), *activated(after)]
            self.residual = nn.Sequential(*first, conv(after, after, 3), nn.BatchNorm2d(after))

        def forward(self, x: Any) -> Any:
            shortcut = nn.functional.pad(x[:, :, ::2, ::2], self.sides) if self.sides else x
            return nn.functional.relu(self.residual(x) + shortcut, inplace=True)

    class Bottleneck(nn.Module):
        def __init__(self, before: int, after: int, stride: int) -> None:
            super().__init__()
            inner, self.first = after // 4, nn.Sequential(*activated(before))
            self.residual = nn.Sequential(
                *[conv(before, inner, 1, stride), *activated(inner), conv(inner, inner, 3)],
                *[*activated(inner), conv(inner, after, 1)],
            )
            self.projection = conv(before, after, 1, stride) if before != after else None

        def forward(self, x: Any) -> Any:
            first = self.first(x)
            return self.residual(first) + (self.projection(first) if self.projection else x)

    is_post = block == "postact"
    widths = [16, *(width * (1 if is_post else 4) for width in (16, 32, 64) for _ in range(n))]
    units = [
        (Postact if is_post else Bottleneck)(before, after, 1 + (index in (n, 2 * n)))
        for index, (before, after) in enumerate(itertools.pairwise(widths))
    ]
    body = [*activated(16), *units] if is_post else [*units, *activated(widths[-1])]
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(widths[-1], 10)
    return nn.Sequential(conv(3, 16, 3), *body, *head)


def _torch_inception() -> Any:
    import torchvision

    return torchvision.models.inception_v3(num_classes=10, init_weights=False)


def torch_steps(
    build: Callable[[], Any],
    size: int,
    batch_size: int,
    training: bool,
    compiled: bool = False,
    bfloat16: bool = False,
) -> Steps:
    import torch

    model = build().to(memory_format=torch.channels_last).train(training)
    forward = torch.compile(model) if compiled else model
    images = torch.randn(batch_size, 3, size, size).to(memory_format=torch.channels_last)
    labels = torch.arange(batch_size) % 10
    optimizer = torch.optim.SGD(model.parameters(), 0.01, 0.9, weight_decay=2e-4)
    while True:
        with torch.inference_mode(not training), torch.autocast("cpu", enabled=bfloat16):
            outputs = forward(images)
        if training:
            heads = zip(
                (1, 0.4), outputs if isinstance(outputs, tuple) else [outputs], strict=False
            )
            optimizer.zero_grad()
            losses = [w * torch.nn.functional.cross_entropy(head, labels) for w, head in heads]
            torch.stack(losses).sum().backward()
            optimizer.step()
        yield


torch_resnet = partial(torch_steps, _torch_resnet, 32, 128, training=True)

CONTENDERS: dict[str, Callable[[], Steps]] = {
    "resnet": partial(our_training, {}),
    "resnet_without_input": partial(our_training, {}, with_input=False),
    "resnet_half_batch": partial(our_training, {"train_batch_size": 64}),
    "resnet_report": our_report,
    "original_resnet": original_resnet,
    "torch_resnet": torch_resnet,
    "torch_compiled": partial(torch_resnet, compiled=True),
    "resnet_bfloat16": partial(our_training, {"precision": "bfloat16"}),
    "torch_bfloat16": partial(torch_resnet, bfloat16=True),
    "torch_compiled_bfloat16": partial(torch_resnet, compiled=True, bfloat16=True),
    "postact": partial(our_training, {"recipe": "he2015", "num_residual_blocks": 3}),
    "torch_postact": partial(
        torch_steps, partial(_torch_papers_resnet, "postact", 3), 32, 128, True
    ),
    "bottleneck": partial(our_training, {"block": "bottleneck", "num_residual_blocks": 3}),
    "torch_bottleneck": partial(
        torch_steps, partial(_torch_papers_resnet, "bottleneck", 3), 32, 128, True
    ),
    "resnet_eval": partial(our_evaluation, "resnet", "original", 32, 125),
    "torch_resnet_eval": partial(torch_steps, _torch_resnet, 32, 125, training=False),
    "inception": partial(our_training, INCEPTION),
    "torch_inception": partial(torch_steps, _torch_inception, 299, INCEPTION_BATCH, training=True),
    "inception_eval": partial(our_evaluation, "inception_v3", "slim", 299, INCEPTION_BATCH),
    "torch_inception_eval": partial(
        torch_steps, _torch_inception, 299, INCEPTION_BATCH, training=False
    ),
    "fast": partial(our_training, FAST),
    "fast_bfloat16": partial(our_training, FAST | {"precision": "bfloat16"}),
    "matmul_of_fast_step": matmul_of_fast_step,
}


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        steps = CONTENDERS[sys.argv[1]]()
        for count in map(int, sys.stdin):
            started = time.perf_counter()
            for _ in range(count):
                next(steps)
            print((time.perf_counter() - started) / count, flush=True)
    os._exit(0)  # The generator's graph is still open, and nothing else is left to clean up.


if __name__ == "__main__":
    main()
