"""The table of datasets."""

import dataclasses
import hashlib
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from cifar10_input import ImagesInMemory
from hyper_parameters import Settings, UserError
from trainkit.data import cifar, folder, shapes
from trainkit.data.cifar import LabelledImages
from trainkit.data.dataset import Dataset


def _in_memory(
    title: str,
    class_names: tuple[str, ...],
    train: LabelledImages,
    test: LabelledImages,
    settings: Settings,
) -> Dataset:
    digest = hashlib.sha256()
    for array in (*train, *test):
        digest.update(array.data)
    images, labels = train
    kept = len(labels) - settings.validation_size
    if kept < 1:
        raise UserError(
            f"--validation_size={settings.validation_size} leaves none of the {len(labels):,} "
            "training images."
        )
    test_set = ImagesInMemory(*test)
    reflect = settings.augmentation == "alternating"
    return Dataset(
        title=title,
        class_names=class_names,
        train=ImagesInMemory(images[:kept], labels[:kept], settings.padding_size, reflect),
        validation=ImagesInMemory(images[kept:], labels[kept:]) if kept < len(labels) else test_set,
        test=test_set,
        validation_name="validation" if kept < len(labels) else "test",
        fingerprint=digest.hexdigest()[:16],
    )


def _cifar(which: cifar.Cifar, settings: Settings, earlier: folder.StoredSplit) -> Dataset:
    return _in_memory(
        which.title, which.class_names, *cifar.read(which, settings.data_dir), settings
    )


def _shapes(settings: Settings, earlier: folder.StoredSplit) -> Dataset:
    train, test = shapes.generate(6000, seed=0), shapes.generate(1000, seed=1)
    return _in_memory("synthetic shapes", shapes.CLASS_NAMES, train, test, settings)


def _folder(settings: Settings, earlier: folder.StoredSplit) -> Dataset:
    return folder.load(settings.data_dir, settings.image_size, earlier)


DATASETS: dict[str, Callable[[Settings, folder.StoredSplit], Dataset]] = {
    "cifar10": partial(_cifar, cifar.CIFAR10),
    "cifar100": partial(_cifar, cifar.CIFAR100),
    "shapes": _shapes,
    "folder": _folder,
}


def load(settings: Settings, earlier_split: folder.StoredSplit | None = None) -> Dataset:
    return DATASETS[settings.dataset](settings, earlier_split or {})


def with_data_of_run(settings: Settings, description: dict[str, str]) -> Settings:
    """Points the settings at the data that a run used, unless the user has named another place."""
    stored = description.get("data_dir")
    if "data_dir" in settings.given or not stored or not Path(stored).exists():
        return settings
    return dataclasses.replace(settings, data_dir=stored)


def relabel(labels: np.ndarray, names: tuple[str, ...], model_names: tuple[str, ...]) -> np.ndarray:
    """Numbers the labels as the model numbers its classes."""
    if unknown := [name for name in names if name not in model_names]:
        raise UserError(
            f"The data has the class {unknown[0]}, which the model does not know. "
            "Give the --dataset and --data_dir that it was trained for."
        )
    return np.array([model_names.index(name) for name in names])[labels]
