"""Works out, from the names of the files alone, each image's class and part."""

import re
from collections import Counter
from collections.abc import Collection
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from trainkit.console import listing
from trainkit.data import arrays, names, table, tree
from trainkit.data.names import TRAIN, Entry
from trainkit.data.tree import Tree
from trainkit.errors import UserError


class Layout(NamedTuple):
    entries: list[Entry]
    notes: list[str]  # How it was read, and what was left.
    has_labels_as_values: bool = False  # Then 2 comes before 10.


class Folder(NamedTuple):
    """Only folders that have images somewhere below them are listed."""

    place: PurePosixPath
    images: list[PurePosixPath]
    folders: dict[str, "Folder"]

    @property
    def name(self) -> str:
        return self.place.name

    def all_images(self) -> list[PurePosixPath]:
        below = (image for folder in self.folders.values() for image in folder.all_images())
        return sorted([*self.images, *below])


class _NoClasses(UserError):
    """The folders do not give the classes. A table still may."""


def read(data_dir: str, known: Collection[str] = ()) -> Layout:
    """`known` are a model's classes. They settle what would otherwise be ambiguous."""
    layout = _of_place(data_dir, known)
    entries = [_with_its_original(entry) for entry in layout.entries]
    if entries != layout.entries:
        layout.notes.append("Training images that Roboflow has made from one photo form a group.")
    return layout._replace(entries=entries)


def _with_its_original(entry: Entry) -> Entry:
    """Roboflow stores turned and mirrored copies, which their content does not give away."""
    found = re.fullmatch(r"(.+)\.rf\.[0-9a-f]{8,}\.\w+", entry.name.rpartition("/")[2])
    if not found or entry.group or entry.part != TRAIN:
        return entry
    return entry._replace(group=f"{entry.class_name}/{found[1]}")


def _of_place(data_dir: str, known: Collection[str]) -> Layout:
    path = Path(data_dir).expanduser()
    if path.is_file() and path.suffix.lower() == ".npz":
        return Layout(*arrays.read([path]), True)
    if path.is_file() and table.is_table(path):
        files = tree.of_folder(path.parent)
        tables = table.beside(files, PurePosixPath(tree.normal(path.name)))
        return Layout(*table.entries(tables, files), True)
    if not path.is_dir() and not (path.is_file() and path.suffix.lower() == ".zip"):
        raise UserError(f"{path} is not a folder, nor a .zip, .csv or .npz file. Check --data_dir.")
    files = tree.of_folder(path) if path.is_dir() else tree.of_zip(path)
    layout = _of_tree(files, known)
    if files.passed_over:
        layout.notes.append(f"Passed over: {listing(files.passed_over)}.")
    return layout


def _of_tree(files: Tree, known: Collection[str]) -> Layout:
    if not any(map(tree.is_image, files.files)):
        if stored := [file for place, file in files.files.items() if place.suffix == ".npz"]:
            return Layout(*arrays.read(stored), True)
        archives = [place for place in files.files if place.suffix.lower() == ".zip"]
        advice = (
            f" To read an archive, name it: --data_dir={files.root / archives[0]}"
            if archives
            else ""
        )
        raise UserError(
            f"{files.root} holds no images{_other_files(files, '', ', only ')}.{advice}"
        )
    tables = table.find(files)
    try:
        by_folders = _Folders(files, known).layout()
    except _NoClasses as error:
        if tables:
            return Layout(*table.entries(tables, files), True)
        if others := [place for place in files.files if table.is_table(place)]:
            cause = f"No column of {listing(others, 3)} names these images with their labels."
            raise UserError(f"{error}\n{cause}") from None
        raise
    if not tables:
        return by_folders
    if table.beats_folders(tables, by_folders.entries):
        return Layout(*table.entries(tables, files, by_folders.entries), True)
    unused = listing(each.file for each in tables)
    by_folders.notes.append(
        f"Not used: {unused}. To take labels from a table, give it as --data_dir."
    )
    return by_folders


def _other_files(files: Tree, below: str, lead: str) -> str:
    others = (p for p in files.files if p.is_relative_to(below) and not tree.is_image(p))
    kinds = Counter(place.suffix.lower() or place.name for place in others).most_common()
    return lead + listing(f"{count:,} {kind}" for kind, count in kinds) if kinds else ""


