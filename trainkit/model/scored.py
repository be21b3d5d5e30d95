"""The labelled images that a model is scored on, with its own numbers for their classes."""

import dataclasses
from typing import NamedTuple

import numpy as np

from hyper_parameters import Settings
from trainkit.console import listing, note
from trainkit.data import folder, sources
from trainkit.data.dataset import Images
from trainkit.errors import UserError
from trainkit.model import foreign, loading
from trainkit.model.classifier import with_data_of
from trainkit.runs.checkpoint import Checkpoint
from trainkit.settings import why_unused


class Scored(NamedTuple):
    images: Images
    labels: np.ndarray
    class_names: tuple[str, ...]
    split: str
    title: str
    short_title: str


def images_to_score(settings: Settings, checkpoint: Checkpoint) -> Scored:
    model, stored_dir = checkpoint.description, checkpoint.private.data_dir
    trained_on = model.settings.get("dataset", "cifar10" if model.input_size == 32 else "folder")
    dataset = settings.dataset if "dataset" in settings.given else trained_on
    settings = dataclasses.replace(settings, dataset=dataset, image_size=model.input_size)
    if dataset == trained_on:
        settings = with_data_of(checkpoint, settings)

    if "data_dir" in settings.given:
        if reason := why_unused(settings, "data_dir"):
            raise UserError(f"--data_dir is not used: {reason}. For photos, add --dataset=folder.")
    elif dataset == "folder" and not (model.split and stored_dir):
        raise UserError("Give --data_dir: the photos to score, with one folder for each class.")
    elif dataset == "folder" and settings.data_dir != stored_dir:
        raise UserError(f"The run's photos are not in {stored_dir}. Give --data_dir.")
    if dataset == "folder":
        loading.note_unknown_photos(checkpoint)
    elif model.input_size != 32:
        raise UserError(f"This model takes photos of {model.input_size} px. Use --dataset=folder.")

    # The other parts are as the run had them, with its subset and its random labels.
    own = checkpoint.settings if dataset == trained_on and settings.split != "test" else {}
    parts = {k: own.get(k, 0) for k in ("validation_size", "train_size", "random_labels", "seed")}
    data = sources.load(
        dataclasses.replace(settings, **parts), checkpoint.seen(), scoring=settings.split == "test"
    )
    before = checkpoint.private.photos
    if before and data.photos and (change := folder.describe_change(before, data.photos)):
        note(f"These are not the photos and labels that the run had: {change}.")
    split = settings.split
    if split not in data.parts and (split != "test" or "split" in settings.given):
        raise UserError(f"There is no {split} part in {data.title}, only {listing(data.parts)}.")
    split = split if split in data.parts else next(iter(data.parts))
    images, names = data.parts[split], model.class_names
    if names == foreign.placeholder_names(len(data.class_names)) and set(names) != set(
        data.class_names
    ):
        names = data.class_names
        note(f"Taking the model's unnamed classes to be, in this order: {listing(names, 10)}.")
    numbers = {name: number for number, name in enumerate(names)}
    if unknown := [name for name in data.class_names if name not in numbers]:
        raise UserError(
            f"The data has the class {unknown[0]}, which the model does not know. "
            "Give the --dataset and --data_dir that it was trained for."
        )
    labels = np.array([numbers[name] for name in data.class_names])[images.labels]
    return Scored(images, labels, names, split, data.title, data.short_title)


def training_photos(settings: Settings, checkpoint: Checkpoint) -> Scored | None:
    """With the labels that they have now. None if the data in use is not the run's own."""
    trained_on = set(checkpoint.description.split.get("train", ()))
    if not trained_on or checkpoint.settings.get("dataset") != "folder":
        return None
    place, size = with_data_of(checkpoint, settings).data_dir, checkpoint.description.input_size
    try:
        data = folder.examine(place, size, checkpoint.seen()).dataset
    except UserError:  # It can be scored, but is nothing to train on.
        data = None
    if not data or trained_on.isdisjoint(data.photos.get("train", {}).values()):
        note(f"No labels are judged, because training would not find the run's photos in {place}.")
        return None
    labels = data.train.labels
    return Scored(data.train, labels, data.class_names, "train", data.title, data.short_title)
