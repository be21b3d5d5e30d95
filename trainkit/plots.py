"""Pictures, as the bytes of a PNG file."""

from __future__ import annotations

import contextlib
import io
import os
import sys
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from trainkit import lettering
from trainkit.lettering import literal, told_apart
from trainkit.metrics import Reliability, interval

if TYPE_CHECKING:  # It takes half a second to import, so that waits for the first picture.
    from matplotlib.figure import Figure


@contextlib.contextmanager
def _matplotlib() -> Iterator[None]:
    """We draw to files alone, and text as text, whatever the user's own plots need."""
    is_first = "matplotlib" not in sys.modules
    backend = os.environ.pop("MPLBACKEND", None)  # A notebook passes on one that only it has.
    try:
        import matplotlib
    finally:
        if backend:
            os.environ["MPLBACKEND"] = backend
    if backend and is_first:  # In the notebook itself, its own plots still need it.
        with contextlib.suppress(ValueError):
            matplotlib.rcParams["backend"] = backend
    with matplotlib.rc_context({"text.usetex": False, "text.parse_math": True, "pdf.fonttype": 42}):
        yield


def _figure(width: float, height: float, title: str) -> Figure:
    from matplotlib.figure import Figure

    figure = Figure((width, height), dpi=130, layout="constrained")
    figure.suptitle(literal(title, int(width * 10), 4))
    return figure


def _png(figure: Figure) -> bytes:
    return _saved(figure, "png")


def _saved(figure: Figure, kind: str) -> bytes:
    from matplotlib.text import Text

    for text in figure.findobj(Text):
        text.set_fontfamily(list(lettering.fonts))
    lettering.note_lacking_letters()
    figure.savefig(buffer := io.BytesIO(), format=kind)
    return buffer.getvalue()


@_matplotlib()
def curves(rows: Sequence[tuple[int, float, float]], title: str, part: str = "validation") -> bytes:
    figure = _figure(7, 4.2, title)
    axes = figure.subplots()
    steps, train, validation = np.reshape(rows, (-1, 3)).T
    marker = "." if len(rows) < 50 else ""
    axes.plot(steps, 100 * train, marker=marker, label="training (mean since the last point)")
    axes.plot(steps, 100 * validation, marker=marker, label=part)
    axes.set(xlabel="step", ylabel="top-1 error (%)", ylim=(0, None))
    axes.grid(alpha=0.3)
    axes.legend()
    return _png(figure)


@_matplotlib()
def confusion_matrix(
    counts: np.ndarray, totals: np.ndarray, class_names: Sequence[str], title: str
) -> bytes:
    """Rows are true classes, of `totals` images each. Counts are drawn for up to 20 classes."""
    from matplotlib.colors import PowerNorm

    classes = len(class_names)
    names = [literal(name) for name in told_apart(class_names, 40)]
    side = min(max(5, 1.5 + 0.5 * classes), 14) + 0.06 * max(map(len, names))
    figure = _figure(side + 1, side, title)
    axes = figure.subplots()
    shares = 100 * counts / np.maximum(totals[:, None], 1)
    # The gamma makes the few mistakes visible beside the diagonal.
    image = axes.imshow(shares, cmap="Blues", norm=PowerNorm(0.5, 0, 100))
    figure.colorbar(image, shrink=0.7, label="% of the true class")
    axes.set(xlabel="predicted class", ylabel="true class")
    axes.set_xticks(range(classes), names, rotation=60, ha="right", rotation_mode="anchor")
    axes.set_yticks(range(classes), names)
    axes.tick_params(labelsize=10 if classes <= 20 else 7)
    if classes <= 20:
        for (row, column), count in np.ndenumerate(counts):
            colour = "white" if shares[row, column] > 40 else "black"
            axes.text(column, row, str(count), ha="center", va="center", color=colour, size=9)
    return _png(figure)


class Answer(NamedTuple):
    image: np.ndarray
    file: str
    true: int
    predicted: int
    probability: float


