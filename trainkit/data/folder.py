"""Your own images. They stay where they are, and are decoded a batch at a time."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from trainkit.console import listing, note
from trainkit.data import decoding, findings, images, layout, levels, names, split, survey
from trainkit.data.dataset import Dataset, Seen
from trainkit.data.findings import Finding
from trainkit.data.images import Crop, Fit
from trainkit.data.names import TEST, TRAIN, VALIDATION, Entry
from trainkit.data.survey import Photo
from trainkit.data.tree import Source
from trainkit.errors import UserError

_CLASSES_LISTED = 30


@dataclasses.dataclass(frozen=True)
class Photos:
    paths: Sequence[Source]
    names: Sequence[str]  # Without the data's own place.
    labels: np.ndarray
    fit: Fit
    digests: Sequence[str]
    families: np.ndarray  # Copies of a photo share a number.

    def plain(self, indices: np.ndarray) -> np.ndarray:
        return np.stack(images.in_parallel(self.fit.plain, [self.paths[i] for i in indices]))

    def subset(self, indices: np.ndarray, labels: np.ndarray) -> "Photos":
        paths, names = [self.paths[i] for i in indices], [self.names[i] for i in indices]
        digests = [self.digests[i] for i in indices]
        return Photos(paths, names, labels, self.fit, digests, self.families[indices])

    def cropped(self, indices: np.ndarray, crops: Sequence[Crop]) -> np.ndarray:
        def load(row: int) -> np.ndarray:
            return self.fit.cropped(self.paths[indices[row]], crops[row])

        return np.stack(images.in_parallel(load, range(len(indices))))


class Examined(NamedTuple):
    dataset: Dataset
    notes: list[str]
    findings: list[Finding]
    problems: list[str]  # Any of them stops training.

    def lines(self, *, classes: int | None, examples: int) -> list[str]:
        table = findings.class_table(self.dataset.class_names, self.dataset.counts(), classes)
        found = (line for finding in self.findings for line in finding.lines(examples))
        return [*self.notes, *table, *found]


def load(data_dir: str, size: int, seen: Seen) -> Dataset:
    """Reads images for training, and says how."""
    examined = examine(data_dir, size, seen)
    if examined.problems:
        raise UserError("\n".join([*examined.notes, *examined.problems]))
    note("\n".join(examined.lines(classes=_CLASSES_LISTED, examples=0)))
    if examined.findings:
        but = ", but not those that only an earlier run has trained on" * bool(seen.split)
        note(f"The check command names those files{but}.")
    return examined.dataset


def examine(data_dir: str, size: int, seen: Seen) -> Examined:
    entries, notes, as_numbers = layout.read(data_dir, seen.class_names)
    if not (labels := {entry.class_name for entry in entries if entry.part == TRAIN}):
        raise UserError(f"{data_dir} has no train/ part beside its validation or test part.")
    if len(class_names := names.in_order(labels, as_numbers=as_numbers)) < 2:
        raise UserError(f"{data_dir} holds one class only, {class_names[0]}. Training needs two.")
    if stray := next((entry for entry in entries if entry.class_name not in labels), None):
        raise UserError(
            f"{stray.source} is of the class {stray.class_name}, which training lacks. "
            f"The classes are {listing(class_names, 10)}."
        )

    found = survey.survey(entries)
    if not (photos := found.photos):
        raise UserError(_unreadable(found.broken))
    kin, problems = split.Kin(photos, seen), [_unreadable(found.broken)] * bool(found.broken)
    if all(entry.part == TRAIN for entry in entries):
        photos = kin.hold_out(photos)
        notes.append("A fifth of each class is held out for validation, with copies on one side.")
    stored = {
        part: {photo.name: photo.digest for photo in photos if photo.part == part}
        for part in names.PARTS
    }
    stored = {part: files for part, files in stored.items() if files}
    scored = VALIDATION if VALIDATION in stored or TEST not in stored else TEST
    fingerprint = decoding.digest(json.dumps([stored.get(TRAIN), stored.get(scored)]).encode())

    is_out = [leak and p.part != TRAIN for p, leak in zip(photos, kin.leaked(photos), strict=True)]
    used = [photo for photo, out in zip(photos, is_out, strict=True) if not out]
    if scored not in stored:
        problems.append(f"{data_dir} has too few different photos to hold any out for validation.")
    elif not any(photo.part == scored for photo in used):
        if fingerprint == seen.fingerprint:  # A run of format 1, which must be able to go on.
            notes.append(f"Every {scored} image is trained on too, so the score means nothing.")
            used, is_out = photos, [False] * len(photos)
        else:
            problems.append(_nothing_to_score(len(stored[scored]), scored))

    white = seen.white_level or findings.white_level(photos)
    fit = Fit(size, seen.crop_fraction, white, set(levels.ALL))  # The notes tell of them.
    parts = {part: [photo for photo in used if photo.part == part] for part in stored}
    dataset = Dataset(
        f"the photos in {data_dir}",
        class_names,
        {part: _photos(some, class_names, fit, kin) for part, some in parts.items() if some},
        fingerprint,
        size,
        fit.crop_fraction,
        white,
        stored,
        {**seen.looks, **split.looks_to_store(photos)},
        data_dir,
    )
    notes += [f"{fit.describe()}.", *findings.remarks(photos, kin, white)]
    left_out = [photo for photo, out in zip(photos, is_out, strict=True) if out]
    return Examined(dataset, notes, findings.of(found, kin, left_out), problems)


def load_for_scoring(data_dir: str, size: int, seen: Seen) -> Dataset:
    """Reads only the part that eval scores, without what the model was trained on."""
    entries, notes, as_numbers = layout.read(data_dir, seen.class_names)
    part = max((entry.part for entry in entries), key=names.PARTS.index)
    found = survey.survey([entry for entry in entries if entry.part == part])
    if found.broken:
        raise UserError(_unreadable(found.broken))
    kin, photos = split.Kin(found.photos, seen), found.photos
    if part == TRAIN:  # There are no parts, so this may be the folder that the run split itself.
        sides = kin.sides(photos)
        trained = len(seen.photos.get(TRAIN) or seen.split.get(TRAIN, ()))
        if 2 * sides.count(TRAIN) > trained and VALIDATION in sides:
            part, photos = (
                VALIDATION,
                [p for p, s in zip(photos, sides, strict=True) if s == VALIDATION],
            )
            notes.append(
                f"This is the run's own data, so its {len(photos):,} held-out images count."
            )
            if (gone := len(seen.split.get(VALIDATION, ())) - len(photos)) > 0:
                notes.append(f"{gone:,} of those that it held out are no longer there.")
            if new := sides.count(None):
                notes.append(
                    f"{new:,} new images are not scored. To score them, name their folder."
                )
        elif set(sides) == {TRAIN}:
            notes.append("The model was trained on all of these, so the score flatters it.")
        else:
            part = "all"
    photos = [photo._replace(part=part) for photo in photos]
    is_out = [leak and part != TRAIN for leak in kin.leaked(photos)]
    if all(is_out):
        raise UserError(_nothing_to_score(len(photos), part))
    left_out = [photo for photo, out in zip(photos, is_out, strict=True) if out]
    photos = [photo for photo, out in zip(photos, is_out, strict=True) if not out]
    masks = findings.of(survey.Survey([], found.masks, {}), kin, left_out)
    note("\n".join([*notes, *(line for finding in masks for line in finding.lines(0))]))

    class_names = names.in_order((photo.class_name for photo in photos), as_numbers=as_numbers)
    parts = {
        part: _photos(photos, class_names, Fit(size, seen.crop_fraction, seen.white_level), kin)
    }
    return Dataset(f"the photos in {data_dir}", class_names, parts, input_size=size, place=data_dir)


def _unreadable(broken: Mapping[Entry, str]) -> str:
    rest = [f"and {len(broken) - 20:,} more."] * (len(broken) > 20)
    lead = "Mend these unreadable images, or move them out of the data:"
    return "\n  ".join([lead, *list(broken.values())[:20], *rest])


def _nothing_to_score(count: int, part: str) -> str:
    return (
        f"Nothing is left to score: all {count:,} {part} images also occur in training, as exact "
        "or near duplicates, or by their group. Use other images for that part. Or train on the "
        "training part alone, as --data_dir, and a fifth of it is held out."
    )


def _photos(photos: list[Photo], class_names: Sequence[str], fit: Fit, kin: split.Kin) -> Photos:
    numbers = {name: number for number, name in enumerate(class_names)}
    return Photos(
        [photo.source for photo in photos],
        [photo.name for photo in photos],
        np.array([numbers[photo.class_name] for photo in photos], np.int32),
        fit,
        [photo.digest for photo in photos],
        np.array([kin.family(photo) for photo in photos]),
    )


def describe_change(
    before: Mapping[str, Mapping[str, str]], after: Mapping[str, Mapping[str, str]]
) -> str:
    old, new = (
        {k: v for part in split.values() for k, v in part.items()} for split in (before, after)
    )
    gone = {old[name]: name for name in old.keys() - new.keys()}
    moved = {gone[new[name]]: name for name in sorted(new.keys() - old.keys()) if new[name] in gone}
    changes = {
        "added": sorted(new.keys() - old.keys() - set(moved.values())),
        "removed": sorted(old.keys() - new.keys() - moved.keys()),
        "changed": [path for path in new if old.get(path, new[path]) != new[path]],
        "moved or relabelled": [f"{name} to {to}" for name, to in moved.items()],
    }
    return "; ".join(f"{what} {listing(paths, 3)}" for what, paths in changes.items() if paths)
