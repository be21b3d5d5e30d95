"""--recipe=finetune beside a linear probe of the same weights in timm, on the same photos.

Each folder needs train/, and test/ or val/. The contenders take turns, in processes of their own.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import product


def probe(photos: Path, model_name: str) -> float:
    """The usual way: timm's own transform and last features, and a logistic regression."""
    import timm
    import torch
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler
    from torchvision.datasets import ImageFolder

    model = timm.create_model(model_name, pretrained=True, num_classes=0).eval()
    model = model.to(memory_format=torch.channels_last)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))

    def features(part: str) -> tuple[object, list[int]]:
        images = ImageFolder(photos / part, transform, is_valid_file=os.path.isfile)
        with torch.inference_mode():
            rows = [model(batch) for batch, _ in torch.utils.data.DataLoader(images, 16)]
        return torch.cat(rows).numpy(), images.targets

    head = make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000))
    head.fit(*features("train"))
    return float(1 - head.score(*features("test" if (photos / "test").is_dir() else "val")))


def ours(photos: Path, version: str, *flags: str) -> tuple[float, str]:
    started = time.monotonic()
    product.run("--recipe=finetune", f"--data_dir={photos}", f"--version={version}", *flags)
    seconds = time.monotonic() - started
    scores = json.loads(product.run("eval", "--json", f"--version={version}").output)
    return seconds, f"{scores['top1_error']:.2%} of {scores['images']}, loss {scores['loss']:.3f}"


def theirs(photos: Path, model_name: str) -> tuple[float, str]:
    started = time.monotonic()
    command = [sys.executable, SCRIPT, str(photos), f"--probe={model_name}"]
    error = float(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    return time.monotonic() - started, f"{error:.2%}"


def compare(photos: Path, rounds: int, unfreeze_from: list[str]) -> None:
    results: dict[str, list[tuple[float, str]]] = {}
    for _ in range(rounds):
        with tempfile.TemporaryDirectory() as scratch:
            os.chdir(scratch)
            os.environ["XDG_CACHE_HOME"] = scratch  # On Linux, this empties the feature cache.
            turn = {
                "ours": ours(photos, "first"),
                "timm's probe": theirs(photos, "inception_v3.tv_in1k"),
                "ours again, from the cache": ours(photos, "second"),
            }
            for name in unfreeze_from:
                turn[f"--unfreeze_from={name}"] = ours(photos, name, f"--unfreeze_from={name}")
        for name, result in turn.items():
            results.setdefault(name, []).append(result)
    for name, each in results.items():
        seconds = statistics.median(seconds for seconds, _ in each)
        print(f"{photos.name}, {name}: {each[0][1]}, in {seconds:.0f} s", flush=True)


SCRIPT = str(Path(__file__).absolute())

if __name__ == "__main__":
    from huggingface_hub.constants import HF_HOME

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=lambda path: Path(path).absolute())
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--unfreeze_from", nargs="*", default=[])
    parser.add_argument("--probe", help="Only print the error of this timm model's probe.")
    options, os.environ["HF_HOME"] = parser.parse_args(), HF_HOME
    for folder in options.folders:
        if options.probe:
            print(probe(folder, options.probe))
        else:
            compare(folder, options.rounds, options.unfreeze_from)
