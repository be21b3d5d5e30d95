"""The predict command."""

import csv
import itertools
import json
import sys
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from cifar10_app import restore
from cifar10_app.classifier import Classifier, open_classifier
from cifar10_app.models import Architecture
from hyper_parameters import Settings, UserError
from trainkit import metrics
from trainkit.console import note, printable
from trainkit.data import images
from trainkit.data.batches import prefetched

Row = dict[str, Any]
Decoded = tuple[Path, np.ndarray] | UserError


def predict(settings: Settings, paths: Sequence[str]) -> None:
    restored = restore.load_for_use(settings)
    if not any(Path(path).exists() for path in paths):
        raise UserError(f"{paths[0]} does not exist. Name the images or folders to classify.")
    problems: list[UserError] = []
    with open_classifier(restored, settings) as classifier:
        rows = _classify(classifier, _files(paths), settings, problems)
        (_print_json if settings.json else _print_csv)(rows)
    if problems:
        raise UserError(f"{len(problems):,} of the inputs could not be classified. See above.")


def _files(paths: Sequence[str]) -> Iterator[Path | UserError]:
    for path in map(Path, paths):
        if not path.is_dir():
            yield path
            continue
        found = False
        try:
            for file in images.find_images(path):
                found = True
                yield file
        except OSError as error:
            yield UserError(f"{error.filename}: {error.strerror}.")
        else:
            if not found:
                yield UserError(f"{path}: it holds no images.")


def _decode(net: Architecture, file: Path | UserError) -> Decoded:
    if isinstance(file, UserError):
        return file
    try:
        return file, images.centre_crop(file, net.input_size, net.crop_fraction)
    except UserError as error:
        return UserError(str(error))  # Without the traceback, which would keep pixels alive.


def _classify(
    classifier: Classifier,
    files: Iterator[Path | UserError],
    settings: Settings,
    problems: list[UserError],
) -> Iterator[Row]:
    """Yields --top_k rows an image, a batch at a time. Adds what it cannot read to `problems`."""
    net = classifier.architecture
    chunks = iter(lambda: list(itertools.islice(files, settings.test_batch_size)), [])
    for chunk in prefetched(partial(images.in_parallel, partial(_decode, net)), chunks):
        for problem in (item for item in chunk if isinstance(item, UserError)):
            note(f"Cannot read {problem}")
            problems.append(problem)
        if not (readable := [item for item in chunk if isinstance(item, tuple)]):
            continue
        paths, pixels = zip(*readable, strict=True)
        probabilities = metrics.softmax(classifier.logits(np.stack(pixels)))
        for path, answer in zip(paths, probabilities, strict=True):
            for label in np.argsort(-answer, kind="stable")[: settings.top_k]:
                probability = round(float(answer[label]), 6)
                yield {
                    "path": str(path),
                    "label": net.class_names[label],
                    "probability": probability,
                }


def _looks_like_formula(text: str) -> bool:
    return text.lstrip().startswith(("=", "+", "-", "@"))


def _print_csv(rows: Iterable[Row]) -> None:
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(["path", "label", "probability"])
    for row in rows:
        path, label = printable(row["path"]), printable(row["label"])
        # A spreadsheet would run these cells. With "./" the path still opens its file.
        path = "./" + path if _looks_like_formula(path) else path
        label = "'" + label if _looks_like_formula(label) else label
        writer.writerow([path, label, f"{row['probability']:.6f}"])


def _print_json(rows: Iterable[Row]) -> None:
    print("[", end="")
    for index, row in enumerate(rows):
        print("," * (index > 0) + "\n  " + json.dumps(row), end="")
    print("\n]")
