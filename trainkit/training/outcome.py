"""What training says before it starts, and returns when it ends."""

import dataclasses
import math
import shlex
from pathlib import Path

from hyper_parameters import RECIPES
from trainkit.console import note
from trainkit.data.dataset import Dataset
from trainkit.data.skipping import Skipping
from trainkit.metrics import Score, commonest_class, describe_count
from trainkit.runs.checkpoint import Checkpoint
from trainkit.runs.history import Row, closing_row, rows_of
from trainkit.runtime import tf
from trainkit.settings import trains_head_only, why_unused
from trainkit.training import schedules
from trainkit.training.cluster import Cluster
from trainkit.training.start import Start

_FEW_PHOTOS_A_CLASS = 1000


def announce(start: Start, cluster: Cluster, skipping: Skipping | None) -> None:
    settings, dataset, _, first, _ = start
    parameters = sum(math.prod(variable.shape) for variable in tf.trainable_variables())
    note(
        f"Training {first.description.network().title}, {parameters:,} parameters"
        f"{' to train' * settings.freeze_body}, as {settings.version}.\n"
        f"Data: {dataset.title}, {len(dataset.class_names):,} classes, "
        f"{len(dataset.train.labels):,} training and "
        f"{len(dataset.validation.labels):,} {dataset.validation_name} images"
        f"{', not augmented' * trains_head_only(settings)}.\n"
        f"{settings.train_steps:,} steps of {settings.train_batch_size} images, "
        f"in {cluster.arithmetic()}, on {cluster.describe()}."
    )
    weights = dataset.class_weights()
    if settings.balance_classes and weights.max() > 1.05 * weights.min():
        note(
            "The classes weigh alike, so an image counts "
            f"{weights.min():.2g} to {weights.max():.2g} times."
        )
    if skipping:
        taken = settings.train_batch_size
        note(
            f"Each step takes the {taken:,} least learnt of {skipping.offer_size(taken):,} images. "
            "The training error is that of those."
        )
    unused = [name for name in settings.from_tables if why_unused(settings, name)]
    moved = [name for name in settings.written_for if not why_unused(settings, name)]
    for heading, names in {
        "Set by the recipe, model and data": [n for n in settings.from_tables if n not in unused],
        "Kept from the checkpoint, in place of the defaults": settings.from_checkpoint,
        "Moved in proportion to the epochs": moved,
    }.items():
        if names:
            note(f"{heading}: {', '.join(f'{n}={getattr(settings, n)}' for n in names)}.")
    for name in (name for name in unused if name in RECIPES[settings.recipe]):
        note(f"The recipe's {name} is not used: {why_unused(settings, name)}.")
    if first.source:
        steps = settings.train_steps
        note(f"Continuing from {first.source}, at step {first.next_step:,} of {steps:,}.")
    few = len(dataset.train.labels) < _FEW_PHOTOS_A_CLASS * len(dataset.class_names)
    if dataset.photos and few and not settings.init_from:
        note("With so few photos, --recipe=finetune is far more accurate than this.")


@dataclasses.dataclass(frozen=True)
class Result:
    checkpoint: str
    error: float | None  # On every validation image. None if the run was stopped before that.
    history: list[Row]  # The rows of the CSV.
    lines: list[str] = dataclasses.field(repr=False)  # What the command prints.


def _beside_guessing(score: Score, dataset: Dataset) -> list[str]:
    if not dataset.photos:
        return []
    label, error = commonest_class(dataset.validation.labels)
    return [
        f"Balanced error: {score.balanced_error:.2%} (the mean over the classes)",
        f"Always guessing the commonest class: {error:.2%} error ({dataset.class_names[label]})",
    ]


def result(start: Start, last: Checkpoint, score: Score | None, cluster: Cluster) -> Result:
    """There is no `score` if the run had finished before this command."""
    history, dataset = rows_of(last.state), start.dataset
    error = row.validation_error if (row := closing_row(last.state)) else None
    if score:
        count = len(dataset.validation.labels)
        lines = [
            f"Final {dataset.validation_name} error: {error:.2%} "
            f"({count:,} images, {dataset.title})",
            f"That is {describe_count(round(score.error * count), count)}.",
            *_beside_guessing(score, dataset),
            f"Checkpoint: {last.source}",
            f"See the curves: tensorboard --logdir {shlex.quote(str(Path(last.source).parent))}",
        ]
        return Result(last.source, error, history, lines if cluster.is_chief else [])
    way_on = f"To extend it, give a --train_steps above {last.next_step}."
    if schedules.depends_on_length(start.settings):
        way_on = (
            "Its schedule depends on its length, so --train_steps cannot extend it. To train on, "
            f"use {shlex.quote(f'--init_from={last.source}')} with a new --version."
        )
    finished = f"This run is finished: {last.source} has had {last.next_step:,} steps. {way_on}"
    return Result(last.source, error, history, [finished])
