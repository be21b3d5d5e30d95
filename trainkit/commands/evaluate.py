"""The eval command."""

import dataclasses
import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hyper_parameters import Settings
from trainkit import metrics, plots
from trainkit.console import listing, note, printable, progress
from trainkit.data import sources
from trainkit.data.batches import index_batches, mixed_batches, prefetched
from trainkit.data.dataset import Images
from trainkit.data.folder import Photos
from trainkit.errors import UserError
from trainkit.files import write_atomically
from trainkit.model import foreign, loading
from trainkit.model.classifier import load_for_use, open_for_use, with_data_of
from trainkit.runs.checkpoint import Checkpoint
from trainkit.settings import why_unused

MISTAKES_SHOWN = 24
CLASSES_SHOWN = 100


class ScoredImages(NamedTuple):
    images: Images
    labels: np.ndarray  # As the model numbers its classes.
    class_names: tuple[str, ...]  # The model's.
    split: str
    title: str


class Evaluation(NamedTuple):
    heading: str
    scores: dict[str, Any]
    is_own_data: bool
    classes: int

    def lines(self, *, as_json: bool) -> list[str]:
        scores = self.scores
        if as_json:
            return json.dumps(scores, indent=2).split("\n")
        ways = [f", with --{way}" for way in ("tta", "batch_statistics") if scores["settings"][way]]
        per_class = {printable(name): error for name, error in scores["per_class_error"].items()}
        width = max(15 if self.is_own_data else 12, *map(len, per_class))
        images = scores["images"]
        counts = [
            metrics.describe_count(round(scores[f"top{k}_error"] * images), images) for k in (1, 5)
        ]
        beside = [
            f"{'balanced error':{width}} {scores['balanced_error']:8.2%}",
            f"{'commonest class':{width}} {scores['commonest_class_error']:8.2%}",
        ]
        return [
            f"{self.heading}: {scores['images']:,} images ({scores['split']}){''.join(ways)}",
            f"Checkpoint: {scores['checkpoint']}",
            "",
            f"{'top-1 error':{width}} {scores['top1_error']:8.2%}  ({counts[0]})",
            *[f"{'top-5 error':{width}} {scores['top5_error']:8.2%}  ({counts[1]})"]
            * (self.classes > 5),
            *beside * self.is_own_data,
            f"{'loss':{width}} {scores['loss']:8.4f}",
            "",
            f"{'class':{width}} {'error':>8}",
            *(f"{name:{width}} {error:8.2%}" for name, error in per_class.items()),
        ]


def evaluate(settings: Settings) -> Evaluation:
    checkpoint = load_for_use(settings)
    data = _images_to_score(settings, checkpoint)
    if settings.tta and not checkpoint.description.was_mirrored():
        note("Training did not mirror its images, so --tta only shifts them.")
    with open_for_use(checkpoint, settings) as classifier:
        if settings.output:
            Path(settings.output).mkdir(parents=True, exist_ok=True)
        answer = classifier.logits_with_tta if settings.tta else classifier.logits
        batches = index_batches(np.arange(len(data.labels)), settings.test_batch_size)
        if settings.batch_statistics:
            batches = mixed_batches(data.images, settings.test_batch_size)
        verdicts = np.zeros(len(data.labels), metrics.VERDICT)
        loaded = prefetched(data.images.plain, batches)
        for rows, batch in zip(progress(batches, unit=" batches"), loaded, strict=True):
            verdicts[rows] = metrics.verdicts(answer(batch), data.labels[rows])

    heading = f"{classifier.network.title} on {data.title}"
    if settings.output:
        _draw(Path(settings.output), verdicts, data, heading)
    return Evaluation(
        heading,
        _scores(verdicts, data, checkpoint, settings),
        isinstance(data.images, Photos),
        len(data.class_names),
    )


def _images_to_score(settings: Settings, checkpoint: Checkpoint) -> ScoredImages:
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
    if dataset != "folder" and model.input_size != 32:
        raise UserError(f"This model takes photos of {model.input_size} px. Use --dataset=folder.")

    # The other parts are as the run had them, with its subset and its random labels.
    own = checkpoint.settings if dataset == trained_on and settings.split != "test" else {}
    parts = {k: own.get(k, 0) for k in ("validation_size", "train_size", "random_labels", "seed")}
    data = sources.load(
        dataclasses.replace(settings, **parts), checkpoint.seen(), scoring=settings.split == "test"
    )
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
    return ScoredImages(images, labels, names, split, data.title)


def _scores(
    verdicts: np.ndarray, data: ScoredImages, checkpoint: Checkpoint, settings: Settings
) -> dict[str, Any]:
    wrong = verdicts["rank"] > 1
    counts, mistakes = np.bincount(data.labels), np.bincount(data.labels, wrong)
    return {
        "top1_error": float(wrong.mean()),
        "top1_wrong": int(wrong.sum()),
        "top1_interval": metrics.interval(int(wrong.sum()), len(wrong)),
        "top5_error": float(np.mean(verdicts["rank"] > 5)),
        "loss": float(verdicts["loss"].mean()),
        "balanced_error": metrics.balanced_error(wrong, data.labels),
        "commonest_class_error": metrics.commonest_class(data.labels)[1],
        "images": len(wrong),
        "per_class_error": {
            data.class_names[label]: float(mistakes[label] / counts[label])
            for label in np.flatnonzero(counts)
        },
        "split": data.split,
        "checkpoint": checkpoint.source,
        "step": checkpoint.next_step - 1 if checkpoint.next_step else None,
        "train_steps": loading.planned_steps(checkpoint) if checkpoint.next_step else None,
        "settings": {
            **checkpoint.settings,
            **checkpoint.description.architecture(),
            "tta": settings.tta,
            "batch_statistics": settings.batch_statistics,
        },
    }


def _draw(output: Path, verdicts: np.ndarray, data: ScoredImages, heading: str) -> None:
    names, true, predicted = data.class_names, data.labels, verdicts["predicted"]
    wrong = np.flatnonzero(verdicts["rank"] > 1)
    title = f"{heading}: {len(wrong) / len(true):.2%} error"
    shown = np.union1d(true, predicted)
    if len(shown) > CLASSES_SHOWN:
        mixed_up = np.bincount([*true[wrong], *predicted[wrong]], minlength=len(names))
        shown = np.sort(shown[np.argsort(-mixed_up[shown], kind="stable")[:CLASSES_SHOWN]])
        title += f". The {CLASSES_SHOWN} most confused classes"
    inside = np.isin(true, shown) & np.isin(predicted, shown)
    counts = np.zeros((len(shown), len(shown)), int)
    np.add.at(counts, (shown.searchsorted(true[inside]), shown.searchsorted(predicted[inside])), 1)
    totals = np.bincount(true, minlength=len(names))[shown]
    matrix = plots.confusion_matrix(counts, totals, [names[label] for label in shown], title)
    write_atomically(output / "confusion_matrix.png", matrix)

    worst = wrong[np.argsort(-verdicts["probability"][wrong])][:MISTAKES_SHOWN]
    images = list(data.images.plain(worst)) if len(worst) else []
    answers = [(names[true[i]], names[predicted[i]], verdicts["probability"][i]) for i in worst]
    sheet = plots.mistakes(images, answers, f"The most confident mistakes of {heading}")
    write_atomically(output / "mistakes.png", sheet)
    note(f"Wrote confusion_matrix.png and mistakes.png to {output}.")
