"""The compare command: runs side by side, averaged over their seeds."""

import contextlib
import dataclasses
import json
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from hyper_parameters import Settings
from trainkit import plots, tables
from trainkit.console import duration
from trainkit.errors import UserError
from trainkit.files import write_into
from trainkit.model import loading
from trainkit.nn import anatomy
from trainkit.runs import record, run, tensor_files
from trainkit.runs.groups import Group, grouped
from trainkit.runs.history import Point
from trainkit.runs.record import Record

_SMOOTHED_FROM, _WINDOW = 60, 9  # Rows of a bare CSV.


def compare(settings: Settings, paths: Sequence[str]) -> Iterable[str]:
    if not paths:
        raise UserError("compare needs runs, as in: compare logs_a logs_b")
    groups = grouped({path: _read(path) for path in paths})
    summaries = [group.summary() for group in groups]
    header, rows = _table(summaries)
    if settings.output:
        _write(settings.output, groups, summaries)
    return (
        json.dumps(summaries, indent=2).split("\n")
        if settings.json
        else tables.aligned(header, rows)
    )


def _read(name: str) -> Record:
    path = Path(name).expanduser()
    if not path.exists() and run.folder_of(name).is_dir():
        path = run.folder_of(name)
    if (file := path / record.FILE if path.is_dir() else path).suffix == ".json" and file.is_file():
        return Record.from_json(file.read_bytes(), str(file))
    if path.suffix.lower() == ".csv":
        return _of_csv(path)
    is_ours = any(map(tensor_files.read_description, tensor_files.in_folder(path)[-1:]))
    if not is_ours and path.is_dir() and len(curves := list(path.glob("*_error.csv"))) == 1:
        return _of_csv(curves[0])
    checkpoint = loading.read(name if name.startswith("pretrained:") else path)
    if not checkpoint.description.settings or not checkpoint.next_step:
        raise UserError(f"{name} holds weights, but no history. Give the run's *_error.csv.")
    found = Record.of(checkpoint)
    if not checkpoint.description.cost:  # Format 1, whose networks are all ours.
        totals = anatomy.totals(anatomy.layers(checkpoint.description.network()))
        found = dataclasses.replace(found, **totals)
    steps = {"train_steps": loading.planned_steps(checkpoint)}
    return dataclasses.replace(found, settings=found.settings | steps)


def _fraction(cell: str) -> float:
    return float(cell.replace(",", ".").removesuffix("%")) / (100 if cell.endswith("%") else 1)


def _point(cells: Sequence[str], path: Path) -> Point:
    with contextlib.suppress(ValueError):
        step = int(re.sub(r"\.0$|[.,'\s](?=\d{3})", "", cells[0]))
        train, held = map(_fraction, cells[1:])
        if 0 <= train <= 1 and 0 <= held <= 1:
            return Point(step, train, None, held)
    raise UserError(
        f"{path} is no error curve. A row needs a step and two errors from 0 to 1, but one has "
        f"{', '.join(map(repr, cells))}."
    )


def _of_csv(path: Path) -> Record:
    columns = ["step", "train_error", "validation_error"]
    if not (rows := tables.read_columns(path.read_bytes(), columns, str(path))):
        raise UserError(f"{path} has no rows yet.")
    curve = sorted((_point(cells, path) for cells in rows), key=lambda point: point.step)
    last = curve[-1]
    return Record({}, [], "", "", "validation", last.step, last.error, None, None, None, curve)


def _table(summaries: list[dict[str, Any]]) -> tuple[list[str], list[list[str]]]:
    def shown(value: Any, form: str) -> str:
        return "" if value is None else format(value, form)

    parts = {each["split"] for each in summaries if each["finished"] is not None}
    error = f"{parts.pop()} error" if len(parts) == 1 else "error"
    header = ["group", "runs", "parameters", "MFLOPs", "time", error, "std", "best", "remark"]
    rows = [
        [
            each["label"],
            str(each["runs"]),
            shown(each["parameters"], ","),
            shown(each["flops"] and each["flops"] / 1e6, ",.1f"),
            "" if each["seconds"] is None else duration(each["seconds"]),
            *(shown(each[f"error_{kind}"], ".2%") for kind in ("mean", "std", "best")),
            each["remark"],
        ]
        for each in summaries
    ]
    kept = len(header) - (not any(each["remark"] for each in summaries))
    return header[:kept], [row[:kept] for row in rows]


def _smoothed(rows: np.ndarray) -> np.ndarray:
    """Narrows at the steep start. It stops early, or the line would end on one batch's noise."""
    (errors,) = rows
    reaches = [min(_WINDOW // 2, i) for i in range(len(errors) - _WINDOW // 2)]
    return np.array([[errors[i - r : i + r + 1].mean() for i, r in enumerate(reaches)]])


def _band(group: Group) -> plots.Band:
    steps = np.array([point.step for point in group.first.curve])
    curves = [
        np.array([(p.step, p.train_error, p.error) for p in each.curve])
        for each in group.runs.values()
    ]
    train, held = (np.array([np.interp(steps, c[:, 0], c[:, i]) for c in curves]) for i in (1, 2))
    label = (
        f"{group.label} ({group.remark})" if group.remark and group.first.settings else group.label
    )
    if group.first.settings.get("skip_learnt"):
        label += " (training error of hard images)"
    if not group.first.settings and len(steps) >= _SMOOTHED_FROM:
        label, train, held = f"{label} (mean of {_WINDOW} rows)", _smoothed(train), _smoothed(held)
        steps = steps[: held.shape[1]]
    return plots.Band(label, steps, train, held)


def _write(output: str, groups: list[Group], summaries: list[dict[str, Any]]) -> None:
    columns = [name for name in summaries[0] if name not in ("paths", "finished")]
    texts = {
        "csv": tables.csv_lines(columns, ([each[name] for name in columns] for each in summaries)),
        "md": tables.markdown(*_table(summaries)),
        "tex": tables.latex(*_table(summaries)),
    }
    files = {kind: tables.as_file(lines) for kind, lines in texts.items()}
    parts = (
        " or ".join(sorted({g.first.scored_on for g in groups if g.first.settings})) or "validation"
    )
    if bands := [_band(group) for group in groups if group.first.curve]:
        files |= plots.comparison(bands, parts)
    write_into(output, {f"comparison.{kind}": content for kind, content in files.items()})
