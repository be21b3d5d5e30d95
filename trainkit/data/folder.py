"""Your own photos, one folder a class. They stay on disk, and are decoded a batch at a time."""

import dataclasses
import hashlib
import json
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from trainkit.console import listing, note, progress
from trainkit.data import images
from trainkit.data.dataset import Dataset, Split
from trainkit.errors import UserError

CROP_FRACTION = 0.875
_HELD_OUT = 0.2
_PARTS = {"train": "train", "val": "validation", "valid": "validation",
          "validation": "validation", "test": "test"}  # fmt: skip


class Photo(NamedTuple):
    path: Path
    class_name: str
    digest: str


@dataclasses.dataclass(frozen=True)
class Photos:
    paths: Sequence[Path]
    labels: np.ndarray
    size: int
    crop_fraction: float = CROP_FRACTION

    def plain(self, indices: np.ndarray) -> np.ndarray:
        def load(index: int) -> np.ndarray:
            return images.centre_crop(self.paths[index], self.size, self.crop_fraction)

        return np.stack(images.in_parallel(load, indices))

    def cropped(self, indices: np.ndarray, crops: Sequence[images.Crop]) -> np.ndarray:
        def load(row: int) -> np.ndarray:
            return images.cropped(self.paths[indices[row]], self.size, crops[row])

        return np.stack(images.in_parallel(load, range(len(indices))))


def load(data_dir: str, size: int, earlier: Split) -> Dataset:
    """Reads a folder for training. Photos that are in `earlier` stay on their side of the split."""
    root = Path(data_dir).expanduser()
    parts = {name: _scan(folder) for name, folder in _part_folders(root).items()}
    if "train" not in parts:
        raise UserError(f"{root} has no train/ folder beside its validation or test folder.")
    class_names = tuple(sorted({photo.class_name for photo in parts["train"]}))
    if len(class_names) < 2:
        raise UserError(
            f"{root} holds one class only, {class_names[0]}. Give each class a folder of its own."
        )
    if len(parts) == 1:
        parts = _stratified_split(parts["train"], earlier)
        if not parts["validation"]:
            raise UserError(f"{root} has too few different photos to hold any out for validation.")

    sets = {name: _photos(part, class_names, size) for name, part in parts.items()}
    validation_name = "validation" if "validation" in sets else "test"
    stored = {
        name: {_normal(photo.path.relative_to(root).as_posix()): photo.digest for photo in part}
        for name, part in parts.items()
    }
    fingerprint = _digest(json.dumps([stored["train"], stored[validation_name]]).encode())
    title = f"the photos in {root}"
    return Dataset(title, class_names, sets, fingerprint, size, CROP_FRACTION, stored)


def load_for_scoring(data_dir: str, size: int, run: Split) -> Dataset:
    """Reads only the part that eval scores. `run` is the model's split."""
    folders = _part_folders(Path(data_dir).expanduser())
    name: str = next(name for name in ("test", "validation", "train") if name in folders)
    photos = _scan(folders[name])
    if name == "train":
        trained, held_out = set(run.get("train", ())), set(run.get("validation", ()))
        present = {photo.digest for photo in photos}
        # By content, so that the run's own folder is recognised after a move.
        if 2 * len(present & trained) > len(trained) and present & held_out:
            name, photos = "validation", [photo for photo in photos if photo.digest in held_out]
        else:
            name = "all"
    class_names = tuple(sorted({photo.class_name for photo in photos}))
    parts = {name: _photos(photos, class_names, size)}
    return Dataset(f"the photos in {data_dir}", class_names, parts, input_size=size)


def describe_change(before: dict[str, dict[str, str]], after: dict[str, dict[str, str]]) -> str:
    old, new = (
        {k: v for part in split.values() for k, v in part.items()} for split in (before, after)
    )
    changes = {
        "added": sorted(new.keys() - old.keys()),
        "removed": sorted(old.keys() - new.keys()),
        "changed": [path for path in new if old.get(path, new[path]) != new[path]],
    }
    return "; ".join(f"{what} {listing(paths, 3)}" for what, paths in changes.items() if paths)


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def _normal(name: str) -> str:
    """macOS stores accents apart from their letters. The name must still match."""
    return unicodedata.normalize("NFC", name)