class _Folders:
    """Classes as folders: directly, or under or over the folders of the parts."""

    def __init__(self, files: Tree, known: Collection[str]) -> None:
        self._tree, self._known, self._unused = files, set(known), list[str]()
        self._root = Folder(PurePosixPath(), [], {})
        for place in filter(tree.is_image, files.files):
            folder = self._root
            for name in place.parts[:-1]:
                if name not in folder.folders:
                    folder.folders[name] = Folder(folder.place / name, [], {})
                folder = folder.folders[name]
            folder.images.append(place)
        self._drop_masks(self._root)

    def _path(self, folder: Folder) -> Path:
        return self._tree.root / folder.place

    def _drop_masks(self, folder: Folder) -> None:
        """Without images/ or train/ beside it, a folder called mask is a class."""
        parts = [f for f in folder.folders.values() if names.is_only_a_part(f.name) and f.folders]
        if parts or any(map(names.is_only_images, folder.folders)):
            for name in list(filter(names.is_for_masks, folder.folders.keys() - self._known)):
                self._unused.append(f"{self._path(folder.folders.pop(name))} (masks)")
        for inner in folder.folders.values():
            self._drop_masks(inner)

    def layout(self) -> Layout:
        top = self._unwrapped(self._root)
        parts, entries = self._parts(top), list[Entry]()
        for part, folder in parts.items():
            for each in self._classes(folder):
                entries += self._entries(each, each.name, part)
        places = [f"{part} in {self._path(folder)}" for part, folder in parts.items()]
        how = f"one folder a class, with {', '.join(places)}"
        if parts == {TRAIN: top}:
            how = f"one folder a class, in {self._path(top)}"
            if nested := self._parts_inside_classes(top):
                entries, how = nested, f"{how}, and a folder for each part inside each class"
        notes = [f"Layout: {how}."]
        if self._unused:
            notes.append(f"Not used: {listing(self._unused)}.")
        if others := _other_files(self._tree, "", "Files that are not images: "):
            notes.append(f"{others}.")
        return Layout(entries, notes)

    def _entries(self, folder: Folder, class_name: str, part: str) -> list[Entry]:
        files = self._tree.files
        return [Entry(files[place], str(place), class_name, part) for place in folder.all_images()]

    def _note_loose(self, folder: Folder) -> None:
        if folder.images:
            self._unused.append(f"{len(folder.images):,} image(s) directly in {self._path(folder)}")

    def _unwrapped(self, folder: Folder) -> Folder:
        while len(folder.folders) == 1:
            [inner] = folder.folders.values()
            if not inner.folders or inner.name in self._known or names.is_only_a_part(inner.name):
                break
            self._note_loose(folder)
            folder = inner
        return folder

    def _inside_part(self, folder: Folder) -> Folder:
        """As in seg_train/seg_train/, or train/images/."""
        while len(folder.folders) == 1:
            [inner] = folder.folders.values()
            is_wrapper = names.part_named(inner.name) or names.is_for_images(inner.name)
            if inner.name in self._known or not (inner.folders or is_wrapper):
                break
            self._note_loose(folder)
            folder = inner
        return folder

    def _parts(self, top: Folder) -> dict[str, Folder]:
        named: dict[str, list[Folder]] = {}
        for name, folder in top.folders.items():
            if name not in self._known and (part := names.part_named(name)):
                named.setdefault(part, []).append(folder)
        parts: dict[str, Folder] = {}
        for part, folders in named.items():
            # A folder that holds photos and no class folders is a class, even if called "train".
            folders = [folder for folder in folders if self._inside_part(folder).folders]
            folders = [f for f in folders if names.is_only_a_part(f.name)] or folders
            if len(folders) > 1:
                first, second = map(self._path, folders[:2])
                raise UserError(f"{first} and {second} are both {part} folders. Rename one.")
            if folders:
                parts[part] = folders[0]

        others = [folder for folder in top.folders.values() if folder not in parts.values()]
        strays = [f.name for f in others if not names.part_named(f.name) and "pred" not in f.name]
        if len(parts) == 1 and strays:
            [folder] = parts.values()
            if names.is_only_a_part(folder.name):
                raise _NoClasses(
                    f"It is unclear whether {self._path(folder)} is a class beside "
                    f"{listing(strays)}, or holds the classes. If it is a class, rename it. "
                    "Otherwise give it as --data_dir."
                )
            parts = {}
        if not parts:
            self._refuse_false_classes(top)
            return {TRAIN: top}
        self._note_loose(top)
        self._unused += [f"{self._path(f)} (no part with class folders)" for f in others]
        return {part: self._inside_part(parts[part]) for part in names.PARTS if part in parts}

    def _refuse_false_classes(self, top: Folder) -> None:
        folders = {k: v for k, v in top.folders.items() if k not in self._known}
        parts = {name for name in folders if names.part_named(name)}
        clearly = {names.part_named(name) for name in parts if names.is_only_a_part(name)}
        if len(clearly) > 1 or (parts and len(parts) == len(top.folders)):
            raise _NoClasses(
                f"In {self._path(top)}, {listing(sorted(parts))} are parts of a split, but nothing "
                "gives their images' classes. Sort them into one folder a class, or put a CSV of "
                "file names and labels beside them."
            )
        inner = {frozenset(self._below_parts(folder)) for folder in folders.values()}
        shared = inner.pop() if len(inner) == 1 and len(folders) > 1 else frozenset()
        if len(shared) > 1 and not any(map(names.part_named, shared)):
            raise _NoClasses(
                f"In {self._path(top)}, {listing(folders)} each hold the folders "
                f"{listing(sorted(shared))}, so it is unclear which are the classes. If the outer "
                "ones are parts, name them train, val or test. If they are the classes, move them "
                "into a new folder called train."
            )

    def _below_parts(self, folder: Folder) -> list[str]:
        """The names of its folders. For batch1/train/cats, that is cats."""
        parts = [inner for inner in folder.folders.values() if names.is_only_a_part(inner.name)]
        return [name for part in parts for name in part.folders] or list(folder.folders)

    def _classes(self, folder: Folder) -> list[Folder]:
        if not folder.folders or (len(folder.folders) == 1 and not self._known):
            held = (
                f"one class only, {min(folder.folders)}" if folder.folders else "no class folders"
            )
            raise _NoClasses(
                f"{self._path(folder)} holds {held}. Give each class a folder of its own, or put "
                "a CSV of file names and labels beside the images."
            )
        for place in self._tree.empty_folders:
            if place.parent == folder.place:
                raise _NoClasses(
                    f"The class {self._tree.root / place} is empty. Add images to it, or move it "
                    "out of the data."
                )
        for inner in folder.folders.values():
            if len(again := (inner.folders.keys() & folder.folders.keys()) - {inner.name}) > 1:
                raise _NoClasses(
                    f"{self._path(inner)} holds the classes {listing(sorted(again))} again, so it "
                    "is no class itself. Give it as --data_dir, or move it out of the data."
                )
        self._note_loose(folder)
        depth = len(folder.place.parts)
        inside = (
            p for p in self._tree.files if p.is_relative_to(folder.place) and not tree.is_image(p)
        )
        beside = {
            p.parts[depth] for p in inside if len(p.parts) > depth + 1
        } - folder.folders.keys()
        self._unused += [f"{self._path(folder) / name} (no images)" for name in sorted(beside)]
        return [folder.folders[name] for name in sorted(folder.folders)]

    def _parts_inside_classes(self, top: Folder) -> list[Entry]:
        """As in cats/train/ and cats/test/."""
        pairs = [
            (outer, inner) for outer in top.folders.values() for inner in outer.folders.values()
        ]
        parts = [names.part_named(inner.name) for _, inner in pairs]
        is_loose = any(folder.images for folder in top.folders.values())
        if is_loose or not all(parts) or TRAIN not in parts or len(set(parts)) < 2:
            return []
        return [
            entry
            for (outer, inner), part in zip(pairs, parts, strict=True)
            for entry in self._entries(inner, outer.name, str(part))
        ]
