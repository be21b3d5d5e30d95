"""Each export of a run: its size, its error on all test images, and its time for one image.

Then the time of one `predict`, beside a bare import of TensorFlow.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import product
from PIL import Image

from trainkit.model.classifier import load_for_use
from trainkit.model.formats import FORMATS, Runner
from trainkit.model.scored import images_to_score
from trainkit.settings import for_use


def seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def runner(kind: str, path: Path) -> Runner:
    if kind != "tflite":
        return FORMATS[kind].open(path)
    from ai_edge_litert.interpreter import Interpreter

    serve = Interpreter(str(path), num_threads=2).get_signature_runner()
    return lambda images: serve(images=images)["probabilities"]


def exports(flags: dict[str, str], scratch: Path) -> None:
    settings = for_use("eval", flags, {})
    data = images_to_score(settings, load_for_use(settings))
    images = data.images.plain(np.arange(len(data.labels)))
    for kind, form in FORMATS.items():
        for quantize in ["--noquantize", "--quantize"][: 1 + form.can_quantize]:
            path = scratch / f"{kind}{quantize}"
            named = (f"--{name}={value}" for name, value in flags.items())
            product.run("export", *named, f"--format={kind}", quantize, f"--output={path}")
            size = sum(file.stat().st_size for file in [path, *path.rglob("*")] if file.is_file())
            run = runner(kind, path)
            error = np.mean([run(image[None]).argmax() for image in images] != data.labels)
            latency = statistics.median(seconds(partial(run, x[None])) for x in images[:100])
            print(f"{kind} {quantize}: {size / 1e6:.2f} MB, {error:.2%}, {1000 * latency:.1f} ms")


def start(scratch: Path, rounds: int = 10) -> None:
    Image.new("RGB", (640, 480)).save(photo := scratch / "photo.jpg")
    ours = partial(product.run, "predict", "--test_ckpt_path=pretrained:cifar10", str(photo))
    bare = partial(subprocess.run, [sys.executable, "-c", "import tensorflow"], capture_output=True)
    times = np.array([(seconds(ours), seconds(bare)) for _ in range(rounds)])
    low, middle, high = np.percentile(times[:, 0] / times[:, 1], [0, 50, 100])
    print(
        f"predict: {np.median(times[:, 0]):.1f} s, {middle:.2f} imports ({low:.2f} to {high:.2f})"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--test_ckpt_path", default="pretrained:cifar10")
    parser.add_argument("--data_dir", default=argparse.SUPPRESS)
    with tempfile.TemporaryDirectory() as folder:
        exports(vars(parser.parse_args()), Path(folder))
        start(Path(folder))
