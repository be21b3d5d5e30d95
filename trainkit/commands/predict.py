"""The predict command."""

import dataclasses
import itertools
import json
import os
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from hyper_parameters import Settings
from trainkit import metrics, plots
from trainkit.console import note
from trainkit.data import images, levels, tree
from trainkit.data.batches import prefetched
from trainkit.errors import UserError
from trainkit.files import write_atomically
from trainkit.model import heat
from trainkit.model.classifier import Classifier, load_for_use, open_for_use

Decoded = tuple[Path, np.ndarray] | UserError


class Prediction(NamedTuple):
    path: str
    label: str
    probability: float


def predict(settings: Settings, paths: Sequence[str]) -> Iterator[Prediction]:
    """--top_k answers an image, as they come. If a file was unreadable, it ends in a UserError."""
    checkpoint = load_for_use(settings)
    if not any(os.path.lexists(path) for path in paths):
        raise UserError(f"{paths[0]} does not exist. Name the images or folders to classify.")
    return _classify(open_for_use(checkpoint, settings), _files(paths), settings)


def _files(paths: Sequence[str]) -> Iterator[Path | UserError]:
    for path in map(Path, paths):
        files = tree.find_images(path) if os.path.isdir(path) else iter([path])
        yield next(files, UserError(f"{path}: it holds no images."))
        yield from files


def _decode(fit: images.Fit, file: Path | UserError) -> Decoded:
    if isinstance(file, UserError):
        return file
    try:
        return file, fit.plain(file)
    except UserError as error:
        return error


class _Pictures:
    def __init__(self, classifier: Classifier, folder: Path) -> None:
        self.folder, self.count = folder.expanduser(), 0
        self.folder.mkdir(parents=True, exist_ok=True)
        numbers = (path.name.partition("_")[0] for path in self.folder.glob("*.heat.png"))
        self._taken = max((int(number) for number in numbers if number.isdecimal()), default=0)
        self._maps, self._names = heat.HeatMaps(classifier), classifier.description.class_names
        fit = classifier.description.fit()
        self._fit = dataclasses.replace(fit, size=heat.SIZE, levels_said=set(levels.ALL))

    def draw(self, path: Path, image: np.ndarray, answer: np.ndarray) -> None:
        self.count += 1  # Files in different folders may have one name.
        said = f"{self._names[answer.argmax()]} ({answer.max():.0%})"
        picture = plots.heat_map(self._fit.plain(path), self._maps.of(image), path.name, said)
        name = f"{self._taken + self.count:04}_{path.stem[:50]}.heat.png"
        write_atomically(self.folder / name, picture)


def _classify(
    classifier: Classifier, files: Iterator[Path | UserError], settings: Settings
) -> Iterator[Prediction]:
    net, problems = classifier.description, 0
    chunks = iter(lambda: list(itertools.islice(files, settings.test_batch_size)), [])
    with classifier:
        pictures = _Pictures(classifier, Path(settings.output)) if settings.output else None
        for chunk in prefetched(partial(images.in_parallel, partial(_decode, net.fit())), chunks):
            for problem in (item for item in chunk if isinstance(item, UserError)):
                note(f"Cannot read {problem}")
                problems += 1
            if not (readable := [item for item in chunk if isinstance(item, tuple)]):
                continue
            paths, pixels = zip(*readable, strict=True)
            probabilities = metrics.softmax(classifier.logits(np.stack(pixels)))
            for path, image, answer in zip(paths, pixels, probabilities, strict=True):
                if pictures:
                    pictures.draw(path, image, answer)
                for k in np.argsort(-answer, kind="stable")[: settings.top_k]:
                    yield Prediction(str(path), net.class_names[k], round(float(answer[k]), 6))
    if pictures:
        note(f"Wrote {pictures.count:,} heat map(s) to {pictures.folder}.")
    if problems:
        raise UserError(f"{problems:,} of the inputs could not be classified. See above.")


def json_lines(rows: Iterable[Prediction]) -> Iterator[str]:
    """The list is closed even if a file was unreadable."""
    line, problem = "[", None
    try:
        for row in rows:
            yield line + "," * (line != "[")
            line = "  " + json.dumps(row._asdict())
    except UserError as error:
        problem = error
    yield from (line, "]")
    if problem:
        raise problem
