"""The check command: what training would make of the data, and what is wrong with it."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from hyper_parameters import Settings
from trainkit import plots, tables
from trainkit.console import note
from trainkit.data import folder, levels, sources
from trainkit.data.batches import statistics_sample
from trainkit.data.dataset import Dataset, Seen
from trainkit.data.images import Fit
from trainkit.errors import UserError
from trainkit.files import write_into

FINETUNE_SIZE = 299
EXAMPLES = 10
_CLASSES_DRAWN, _COLUMNS = 20, 8


def check(settings: Settings) -> Iterator[str]:
    """If training would refuse the data, the lines end in a UserError."""
    if "data_dir" not in settings.given and "dataset" not in settings.given:
        raise UserError("check needs --data_dir: your folder, .zip, .csv or .npz file.")
    if "data_dir" in settings.given and not Path(settings.data_dir).expanduser().exists():
        raise UserError(f"{settings.data_dir} does not exist.")
    if settings.dataset == "folder":
        size = settings.image_size if "image_size" in settings.given else FINETUNE_SIZE
        examined = folder.examine(settings.data_dir, size, Seen())
    else:
        dataset = sources.load(dataclasses.replace(settings, validation_size=0), Seen())
        examined = folder.Examined(dataset, [f"Layout: {dataset.title}."], [], [])
    yield from examined.lines(classes=None, examples=EXAMPLES)
    if settings.output:
        write_into(settings.output, _files(examined))
    elif any(len(finding.cases) > EXAMPLES for finding in examined.findings):
        note("To list every case, add --output=DIR.")
    if examined.problems:
        raise UserError("\n".join(examined.problems))
    if settings.dataset == "folder" and not examined.findings:
        yield "No image is broken or blank, and no duplicate was found."
        yield "Copies that are turned or mirrored are not looked for."


def _files(examined: folder.Examined) -> dict[str, bytes]:
    rows = (
        (finding.kind, case, str(photo.source), photo.class_name, photo.part)
        for finding in examined.findings
        for case, photos in enumerate(finding.cases, 1)
        for photo in photos
    )
    lines = tables.csv_lines(("finding", "case", "path", "label", "part"), rows)
    files = {"findings.csv": tables.as_file(lines)}
    if "train" in examined.dataset.parts:
        files["contact_sheet.png"] = _contact_sheet(examined.dataset)
    if cases := [
        (f.kind, case) for f in examined.findings for case in f.cases[:6] if len(case) > 1
    ]:
        fit = Fit(128, None, examined.dataset.white_level, set(levels.ALL))
        alike = [
            (
                kind,
                [
                    (fit.plain(p.source), f"{p.class_name}, {p.part}\n{Path(p.name).name}")
                    for p in case[:6]
                ],
            )
            for kind, case in cases
        ]
        files["look_alikes.png"] = plots.sheet(alike, "Photos that look alike, a set in each row")
    return files


def _contact_sheet(dataset: Dataset) -> bytes:
    train, size = dataset.train, dataset.input_size
    shuffled, rows = statistics_sample(len(train.labels), 0), []
    for label in np.unique(train.labels)[:_CLASSES_DRAWN]:
        images = train.plain(shuffled[train.labels[shuffled] == label][:_COLUMNS])
        rows.append((dataset.class_names[label], [(image, "") for image in images]))
    first = f", in the first {len(rows)} classes" * (len(rows) < len(dataset.class_names))
    return plots.sheet(rows, f"Training images as the network sees them, at {size} px{first}")
