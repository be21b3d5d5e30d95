"""The table of datasets. Training and eval both open theirs through it."""

import dataclasses
import hashlib
from collections.abc import Callable, Mapping
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from hyper_parameters import FLAGS, Settings
from trainkit.console import note
from trainkit.data import cifar, folder, shapes, tree
from trainkit.data.cifar import LabelledImages
from trainkit.data.dataset import Dataset, InMemory, Seen
from trainkit.errors import UserError

_OWN_FILES = (".zip", ".npz", ".csv", ".tsv")


def _in_memory(
    title: str, names: tuple[str, ...], train: LabelledImages, test: LabelledImages, held_out: int
) -> Dataset:
    digest = hashlib.sha256()
    for array in (*train, *test):
        digest.update(array.data)
    images, labels = train
    if (kept := len(labels) - held_out) < 1:
        raise UserError(
            f"--validation_size={held_out} leaves none of the {len(labels):,} training images."
        )
    parts = {"train": InMemory(images[:kept], labels[:kept]), "test": InMemory(*test)}
    if held_out:
        parts["validation"] = InMemory(images[kept:], labels[kept:])
    return Dataset(title, names, parts, digest.hexdigest()[:16])


def _cifar(which: cifar.Cifar, settings: Settings, seen: Seen, scoring: bool) -> Dataset:
    train, test = cifar.read(which, settings.data_dir)
    return _in_memory(which.title, which.class_names, train, test, settings.validation_size)


@cache  # Drawing them takes a second, which a sweep would pay for each run.
def _drawn_shapes() -> tuple[LabelledImages, LabelledImages]:
    return shapes.generate(6000, seed=0), shapes.generate(1000, seed=1)


def _shapes(settings: Settings, seen: Seen, scoring: bool) -> Dataset:
    train, test = _drawn_shapes()
    return _in_memory("synthetic shapes", shapes.CLASS_NAMES, train, test, settings.validation_size)


def _folder(settings: Settings, seen: Seen, scoring: bool) -> Dataset:
    read = folder.load_for_scoring if scoring else folder.load
    return read(settings.data_dir, settings.image_size, seen)


DATASETS: dict[str, Callable[[Settings, Seen, bool], Dataset]] = {
    "cifar10": partial(_cifar, cifar.CIFAR10),
    "cifar100": partial(_cifar, cifar.CIFAR100),
    "shapes": _shapes,
    "folder": _folder,
}


def load(settings: Settings, seen: Seen, *, scoring: bool = False) -> Dataset:
    """`seen` comes from the weights in use. For `scoring`, one part may be all that is read."""
    dataset = DATASETS[settings.dataset](settings, seen, scoring)
    if scoring or not (settings.train_size or settings.random_labels):
        return dataset
    rows = _stratified(dataset.train.labels, settings.train_size or len(dataset.train.labels))
    labels, random = dataset.train.labels[rows], np.random.default_rng([settings.seed, 99])
    chosen = random.permutation(len(rows))[: round(settings.random_labels * len(rows))]
    labels[chosen] = random.integers(len(dataset.class_names), size=len(chosen))
    if settings.random_labels:
        changed = np.count_nonzero(labels != dataset.train.labels[rows])
        note(f"{len(chosen):,} training labels are drawn at random. {changed:,} of them are wrong.")
    return dataclasses.replace(
        dataset, parts={**dataset.parts, "train": dataset.train.subset(rows, labels)}
    )


def _stratified(labels: np.ndarray, size: int) -> np.ndarray:
    """The same for every seed, with each class's share. A larger one contains a smaller one."""
    classes = np.unique(labels)
    if not len(classes) <= size <= len(labels):
        raise UserError(
            f"--train_size must be between {len(classes):,}, for one image of each class, and the "
            f"{len(labels):,} training images that there are."
        )
    turns = np.zeros(len(labels))
    for label in classes:
        count = np.count_nonzero(labels == label)
        turns[labels == label] = np.random.default_rng(int(label)).permutation(count) / count
    return np.sort(np.argsort(turns, kind="stable")[:size])


def with_kind(flags: Mapping[str, Any]) -> Mapping[str, Any]:
    """Adds the --dataset that --data_dir shows, if only the place was given."""
    if "dataset" in flags or not isinstance(place := flags.get("data_dir"), str | Path):
        return flags
    root, default = Path(place).expanduser(), FLAGS.declared["dataset"].default
    held = [name for name in ("cifar10", "cifar100") if cifar.find(cifar.BY_NAME[name], root)]
    if held:
        return flags if default in held else {**flags, "dataset": held[0]}
    is_own = root.suffix.lower() in _OWN_FILES
    if root.is_dir():
        is_own = any(
            tree.is_image(p) or p.suffix.lower() in _OWN_FILES for p in tree.walk(root, [])
        )
    return {**flags, "dataset": "folder"} if is_own else flags
