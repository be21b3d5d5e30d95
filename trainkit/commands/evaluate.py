"""The eval command."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hyper_parameters import Settings
from trainkit import metrics, tables
from trainkit.commands import report
from trainkit.console import note, progress
from trainkit.data.batches import index_batches, mixed_batches, prefetched
from trainkit.data.folder import Photos
from trainkit.files import write_into
from trainkit.model import loading
from trainkit.model.classifier import Classifier, load_for_use, open_for_use
from trainkit.model.scored import Scored, images_to_score, training_photos
from trainkit.runs.checkpoint import Checkpoint
from trainkit.training import suspects


class Evaluation(NamedTuple):
    heading: str
    scores: dict[str, Any]
    classes: int

    def lines(self, *, as_json: bool) -> list[str]:
        scores = self.scores
        if as_json:
            return json.dumps(scores, indent=2).split("\n")
        ways = [f", with --{way}" for way in ("tta", "batch_statistics") if scores["settings"][way]]
        rows = [
            [
                name,
                f"{scores['per_class_error'][name]:.2%}",
                "-" if each["precision"] is None else f"{each['precision']:.2%}",
                f"{each['recall']:.2%}",
                f"{each['count']:,}",
            ]
            for name, each in scores["per_class"].items()
        ]
        return [
            f"{self.heading}: {scores['images']:,} images ({scores['split']}){''.join(ways)}",
            f"Checkpoint: {scores['checkpoint']}",
            "",
            *self._totals(),
            "",
            *tables.aligned(["class", "error", "precision", "recall", "images"], rows),
        ]

    def _totals(self) -> Iterator[str]:
        scores, images = self.scores, self.scores["images"]
        for k in (1, 5) if self.classes > 5 else (1,):
            error = scores[f"top{k}_error"]
            count = metrics.describe_count(round(error * images), images)
            yield f"{f'top-{k} error':17}{error:8.2%}  {count}"
        yield f"{'balanced error':17}{scores['balanced_error']:8.2%}"
        yield f"{'commonest class':17}{scores['commonest_class_error']:8.2%}  if always guessed"
        yield f"{'loss':17}{scores['loss']:8.4f}"
        yield (
            f"{'calibration error':17}{scores['calibration_error']:8.2%}  mean probability "
            f"{scores['mean_probability']:.1%}, temperature {scores['temperature']:.2f}"
        )


def evaluate(settings: Settings) -> Evaluation:
    checkpoint = load_for_use(settings)
    data = images_to_score(settings, checkpoint)
    if settings.tta and not checkpoint.description.was_mirrored():
        note("Training did not mirror its images, so --tta only shifts them.")
    judges = settings.output and isinstance(data.images, Photos) and not settings.batch_statistics
    train = training_photos(settings, checkpoint) if judges else None
    with open_for_use(checkpoint, settings) as classifier:
        if settings.output:
            Path(settings.output).expanduser().mkdir(parents=True, exist_ok=True)
        answer = classifier.logits_with_tta if settings.tta else classifier.logits
        batches = index_batches(np.arange(len(data.labels)), settings.test_batch_size)
        if settings.batch_statistics:
            batches = mixed_batches(data.images, settings.test_batch_size)
        verdicts = np.zeros(len(data.labels), metrics.VERDICT)
        loaded = prefetched(data.images.plain, batches)
        for rows, batch in zip(progress(batches, unit=" batches"), loaded, strict=True):
            verdicts[rows] = metrics.verdicts(answer(batch), data.labels[rows])
        if settings.output:
            _write(settings.output, verdicts, data, classifier, train)

    heading = f"{classifier.network.title} on {data.title}"
    return Evaluation(heading, _scores(verdicts, data, checkpoint, settings), len(data.class_names))


def _write(
    output: str, verdicts: np.ndarray, data: Scored, classifier: Classifier, train: Scored | None
) -> None:
    files = report.of_scored(verdicts, data, classifier.network.title)
    if train and isinstance(train.images, Photos):
        files |= report.of_suspects(suspects.judged(classifier, train.images), train)
    elif earlier := [path.name for path in Path(output).expanduser().glob("suspect_labels.*")]:
        note(
            f"{' and '.join(earlier)} in {output} belong to an earlier report, and not to this one."
        )
    write_into(output, files)


def _scores(
    verdicts: np.ndarray, data: Scored, checkpoint: Checkpoint, settings: Settings
) -> dict[str, Any]:
    wrong, names = verdicts["rank"] > 1, data.class_names
    counts, mistakes = np.bincount(data.labels), np.bincount(data.labels, wrong)
    said, right = np.bincount(verdicts["predicted"], minlength=len(names)), counts - mistakes
    return {
        "top1_error": float(wrong.mean()),
        "top1_wrong": int(wrong.sum()),
        "top1_interval": metrics.interval(int(wrong.sum()), len(wrong)),
        "top5_error": float(np.mean(verdicts["rank"] > 5)),
        "loss": float(verdicts["loss"].mean()),
        "balanced_error": metrics.balanced_error(wrong, data.labels),
        "commonest_class_error": metrics.commonest_class(data.labels)[1],
        "calibration_error": metrics.Reliability.of(verdicts["probability"], ~wrong).error,
        "mean_probability": float(verdicts["probability"].mean()),
        "temperature": checkpoint.description.temperature,
        "images": len(wrong),
        "per_class_error": {names[k]: float(mistakes[k] / counts[k]) for k in counts.nonzero()[0]},
        "per_class": {
            names[k]: {
                "precision": float(right[k] / said[k]) if said[k] else None,
                "recall": float(right[k] / counts[k]),
                "count": int(counts[k]),
            }
            for k in counts.nonzero()[0]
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
