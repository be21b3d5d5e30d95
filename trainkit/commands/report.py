"""The pictures and tables of eval --output."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from trainkit import metrics, plots, tables
from trainkit.console import note
from trainkit.data.folder import Photos
from trainkit.model.scored import Scored

MISTAKES_SHOWN = 24
CLASSES_SHOWN = 100

Files = dict[str, bytes]


def of_scored(verdicts: np.ndarray, data: Scored, network: str) -> Files:
    title = f"{network} on {data.short_title}"
    wrong = np.flatnonzero(verdicts["rank"] > 1)
    worst = wrong[np.argsort(-verdicts["probability"][wrong])]
    heading = f"The most confident mistakes of {title}"
    bins = metrics.Reliability.of(verdicts["probability"], verdicts["rank"] <= 1)
    return {
        "confusion_matrix.png": _confusion_matrix(verdicts, data, title),
        "mistakes.png": _sheet(verdicts, data, worst, heading, ("is", "said")),
        "reliability.png": plots.reliability(bins, title),
        "predictions.csv": _table(verdicts, data, range(len(verdicts))),
    }


def of_suspects(verdicts: np.ndarray, data: Scored) -> Files:
    doubted = np.flatnonzero(verdicts["rank"] > 1)
    # By the odds of the other class against the label.
    doubted = doubted[np.argsort(-(np.log(verdicts["probability"]) + verdicts["loss"])[doubted])]
    note(
        f"Cross-validation disagrees with the labels of {len(doubted):,} of the "
        f"{len(verdicts):,} training photos. suspect_labels.csv has the most doubtful first."
    )
    title = f"Training labels that look wrong, among {data.short_title}"
    return {
        "suspect_labels.png": _sheet(verdicts, data, doubted, title, ("labelled", "looks like")),
        "suspect_labels.csv": _table(verdicts, data, doubted),
    }


def _table(verdicts: np.ndarray, data: Scored, indices: Iterable[int]) -> bytes:
    def row(index: int) -> tuple[Any, ...]:
        rank, _, predicted, probability = verdicts[index].item()
        path = str(data.images.paths[index]) if isinstance(data.images, Photos) else None
        names = data.class_names[data.labels[index]], data.class_names[predicted]
        return path or _name(data, index), *names, probability, int(rank <= 1)

    header = "path", "label", "predicted", "probability", "correct"
    return tables.as_file(tables.csv_lines(header, map(row, indices)))


def _name(data: Scored, index: int) -> str:
    if isinstance(data.images, Photos):
        return data.images.names[index]
    return f"{data.split}[{index}]"


def _sheet(
    verdicts: np.ndarray, data: Scored, indices: np.ndarray, title: str, words: Sequence[str]
) -> bytes:
    shown = indices[:MISTAKES_SHOWN]
    answers = [
        plots.Answer(image, _name(data, i), data.labels[i], *verdicts[i].item()[2:])
        for i, image in zip(shown, data.images.plain(shown) if len(shown) else (), strict=True)
    ]
    return plots.mistakes(answers, data.class_names, title, words)


def _confusion_matrix(verdicts: np.ndarray, data: Scored, title: str) -> bytes:
    names, true, predicted = data.class_names, data.labels, verdicts["predicted"]
    wrong = np.flatnonzero(verdicts["rank"] > 1)
    title = f"{title}: {len(wrong) / len(true):.2%} error"
    shown = np.union1d(true, predicted)
    if len(shown) > CLASSES_SHOWN:
        mixed_up = np.bincount([*true[wrong], *predicted[wrong]], minlength=len(names))
        shown = np.sort(shown[np.argsort(-mixed_up[shown], kind="stable")[:CLASSES_SHOWN]])
        title += f". The {CLASSES_SHOWN} most confused classes"
    inside = np.isin(true, shown) & np.isin(predicted, shown)
    counts = np.zeros((len(shown), len(shown)), int)
    np.add.at(counts, (shown.searchsorted(true[inside]), shown.searchsorted(predicted[inside])), 1)
    totals = np.bincount(true, minlength=len(names))[shown]
    return plots.confusion_matrix(counts, totals, [names[label] for label in shown], title)