def _subfolders(folder: Path) -> list[Path]:
    return sorted(p for p in folder.iterdir() if p.is_dir() and not images.is_clutter(p.name))


def _part_folders(root: Path) -> dict[str, Path]:
    if not root.is_dir():
        raise UserError(f"{root} is not a folder. Give --data_dir, with one folder for each class.")
    subfolders = _subfolders(root)
    parts: dict[str, Path] = {}
    for folder in subfolders:
        # A folder that holds photos and no class folders is a class, even if it is called "train".
        if (name := _PARTS.get(folder.name.lower())) and _subfolders(folder):
            if name in parts:
                raise UserError(f"{parts[name]} and {folder} are both {name} folders. Keep one.")
            parts[name] = folder
    if not parts:
        return {"train": root}
    others = [f for f in subfolders if f not in parts.values() and any(images.find_images(f))]
    if len(parts) == 1 and (strays := [f.name for f in others if f.name.lower() not in _PARTS]):
        [part] = parts.values()
        raise UserError(
            f"It is unclear whether {part} is a class beside {listing(strays)}, or holds the "
            "classes. If it is a class, rename it. Otherwise give it as --data_dir."
        )
    if others:
        note(f"Not used, as they are no folders of classes to train or test on: {listing(others)}.")
    return parts


def _scan(folder: Path) -> list[Photo]:
    """Lists a folder's photos, and decodes each once so that a broken one is found now."""
    files = []
    for class_folder in _subfolders(folder):
        paths = list(images.find_images(class_folder))
        if not paths:
            raise UserError(f"The class {class_folder} is empty. Add images, or remove the folder.")
        files += [(path, _normal(class_folder.name)) for path in paths]
    if not files:
        raise UserError(
            f"{folder} has no class folders. Put each class's images in a folder there."
        )

    with progress(total=len(files), desc=f"Checking {folder}", unit=" photos") as bar:

        def check(file: tuple[Path, str]) -> Photo | str:
            bar.update()
            try:
                images.read_image(file[0], enough=1)
            except UserError as error:
                return str(error)
            return Photo(*file, _digest(file[0].read_bytes()))

        results = images.in_parallel(check, files)
    if broken := [f"\n  {result}" for result in results if isinstance(result, str)]:
        rest = f"\n  and {len(broken) - 20:,} more." if len(broken) > 20 else ""
        raise UserError("Mend or remove these unreadable images:" + "".join(broken[:20]) + rest)
    return [result for result in results if isinstance(result, Photo)]


def _stratified_split(photos: list[Photo], earlier: Split) -> dict[str, list[Photo]]:
    """Holds out a fifth of each class. It goes by content, so copies land on the same side."""
    by_class: dict[str, set[str]] = {}
    for photo in photos:
        by_class.setdefault(photo.class_name, set()).add(photo.digest)
    trained, held_out = set(earlier.get("train", ())), set(earlier.get("validation", ()))
    for digests in by_class.values():
        wanted = max(round(_HELD_OUT * len(digests)), 1) if len(digests) > 1 else 0
        lacking = max(wanted - len(digests & held_out), 0)
        held_out.update(sorted(digests - trained - held_out)[:lacking])
    return {
        "train": [photo for photo in photos if photo.digest not in held_out],
        "validation": [photo for photo in photos if photo.digest in held_out],
    }


def _photos(photos: list[Photo], class_names: Sequence[str], size: int) -> Photos:
    labels = {name: label for label, name in enumerate(class_names)}
    if stray := next((photo for photo in photos if photo.class_name not in labels), None):
        raise UserError(
            f"{stray.path} is of the class {stray.class_name}, which training lacks. "
            f"The classes are {listing(class_names, 10)}."
        )
    numbers = np.array([labels[photo.class_name] for photo in photos], np.int32)
    return Photos([photo.path for photo in photos], numbers, size)
