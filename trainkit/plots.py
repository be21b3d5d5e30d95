"""Pictures, as the bytes of a PNG file."""

from __future__ import annotations

import contextlib
import io
import os
import sys
import textwrap
import warnings
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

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
    figure.suptitle("\n".join(textwrap.wrap(_literal(title), int(width * 10))))
    return figure


def _literal(text: str, limit: int = 200) -> str:
    """Matplotlib reads $...$ as a formula, and cannot draw a file name's undecodable bytes."""
    text = text if len(text) <= limit else text[: limit - 1] + "…"
    return text.encode(errors="replace").decode().replace("$", r"\$")


def _png(figure: Figure) -> bytes:
    return _saved(figure, "png")


def _saved(figure: Figure, kind: str) -> bytes:
    buffer = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(buffer, format=kind)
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
    side = min(max(5.5, 2 + 0.5 * classes), 15)
    figure = _figure(side + 1, side, title)
    axes = figure.subplots()
    shares = 100 * counts / np.maximum(totals[:, None], 1)
    # The gamma makes the few mistakes visible beside the diagonal.
    image = axes.imshow(shares, cmap="Blues", norm=PowerNorm(0.5, 0, 100))
    figure.colorbar(image, shrink=0.7, label="% of the true class")
    axes.set(xlabel="predicted class", ylabel="true class")
    names = [_literal(name, 24) for name in class_names]
    axes.set_xticks(range(classes), names, rotation=60, ha="right", rotation_mode="anchor")
    axes.set_yticks(range(classes), names)
    axes.tick_params(labelsize=10 if classes <= 20 else 7)
    if classes <= 20:
        for (row, column), count in np.ndenumerate(counts):
            colour = "white" if shares[row, column] > 40 else "black"
            axes.text(column, row, str(count), ha="center", va="center", color=colour, size=9)
    return _png(figure)


@_matplotlib()
def mistakes(
    images: Sequence[np.ndarray], answers: Sequence[tuple[str, str, float]], title: str
) -> bytes:
    """Each answer is the true class, the predicted class and its probability."""
    columns = min(max(len(images), 3), 6)
    rows = max(-(-len(images) // columns), 1)
    figure = _figure(
        1.8 * columns, 2.05 * rows + 0.6, title if images else f"{title}: there are none"
    )
    cells = figure.subplots(rows, columns, squeeze=False).ravel()
    for axes in cells:
        axes.set_axis_off()
    for axes, image, (true, predicted, probability) in zip(cells, images, answers, strict=False):
        axes.imshow(image)
        said = f"said {_literal(predicted, 14)} ({probability:.0%})"
        axes.set_title(f"is {_literal(true, 22)}\n{said}", size=9)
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
        wrapped = "\n".join(textwrap.wrap(name[:100], 18))
        row[0].set_ylabel(_literal(wrapped), rotation=0, ha="right", va="center", size=9)
        for axes, (image, caption) in zip(row, cells, strict=False):
            axes.imshow(image)
            axes.set_xlabel("\n".join(_literal(line, 22) for line in caption.splitlines()), size=7)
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
        axes.set_title("\n".join(_literal(line, 18) for line in caption.splitlines()), size=8)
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

    labels = [textwrap.fill(_literal(band.label), 90) for band in bands]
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
