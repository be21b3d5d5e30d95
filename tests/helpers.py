import contextlib
import csv
import functools
import hashlib
import inspect
import io
import json
import os
import pickle
import re
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
from forking import Process
from PIL import Image

from trainkit.data import batches, shapes
from trainkit.runtime import tf

ROOT = Path(__file__).parent.parent
REFERENCE = ROOT / "tests/data/reference"
TINY = {
    "version": "a",
    "dataset": "shapes",
    "num_residual_blocks": 1,
    "width": 4,
    "train_steps": 6,
    "train_batch_size": 8,
    "validation_batch_size": 100,
    "report_freq": 4,
}
# TINY, for a model or a dataset that these flags do not suit.
NO_RESNET = {"num_residual_blocks": None, "width": None}
TOY = {"model": "toy:Toy", **NO_RESNET}
TWO_HEADS = TOY | {"model": "toy:TwoHeads"}
INCEPTION = {"model": "inception_v3", "depth_multiplier": 0.1, **NO_RESNET}
FAST = {"recipe": "fast", "width": 8, "precision": "float32"}


class Result(NamedTuple):
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    @property
    def rows(self):
        return list(csv.DictReader(io.StringIO(self.out)))


@contextlib.contextmanager
def working_in(folder):
    before = os.getcwd()
    os.chdir(folder)
    try:
        yield
    finally:
        os.chdir(before)


def arrays_of(location):
    """Every number in a checkpoint, through TensorFlow's own reader."""
    reader = tf.train.load_checkpoint(str(location))
    names = reader.get_variable_to_shape_map().keys() - {"description"}
    return {name: reader.get_tensor(name) for name in names}


def save_plainly(arrays, prefix, version=tf.train.SaverDef.V2):
    """Writes a checkpoint with the op that a TF1 script's Saver would run."""
    Path(prefix).parent.mkdir(exist_ok=True)
    save = tf.raw_ops.SaveV2 if version == tf.train.SaverDef.V2 else tf.raw_ops.SaveSlices
    keys = inspect.signature(save).parameters
    values = str(prefix), list(arrays), [""] * len(arrays), list(map(tf.constant, arrays.values()))
    save(**dict(zip(keys, values, strict=False)))


def as_the_original_saves(folder):
    kept = arrays_of(folder).items()
    return {name: value for name, value in kept if "moving_" not in name and "progress" not in name}


def events_of(folder):
    """{tag: [(step, value)]}, with nothing purged or sampled."""
    found = {}
    for path in sorted(Path(folder).glob("events.*")):
        for event in tf.train.summary_iterator(str(path)):
            for value in event.summary.value:
                found.setdefault(value.tag, []).append((event.step, value.simple_value))
    return found


def contents_of(folder):
    files = [path for path in Path(folder).rglob("*") if path.is_file() and path.name != ".lock"]
    return {str(path): hashlib.sha256(path.read_bytes()).hexdigest() for path in files}


def assert_same_run(first, second):
    np.testing.assert_equal(arrays_of(f"logs_{first}"), arrays_of(f"logs_{second}"))
    curves = [Path(f"logs_{name}/{name}_error.csv").read_text() for name in (first, second)]
    assert curves[0] == curves[1]
    assert events_of(f"logs_{first}") == events_of(f"logs_{second}")


def arguments(*words, **flags):
    return [*map(str, words), *(f"--{k}={v}" for k, v in flags.items() if v is not None)]


def keywords(flags):
    return {name: value for name, value in flags.items() if value is not None}


def start(*words, how=None, **flags):
    """Starts the real command in a process of its own."""
    return Process(ROOT / "cifar10_train.py", arguments(*words, **flags), ROOT, **how or {})


def finished(process, status=0):
    assert process.wait() == status and "Traceback" not in process.outputs[1], process.outputs[1]
    return Result(*process.outputs)


def run_python(code, *words, root=ROOT, status=0):
    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder, "script.py")
        script.write_text(code)
        return finished(Process(script, list(words or ["--not_ours"]), root), status)


def code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


def description_of(location):
    return json.loads(tf.train.load_checkpoint(str(location)).get_tensor("description"))


def settings_of(version):
    return json.loads(Path(f"logs_{version}/settings.json").read_text())


def in_file_order(rows_at):
    """A generate_augment_train_batch that takes the given images of each step, as they are."""

    def generate(self, data, labels, count):
        rows = rows_at(batches._STEP.get().number, count)
        return self.dataset.train.plain(rows), labels[rows]

    return generate


def ops_without_a_gpu_kernel(outputs):
    from tensorflow.python.framework.kernels import get_registered_kernels_for_op

    def fits(kernel, node):
        return kernel.device_type in ("GPU", "DEFAULT") and all(
            node.attr[rule.name].type in rule.allowed_values.list.type for rule in kernel.constraint
        )

    names = [output.op.name for output in outputs]
    kernels_of = functools.cache(get_registered_kernels_for_op)
    return {
        node.op
        for node in tf.graph_util.extract_sub_graph(outputs[0].graph.as_graph_def(), names).node
        if not any(fits(kernel, node) for kernel in kernels_of(node.op).kernel)
    }


def newest_step(folder):
    return max((int(p.stem.split("-")[1]) for p in Path(folder).glob("model.*.index")), default=-1)


def wait_for_checkpoint(process, folder, step):
    deadline = time.monotonic() + 150
    while newest_step(folder) < step:
        assert process.status is None, process.outputs
        assert time.monotonic() < deadline
        time.sleep(0.01)


def write_cifar_pickles(folder, names=None, key="labels", classes=10, count=20):
    """Random images in the official Python layout. Returns {file: (NHWC images, labels)}."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    random, written = np.random.default_rng(0), {}
    for name in names or [*(f"data_batch_{i}" for i in range(1, 6)), "test_batch"]:
        images = random.integers(0, 256, (count, 32, 32, 3), dtype=np.uint8)
        labels = random.integers(0, classes, count)
        planes = np.concatenate([images[..., c].reshape(count, -1) for c in range(3)], axis=1)
        (Path(folder) / name).write_bytes(pickle.dumps({"data": planes, key: labels.tolist()}, 2))
        written[name] = images, labels
    return written


def save_test_images(count):
    images, labels = shapes.generate(1000, seed=1)
    os.mkdir("testdata")
    for index in range(count):
        Image.fromarray(images[index]).save(f"testdata/{index:04}.png")
    return images[:count], labels[:count]


def probabilities_of(rows):
    by_name = {(row["path"], row["label"]): float(row["probability"]) for row in rows}
    paths = sorted({row["path"] for row in rows})
    return np.array([[by_name[path, name] for name in shapes.CLASS_NAMES] for path in paths])
