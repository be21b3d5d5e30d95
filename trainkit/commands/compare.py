"""The compare command: runs side by side, averaged over their seeds."""

import contextlib
import dataclasses
import hashlib
import json
import re
import statistics
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hyper_parameters import Settings
from trainkit import plots, tables
from trainkit.console import duration, note
from trainkit.errors import UserError
from trainkit.files import write_into
from trainkit.model import loading
from trainkit.nn import anatomy
from trainkit.runs import record, run, tensor_files
from trainkit.runs.history import Point
from trainkit.runs.record import Record

# The seed may differ in a group. The other two only stand for settings that are recorded anyway.
_NOT_COMPARED = ("seed", "recipe", "epochs")
_SMOOTHED_FROM, _WINDOW = 60, 9  # Rows of a bare CSV.


class Group(NamedTuple):
    label: str
    runs: dict[str, Record]  # By their paths.
    remark: str

    @property
    def first(self) -> Record:
        return next(iter(self.runs.values()))

    def summary(self) -> dict[str, Any]:
        errors = [each.error for each in self.runs.values() if each.error is not None]
        times = [each.seconds for each in self.runs.values() if each.seconds is not None]
        return {
            "label": self.label,
            "runs": len(self.runs),
            "parameters": self.first.parameters,
            "flops": self.first.flops,
            "seconds": statistics.mean(times) if times else None,
            "error_mean": statistics.mean(errors) if errors else None,
            "error_std": statistics.stdev(errors) if len(errors) > 1 else None,
            "error_best": min(errors, default=None),
            "split": self.first.scored_on,
            "finished": bool(errors) if self.first.settings else None,
            "remark": self.remark,
            "paths": list(self.runs),
        }


def compare(settings: Settings, paths: Sequence[str]) -> Iterable[str]:
    if not paths:
        raise UserError("compare needs runs, as in: compare logs_a logs_b")
    groups = _grouped({path: _read(path) for path in paths})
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
        layers = anatomy.layers(checkpoint.description.network())
        parameters, flops = sum(x.parameters for x in layers), sum(x.flops for x in layers)
        found = dataclasses.replace(found, parameters=parameters, flops=flops)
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


def _grouped(records: dict[str, Record]) -> list[Group]:
    members: dict[str, dict[str, Record]] = {}
    for path, each in records.items():
        # Each unfinished run, and each bare CSV, stands alone.
        is_whole = each.settings and each.error is not None
        runs = members.setdefault(_key(each) if is_whole else path, {})
        if twins := [k for k, v in runs.items() if v.settings["seed"] == each.settings["seed"]]:
            note(f"{path} is left out: it has the settings and the seed of {twins[0]}.")
        else:
            runs[path] = each
    firsts = [next(iter(runs.values())) for runs in members.values()]
    names = _telling([each for each in firsts if each.settings])
    usual_data = Counter(each.data for each in records.values() if each.data).most_common(1)
    groups = []
    for runs, first in zip(members.values(), firsts, strict=True):
        label = (
            ", ".join(filter(None, (_phrase(first, name) for name in names)))
            if first.settings
            else ""
        )
        remarks = []
        if not first.settings:
            remarks.append("a CSV's last row, which may be one batch")
        elif first.error is None:
            remarks.append(
                f"unfinished: step {first.steps_done:,} of {first.settings['train_steps']:,}"
            )
        if first.data and first.data != usual_data[0][0]:
            remarks.append(f"other data: {first.scored_on} images of {Path(first.data_name).name}")
        if first.settings.get("changed on the way"):
            remarks.append("changed on the way")
        groups.append(
            Group(
                label or ", ".join(Path(p).absolute().name for p in runs), runs, "; ".join(remarks)
            )
        )
    return groups


def _key(each: Record) -> str:
    compared = {k: v for k, v in each.settings.items() if k not in _NOT_COMPARED}
    return json.dumps([compared, each.data], sort_keys=True)


def _value(each: Record, name: str) -> str:
    return each.data if name == "data" else json.dumps(each.settings.get(name), sort_keys=True)


def _telling(records: list[Record]) -> list[str]:
    """The settings that were typed and differ, and then as many others as it takes."""
    every = dict.fromkeys(name for each in records for name in each.settings if name != "seed")
    differing = [n for n in [*every, "data"] if len({_value(each, n) for each in records}) > 1]
    names = [name for name in differing if any(name in each.given for each in records)]

    def kinds(some: list[str]) -> int:
        return len({tuple(_value(each, name) for name in some) for each in records})

    for name in differing:
        names += [name] * (kinds([*names, name]) > kinds(names))
    # A difference that nobody typed, such as an edited default, must not hide behind one that was.
    explained = {"recipe", "model", "dataset"}.intersection(names)
    moved = ("train_steps", "decay_step0", "decay_step1", "network code", "training code", "data")
    rest = [
        n for n in differing if n not in (*names, *moved) and all(n in r.settings for r in records)
    ]
    return names + rest * (not explained)


def _phrase(each: Record, name: str) -> str:
    if name == "data":
        return f"data={Path(each.data_name).name} ({each.data[:4]})"
    if name.endswith(" code"):
        return f"{name} {hashlib.sha256(_value(each, name).encode()).hexdigest()[:4]}"
    value = each.settings.get(name)
    if value is None or (not value and name in ("epochs", "changed on the way")):
        return ""
    if name == "init_from" and value:
        value = Path(value).name
    return f"{name}={value:g}" if isinstance(value, float) else f"{name}={value}"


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
    if not group.first.settings and len(steps) >= _SMOOTHED_FROM:
        window, label = np.ones(_WINDOW), f"{label} (mean of {_WINDOW} rows)"
        counts = np.convolve(np.ones(len(steps)), window, "same")
        train, held = (
            np.convolve(rows[0], window, "same")[None] / counts for rows in (train, held)
        )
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
