"""The eval command."""

import dataclasses
import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cifar10_app import datasets, restore
from cifar10_app.classifier import open_classifier
from hyper_parameters import Settings, UserError
from trainkit import metrics, plots
from trainkit.console import note, printable, progress
from trainkit.data import folder
from trainkit.data.batches import prefetched
from trainkit.data.dataset import Images, index_batches
from trainkit.files import write_atomically

MISTAKES_SHOWN = 24


class ScoredImages(NamedTuple):
    images: Images
    labels: np.ndarray  # As the model numbers its classes.
    split: str
    title: str


def evaluate(settings: Settings) -> None:
    restored = restore.load_for_use(settings)
    data = _images_to_score(settings, restored)
    if settings.output:
        Path(settings.output).mkdir(parents=True, exist_ok=True)
    with open_classifier(restored, settings) as classifier:
        answer = classifier.logits_with_tta if settings.tta else classifier.logits
        batches = index_batches(np.arange(len(data.labels)), settings.test_batch_size)
        loaded = progress(
            prefetched(data.images.plain, batches), total=len(batches), unit=" batches"
        )
        logits = np.concatenate([answer(batch) for batch in loaded])

    scores = _scores(logits, data, restored, settings)
    heading = f"{restored.architecture.title} on {data.title}"
    print(json.dumps(scores, indent=2) if settings.json else _table(scores, heading))
    if settings.output:
        _draw(Path(settings.output), logits, data, restored.architecture.class_names, heading)


def _images_to_score(settings: Settings, restored: restore.Restored) -> ScoredImages:
    net, description = restored.architecture, restored.description
    default = "cifar10" if net.input_size == 32 else "folder"
    trained_on = description.get("settings", {}).get("dataset", default)
    settings = dataclasses.replace(settings, dataset=settings.given.get("dataset", trained_on))
    if settings.dataset == trained_on:
        settings = datasets.with_data_of_run(settings, description)

    if settings.dataset == "folder":
        if not description.get("photos") and "data_dir" not in settings.given:
            raise UserError("Give --data_dir: the photos to score, with one folder for each class.")
        if "data_dir" not in settings.given and settings.data_dir != description.get("data_dir"):
            raise UserError(
                f"The run's photos are not in {description['data_dir']}. Give --data_dir."
            )
        photos, split = folder.load_for_scoring(
            settings.data_dir,
            net.class_names,
            net.input_size,
            net.crop_fraction,
            description.get("photos", {}),
        )
        return ScoredImages(photos, photos.labels, split, f"the photos in {settings.data_dir}")

    if reason := "data_dir" in settings.given and settings.why_unused("data_dir"):
        raise UserError(f"--data_dir is not used: {reason}. For photos, add --dataset=folder.")
    if net.input_size != 32:
        raise UserError(f"This model takes photos of {net.input_size} px. Use --dataset=folder.")
    data = datasets.load(dataclasses.replace(settings, validation_size=0))
    labels = datasets.relabel(data.test.labels, data.class_names, net.class_names)
    return ScoredImages(data.test, labels, "test", data.title)


def _scores(
    logits: np.ndarray, data: ScoredImages, restored: restore.Restored, settings: Settings
) -> dict[str, Any]:
    wrong, names = metrics.mistakes(logits, data.labels), restored.architecture.class_names
    checkpoint = restored.checkpoint
    return {
        "top1_error": float(wrong.mean()),
        "top5_error": float(metrics.mistakes(logits, data.labels, 5).mean()),
        "loss": metrics.cross_entropy(logits, data.labels),
        "images": len(wrong),
        "per_class_error": {
            names[label]: float(wrong[data.labels == label].mean())
            for label in np.unique(data.labels)
        },
        "split": data.split,
        "checkpoint": checkpoint.source,
        "step": checkpoint.next_step - 1 if checkpoint.next_step else None,
        "settings": {
            **restored.description.get("settings", {}),
            **restored.architecture.settings(),
            "tta": settings.tta,
            "batch_statistics": settings.batch_statistics,
        },
    }


def _table(scores: dict[str, Any], heading: str) -> str:
    ways = [f", with --{name}" for name in ("tta", "batch_statistics") if scores["settings"][name]]
    per_class = {printable(name): error for name, error in scores["per_class_error"].items()}
    width = max(12, *map(len, per_class))
    return "\n".join(
        [
            printable(f"{heading}: {scores['images']:,} images ({scores['split']}){''.join(ways)}"),
            printable(f"Checkpoint: {scores['checkpoint']}"),
            "",
            f"{'top-1 error':{width}} {scores['top1_error']:8.2%}",
            f"{'top-5 error':{width}} {scores['top5_error']:8.2%}",
            f"{'loss':{width}} {scores['loss']:8.4f}",
            "",
            f"{'class':{width}} {'error':>8}",
            *(f"{name:{width}} {error:8.2%}" for name, error in per_class.items()),
        ]
    )


def _draw(
    output: Path, logits: np.ndarray, data: ScoredImages, names: tuple[str, ...], heading: str
) -> None:
    predicted, confidence = logits.argmax(axis=1), metrics.log_softmax(logits).max(axis=1)
    wrong = np.flatnonzero(metrics.mistakes(logits, data.labels))
    shown = np.union1d(data.labels, predicted)
    counts = np.zeros((len(shown), len(shown)), int)
    np.add.at(counts, (shown.searchsorted(data.labels), shown.searchsorted(predicted)), 1)
    title = f"{heading}: {len(wrong) / len(logits):.2%} error"
    matrix = plots.confusion_matrix(counts, [names[label] for label in shown], title)
    write_atomically(output / "confusion_matrix.png", matrix)

    worst = wrong[np.argsort(-confidence[wrong])][:MISTAKES_SHOWN]
    images = list(data.images.plain(worst)) if len(worst) else []
    answers = [(names[data.labels[i]], names[predicted[i]], np.exp(confidence[i])) for i in worst]
    sheet = plots.mistakes(images, answers, f"The most confident mistakes of {heading}")
    write_atomically(output / "mistakes.png", sheet)
    note(f"Wrote confusion_matrix.png and mistakes.png to {output}.")
