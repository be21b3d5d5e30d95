"""What training says before it starts, and after it ends."""

import math
import shlex
from pathlib import Path

from cifar10_app.plan import Plan
from trainkit.console import note, printable
from trainkit.distribute import Cluster
from trainkit.runtime import compute_dtype, tf

_FEW_PHOTOS_A_CLASS = 1000


def announce(plan: Plan, cluster: Cluster) -> None:
    settings, dataset = plan.settings, plan.dataset
    parameters = sum(math.prod(variable.shape) for variable in tf.trainable_variables())
    frozen = " to train" if settings.recipe == "finetune" else ""
    note(
        f"Training {plan.architecture.title}, {parameters:,} parameters{frozen}, "
        f"as {settings.version}.\n"
        f"Data: {dataset.title}, {len(dataset.class_names):,} classes, "
        f"{len(dataset.train.labels):,} training and "
        f"{len(dataset.validation.labels):,} {dataset.validation_name} images.\n"
        f"{plan.schedule.steps:,} steps of {settings.train_batch_size} images, "
        f"in {compute_dtype(settings.precision).name}, on {cluster.describe()}."
    )
    if changed := [f"{name}={value}" for name, value in settings.overrides.items()]:
        note(f"Set by the recipe, model and data: {', '.join(changed)}.")
    if plan.description["continues"]:
        note(f"Continuing from {plan.description['continues']}, at step {plan.steps.start:,}.")
    few = len(dataset.train.labels) < _FEW_PHOTOS_A_CLASS * len(dataset.class_names)
    if dataset.photos and few and not settings.init_from:
        note(
            "With so few photos, --recipe=finetune is far more accurate than training from scratch."
        )


def already_finished(plan: Plan) -> None:
    source, settings = plan.description["continues"], plan.settings
    if settings.epochs or settings.schedule == "linear":
        way_on = (
            "Its schedule depends on its length, so --train_steps cannot extend it. To train on, "
            f"use {shlex.quote(f'--init_from={source}')} with a new --version."
        )
    else:
        way_on = f"To extend it, give a --train_steps above {plan.steps.start}."
    print(printable(f"This run is finished: {source} has had {plan.steps.start:,} steps. {way_on}"))


def conclude(plan: Plan, error: float, checkpoint: Path) -> None:
    dataset = plan.dataset
    lines = (
        f"Final {dataset.validation_name} error: {error:.2%} "
        f"({len(dataset.validation.labels):,} images, {dataset.title})",
        f"Checkpoint: {checkpoint}",
        f"See the curves: tensorboard --logdir {shlex.quote(str(checkpoint.parent))}",
    )
    print("\n".join(map(printable, lines)))
