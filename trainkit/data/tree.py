"""Lists the files in a folder or a zip archive, without the clutter that programs leave there."""

import dataclasses
import os
import re
import stat
import unicodedata
import zipfile
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np
from PIL import Image

from trainkit.errors import UserError

IMAGE_SUFFIXES = frozenset(
    ".jpg .jpeg .jpe .jfif .mpo .png .gif .bmp .webp .tif .tiff .ppm .pgm .pbm .pnm .avif .heic "
    ".heif .hif".split()
)
_OUR_PICTURES = re.compile(
    r"(curves|confusion_matrix|mistakes|contact_sheet|look_alikes|comparison|first_filters"
    r"|training_batch|layer_responses|feature_maps_\d+|reliability|suspect_labels|.*\.heat)\.png"
)
_CLUTTER = {"__macosx", "__pycache__", "@eadir", "@__thumb", "@recycle", "#recycle", "#snapshot",
            "$recycle.bin", "system volume information", "thumbs.db", "desktop.ini"}  # fmt: skip
_SIGNS_OF_A_RUN = (".lock", "settings.json", "checkpoint", "events.out.", "model.ckpt")


@dataclasses.dataclass(frozen=True)
class Member:
    archive: zipfile.ZipFile
    info: zipfile.ZipInfo
    name: str

    def read_bytes(self) -> bytes:
        if self.info.flag_bits & 1:
            raise OSError("it needs a password. Unpack the archive first")
        return self.archive.read(self.info)

    def __str__(self) -> str:
        return f"{self.archive.filename}/{self.name}"


@dataclasses.dataclass(frozen=True, eq=False)
class Row:
    """One image of an array."""

    images: np.ndarray
    number: int
    array_name: str

    def read_bytes(self) -> bytes:
        return bytes(self.images[self.number].tobytes())

    def __str__(self) -> str:
        return f"{self.array_name}[{self.number}]"


@dataclasses.dataclass(frozen=True, eq=False)
class Held:
    """An image that a script holds: the content of its file, or else its pixels."""

    content: bytes | Image.Image
    name: str

    def read_bytes(self) -> bytes:
        return self.content if isinstance(self.content, bytes) else b""

    def __str__(self) -> str:
        return self.name


File = Path | Member
Source = File | Row | Held


class Tree(NamedTuple):
    root: Path
    files: dict[PurePosixPath, File]  # By their place below the root.
    empty_folders: list[PurePosixPath]
    passed_over: list[str]


def size_of(file: Source) -> int:
    if isinstance(file, Row):
        return int(file.images[file.number].nbytes)
    if isinstance(file, Held):
        return len(file.read_bytes())
    if isinstance(file, Member):
        return file.info.file_size
    if not stat.S_ISREG((status := file.stat()).st_mode):  # Opening a pipe would wait for ever.
        raise OSError("it cannot be listed" if file.is_dir() else "it is no ordinary file")
    return status.st_size


def is_image(path: Path | PurePosixPath) -> bool:
    return path.suffix.lower() in IMAGE_SUFFIXES and not _OUR_PICTURES.fullmatch(path.name)


def is_clutter(name: str) -> bool:
    return name.startswith((".", "~$")) or name.lower() in _CLUTTER


def normal(name: str) -> str:
    """macOS stores accents apart from their letters. The name must still match."""
    return unicodedata.normalize("NFC", name)


def walk(folder: Path, passed_over: list[str], _inside: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Yields the files below a folder by name, and the folders that are empty or closed to us."""
    try:
        entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
    except OSError:
        yield folder
        return
    names, real = [entry.name for entry in entries], folder.resolve()
    if _inside and (cause := _why_not_data(folder, names, real, _inside)):
        passed_over.append(f"{folder} ({cause})")
        return
    if not (entries := [entry for entry in entries if not is_clutter(entry.name)]):
        yield folder
    for entry in entries:
        if os.path.isdir(entry) if entry.is_symlink() else entry.is_dir():
            yield from walk(folder / entry.name, passed_over, (*_inside, real))
        else:
            yield folder / entry.name


def _why_not_data(folder: Path, names: list[str], real: Path, inside: tuple[Path, ...]) -> str:
    if any(outer.is_relative_to(real) for outer in inside):
        return "a link to a folder above it"
    if folder.name.startswith("logs_") and any(n.startswith(_SIGNS_OF_A_RUN) for n in names):
        return "a run"
    if "pyvenv.cfg" in names or {"cifar10_train.py", "trainkit"} <= set(names):
        return "a program"
    return ""


def find_images(folder: Path) -> Iterator[Path]:
    """A folder that cannot be listed is yielded itself, so that reading it reports that."""
    for path in walk(folder, []):
        if not _can_list(path) if os.path.isdir(path) else is_image(path):
            yield path


def _can_list(folder: Path) -> bool:
    try:
        os.scandir(folder).close()
    except OSError:
        return False
    return True


def of_folder(root: Path) -> Tree:
    tree = Tree(root, {}, [], [])
    for path in walk(root, tree.passed_over):
        place = PurePosixPath(normal(path.relative_to(root).as_posix()))
        if not os.path.isdir(path):
            tree.files[place] = path
        elif _can_list(path):
            tree.empty_folders.append(place)
        else:
            raise UserError(f"{path} cannot be listed. Change its permissions, or move it away.")
    return tree


def of_zip(path: Path) -> Tree:
    """The archive is read where it lies. Nothing is unpacked, so its names do no harm."""
    try:
        archive = zipfile.ZipFile(path)
    except (zipfile.BadZipFile, UnicodeDecodeError) as error:
        raise UserError(f"{path} is truncated, or is no zip archive.") from error
    files: dict[PurePosixPath, File] = {}
    for info in archive.infolist():
        name = info.filename.replace("\\", "/")
        if not info.flag_bits & 0x800:  # macOS and Linux write UTF-8 without saying so.
            spelt = name.encode("cp437", "replace").decode(errors="replace")
            name = name if "\ufffd" in spelt or "?" in spelt else spelt
        place = PurePosixPath(normal(name).lstrip("/"))
        if not name.endswith("/") and not any(map(is_clutter, place.parts)):
            files[place] = Member(archive, info, str(place))
    return Tree(path, dict(sorted(files.items())), [], [])