@_matplotlib()
def mistakes(
    answers: Sequence[Answer], class_names: Sequence[str], title: str, words: Sequence[str]
) -> bytes:
    """The two `words` come before the true and the predicted class."""
    used = sorted({label for answer in answers for label in (answer.true, answer.predicted)})
    names = dict(zip(used, told_apart([class_names[label] for label in used], 44), strict=True))
    captions = [
        f"{literal(f'{words[0]} {names[each.true]}', 24, 3)}\n"
        + literal(f"{words[1]} {names[each.predicted]} ({each.probability:.0%})", 24, 3)
        for each in answers
    ]
    files = [literal(answer.file, 30, 3) for answer in answers]
    lines = sum(max((text.count("\n") + 1 for text in t), default=0) for t in (captions, files))
    columns = min(max(len(answers), 3), 6)
    rows = max(-(-len(answers) // columns), 1)
    title = title if answers else f"{title}: there are none"
    figure = _figure(2 * columns, (2.1 + 0.17 * lines) * rows + 0.6, title)
    cells = figure.subplots(rows, columns, squeeze=False, gridspec_kw={"hspace": 0.1}).ravel()
    for axes in cells:
        axes.set(xticks=[], yticks=[], frame_on=False)
    for axes, answer, caption, file in zip(cells, answers, captions, files, strict=False):
        axes.imshow(answer.image)
        axes.set_title(caption, size=9)
        axes.set_xlabel(file, size=7.5)
    return _png(figure)


@_matplotlib()
def reliability(bins: Reliability, title: str) -> bytes:
    figure = _figure(5.5, 6.5, f"{title}. Calibration error: {bins.error:.1%}")
    upper, lower = figure.subplots(2, sharex=True, height_ratios=[3, 1])
    width, is_used = 100 / len(bins.counts), bins.counts > 0
    probability, accuracy = 100 * bins.probability[is_used], 100 * bins.accuracy[is_used]
    counts = bins.counts[is_used]
    right = np.rint(bins.accuracy[is_used] * counts).astype(int)
    low, high = 100 * np.array([*map(interval, right, counts)]).T
    upper.plot([0, 100], [0, 100], ls="--", color="grey", label="as often right as it says")
    upper.vlines(probability, low, high, alpha=0.4)
    upper.plot(probability, accuracy, "o", clip_on=False, label="the model, with 95% intervals")
    upper.set(ylabel="answers that are right (%)", xlim=(0, 100), ylim=(0, 100))
    upper.grid(alpha=0.3)
    upper.legend(loc="upper left")
    lower.bar(width * np.arange(len(bins.counts)), bins.counts, width, align="edge", ec="white")
    lower.set(xlabel="probability of the answer (%)", ylabel="images")
    return _png(figure)


@_matplotlib()
def heat_map(photo: np.ndarray, heat: np.ndarray, file: str, answer: str) -> bytes:
    figure = _figure(6, 3.7, file)
    plain, heated = figure.subplots(1, 2)
    for axes in (plain, heated):
        axes.set_axis_off()
    plain.imshow(photo)
    heated.imshow(photo.mean(axis=2), cmap="gray", vmin=0, vmax=255)
    heated.imshow(heat, cmap="inferno", vmin=0, vmax=1, alpha=0.6)
    heated.set_title(literal(f"Bright: evidence for {answer}", 44, 3), size=9)
    return _png(figure)


@_matplotlib()
def sheet(rows: Sequence[tuple[str, Sequence[tuple[np.ndarray, str]]]], title: str) -> bytes:
    """Each row has a name, and images with their captions."""
    columns = max(4, *(len(cells) for _, cells in rows))
    has_captions = any(caption for _, cells in rows for _, caption in cells)
    figure = _figure(1.2 * columns + 1.6, (1.2 + 0.3 * has_captions) * len(rows) + 0.6, title)
    grid = figure.subplots(len(rows), columns, squeeze=False)
    for axes in grid.ravel():
        axes.set(xticks=[], yticks=[], frame_on=False)
    for row, (name, cells) in zip(grid, rows, strict=True):
        row[0].set_ylabel(literal(name, 18, 5), rotation=0, ha="right", va="center", size=9)
        for axes, (image, caption) in zip(row, cells, strict=False):
            axes.imshow(image)
            axes.set_xlabel(
                "\n".join(literal(line, 22, 2) for line in caption.splitlines()), size=7
            )
    return _png(figure)


@_matplotlib()
def grid(tiles: Sequence[tuple[np.ndarray, str]], title: str) -> bytes:
    rows, has_captions = -(-len(tiles) // 8), any(caption for _, caption in tiles)
    figure = _figure(9, (1.1 + 0.25 * has_captions) * rows + 0.6, title)
    cells = figure.subplots(rows, 8, squeeze=False).ravel()
    for axes in cells:
        axes.set_axis_off()
    for axes, (image, caption) in zip(cells, tiles, strict=False):
        axes.imshow(image)
        axes.set_title("\n".join(literal(line, 18, 2) for line in caption.splitlines()), size=8)
    return _png(figure)


@_matplotlib()
def responses(deviations: Sequence[float], title: str) -> bytes:
    """As Figure 7 of He et al. 2015."""
    figure = _figure(7, 5, title)
    orders = {"in order": deviations, "sorted by size": sorted(deviations, reverse=True)}
    for axes, (order, values) in zip(figure.subplots(2), orders.items(), strict=True):
        axes.plot(range(1, len(values) + 1), values, marker=".")
        axes.set(
            xlabel=f"batch-norm layer, {order}",
            ylabel="standard deviation",
            ylim=(0, 1.1 * max(values) + 1e-9),
        )
        axes.xaxis.get_major_locator().set_params(integer=True)
        axes.grid(alpha=0.3)
    return _png(figure)


class Band(NamedTuple):
    label: str
    steps: np.ndarray
    train: np.ndarray  # A row of errors for each run.
    held: np.ndarray


@_matplotlib()
def comparison(bands: Sequence[Band], part: str) -> dict[str, bytes]:
    """As Figure 6 of He et al. 2015, in PNG and PDF."""
    from matplotlib import colormaps

    labels = [literal(band.label, 90, 4) for band in bands]
    spread = " Shades span the seeds." * any(len(band.held) > 1 for band in bands)
    height = 4.6 + 0.2 * sum(label.count("\n") + 1 for label in labels)
    figure = _figure(7.5, height, f"Bold: {part} error. Dashed: training error.{spread}")
    axes, lines = figure.subplots(), []
    colours = colormaps["tab10" if len(bands) <= 10 else "turbo"].resampled(max(len(bands), 10))
    for index, band in enumerate(bands):
        for errors, style in ((band.train, {"lw": 1, "ls": "--"}), (band.held, {"lw": 2})):
            line = axes.plot(band.steps, 100 * errors.mean(axis=0), color=colours(index), **style)
            low, high = 100 * errors.min(axis=0), 100 * errors.max(axis=0)
            axes.fill_between(band.steps, low, high, color=colours(index), alpha=0.15, lw=0)
        lines += line
    worst = max(100 * max(band.held[:, -1].max(), band.train[:, -1].max()) for band in bands)
    axes.set(
        xlabel="step", ylabel="error (%)", ylim=(0, min(max(2.5 * worst, 20), 100)), xlim=(0, None)
    )
    axes.grid(alpha=0.3)
    figure.legend(lines, labels, loc="outside lower center", frameon=False, fontsize=9)
    return {"png": _png(figure), "pdf": _saved(figure, "pdf")}
