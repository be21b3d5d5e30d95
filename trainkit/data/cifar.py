"""Finds, downloads and reads the official CIFAR files, in the binary or the Python layout."""

import dataclasses
import gzip
import io
import os
import pickle
import re
import sys
import tarfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from trainkit.console import listing, note
from trainkit.errors import UserError
from trainkit.files import write_atomically

MIRROR_URL = "https://storage.googleapis.com/tensorflow/tf-keras-datasets/"
HOME_URL = "https://www.cs.toronto.edu/~kriz/"
_PIXELS = 32 * 32 * 3

LabelledImages = tuple[np.ndarray, np.ndarray]


@dataclasses.dataclass(frozen=True)
class Cifar:
    title: str
    archive: str
    sha256: str
    python_folder: str
    binary_folder: str
    train_files: tuple[str, ...]
    test_file: str
    binary_file_images: tuple[int, int]  # In each training file, and in the test file.
    label_bytes: int  # In a binary record. The last is the one that we use.
    label_key: str  # In a pickle.
    class_names: tuple[str, ...]

    @property
    def files(self) -> tuple[str, ...]:
        return (*self.train_files, self.test_file)


CIFAR10 = Cifar(
    title="CIFAR-10",
    archive="cifar-10-python.tar.gz",
    sha256="6d958be074577803d12ecdefd02955f39262c83c16fe9348329d7fe0b5c001ce",
    python_folder="cifar-10-batches-py",
    binary_folder="cifar-10-batches-bin",
    train_files=tuple(f"data_batch_{number}" for number in range(1, 6)),
    test_file="test_batch",
    binary_file_images=(10000, 10000),
    label_bytes=1,
    label_key="labels",
    class_names=tuple("airplane automobile bird cat deer dog frog horse ship truck".split()),
)

_CIFAR100_NAMES = """
    apple aquarium_fish baby bear beaver bed bee beetle bicycle bottle bowl boy bridge bus
    butterfly camel can castle caterpillar cattle chair chimpanzee clock cloud cockroach couch crab
    crocodile cup dinosaur dolphin elephant flatfish forest fox girl hamster house kangaroo
    keyboard lamp lawn_mower leopard lion lizard lobster man maple_tree motorcycle mountain mouse
    mushroom oak_tree orange orchid otter palm_tree pear pickup_truck pine_tree plain plate poppy
    porcupine possum rabbit raccoon ray road rocket rose sea seal shark shrew skunk skyscraper
    snail snake spider squirrel streetcar sunflower sweet_pepper table tank telephone television
    tiger tractor train trout tulip turtle wardrobe whale willow_tree wolf woman worm
"""

CIFAR100 = Cifar(
    title="CIFAR-100",
    archive="cifar-100-python.tar.gz",
    sha256="85cd44d02ba6437773c5bbd22e183051d648de2e7d6b014e1ef29b855ba677a7",
    python_folder="cifar-100-python",
    binary_folder="cifar-100-binary",
    train_files=("train",),
    test_file="test",
    binary_file_images=(50000, 10000),
    label_bytes=2,
    label_key="fine_labels",
    class_names=tuple(_CIFAR100_NAMES.split()),
)


BY_NAME = {"cifar10": CIFAR10, "cifar100": CIFAR100}


def find(cifar: Cifar, root: Path) -> Path | None:
    """Returns the folder of batch files, or the archive."""
    archives = [root / cifar.archive, root / cifar.archive.replace("python", "binary")]
    is_named_so = root.suffix in (".gz", ".tgz", ".tar") and ("100" in root.name) == (
        "100" in cifar.title
    )
    archive = next((path for path in [root] * is_named_so + archives if path.is_file()), None)
    for folder in (root / cifar.binary_folder, root / cifar.python_folder, root):
        present = [_batch_file(folder, name).is_file() for name in cifar.files]
        # An archive that somebody began to unpack is still whole.
        if all(present) or (any(present) and not archive):
            return folder
    return archive


def locate(cifar: Cifar, data_dir: str) -> Path:
    """Like find. If there is nothing, it downloads the archive, but never among other files."""
    root = Path(data_dir).expanduser()
    if found := root if root.is_file() else find(cifar, root):
        return found
    ours = r"\..*|cifar-100?-.*|tmp\w{8}|Thumbs.db|desktop.ini"  # An unfinished download is tmp...
    entries = sorted(os.listdir(root)) if root.exists() else []
    if others := [name for name in entries if not re.fullmatch(ours, name)]:
        raise UserError(
            f"{root} holds no {cifar.title}, but other things ({listing(others, 3)}), so nothing "
            f"is downloaded there. For {cifar.title}, give a new folder as --data_dir. For your "
            "own images, give --dataset=folder."
        )
    return _download(cifar, root)


def _batch_file(folder: Path, name: str) -> Path:
    return folder / (f"{name}.bin" if any(folder.glob("*.bin")) else name)


def _download(cifar: Cifar, root: Path) -> Path:
    import pooch  # Here, so that other commands start without waiting for them.
    import requests

    note(f"{root} holds no {cifar.title}. Downloading {MIRROR_URL}{cifar.archive}")
    pooch.get_logger().setLevel("ERROR")
    store = pooch.create(
        root, MIRROR_URL, registry={cifar.archive: cifar.sha256}, retry_if_failed=2
    )
    download = pooch.HTTPDownloader(sys.stderr.isatty(), chunk_size=2**16, timeout=(3, 30))
    try:
        archive = Path(store.fetch(cifar.archive, downloader=download))
    except (requests.RequestException, ValueError) as error:
        cause = "its checksum is wrong" if "SHA256" in str(error) else type(error).__name__
        raise UserError(
            f"Could not download {cifar.title} ({cause}). Fetch one of\n"
            f"  {MIRROR_URL}{cifar.archive}\n  {HOME_URL}{cifar.archive}\n"
            f"and put it in {root.absolute()}. Meanwhile, try the synthetic --dataset=shapes."
        ) from error
    archive.chmod(root.stat().st_mode & 0o664)  # It began as a temporary file, for us alone.
    return archive


def read(cifar: Cifar, data_dir: str) -> tuple[LabelledImages, LabelledImages]:
    """Returns the training and the test set, each as uint8 NHWC images and int32 labels."""
    source = locate(cifar, data_dir)
    if source.is_dir():
        parts = [read_file(cifar, _batch_file(source, name)) for name in cifar.files]
    else:
        members = {
            name.removesuffix(".bin"): _parse(cifar, source / name, content)
            for name, content in _archive_members(cifar, source)
        }
        parts = [members[name] for name in cifar.files]
    return concatenate(parts[:-1]), parts[-1]


def concatenate(parts: Sequence[LabelledImages]) -> LabelledImages:
    images, labels = zip(*parts, strict=True)
    return np.concatenate(images), np.concatenate(labels)


def read_file(cifar: Cifar, path: Path) -> LabelledImages:
    if not path.is_file():
        raise UserError(f"{path} is missing. Restore it, or give another --data_dir.")
    return _parse(cifar, path, path.read_bytes())


def unpack(cifar: Cifar, data_dir: str) -> None:
    """Puts the batch files beside the archive, for scripts that open them by name."""
    source = locate(cifar, data_dir)
    if source.is_file() and os.access(source.parent, os.W_OK):
        for name, content in _archive_members(cifar, source):
            folder = cifar.binary_folder if name.endswith(".bin") else cifar.python_folder
            (source.parent / folder).mkdir(exist_ok=True)
            write_atomically(source.parent / folder / name, content)


def _archive_members(cifar: Cifar, path: Path) -> Iterator[tuple[str, bytes]]:
    """Yields the batch files by name. The paths that an archive gives are never used."""
    missing = set(cifar.files)
    try:
        with tarfile.open(path) as archive:
            for member in archive:
                name = Path(member.name).name
                stem = name.removesuffix(".bin")
                if stem in missing and member.isfile() and (file := archive.extractfile(member)):
                    missing.remove(stem)
                    yield name, file.read()
    except (tarfile.TarError, EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise UserError(
            f"{path} is damaged, or is no {cifar.title} archive. To download one, give a new "
            "folder as --data_dir."
        ) from error
    if missing:
        raise UserError(f"{path} lacks {cifar.title}'s {', '.join(sorted(missing))}.")


def _parse(cifar: Cifar, path: Path, content: bytes) -> LabelledImages:
    try:
        if path.suffix == ".bin":
            count = cifar.binary_file_images[path.stem == cifar.test_file]
            expected = count * (cifar.label_bytes + _PIXELS)
            if len(content) != expected:
                raise ValueError(f"it has {len(content):,} bytes, not {expected:,}")
            records = np.frombuffer(content, np.uint8).reshape(count, -1)
            pixels, labels = records[:, cifar.label_bytes :], records[:, cifar.label_bytes - 1]
        else:
            batch = _ArrayUnpickler(io.BytesIO(content), encoding="latin1").load()
            batch = {k.decode() if isinstance(k, bytes) else k: v for k, v in batch.items()}
            pixels, labels = np.asarray(batch["data"]), np.asarray(batch[cifar.label_key])
        labels = labels.reshape(len(pixels))
        if pixels.dtype != np.uint8 or not np.isin(labels, range(len(cifar.class_names))).all():
            raise ValueError("its pixels or labels are out of range")
        images = _as_nhwc(pixels)
    except Exception as error:  # A damaged pickle can raise anything.
        raise UserError(f"{path} is truncated, or is no {cifar.title} batch: {error}.") from error
    return np.ascontiguousarray(images), labels.astype(np.int32)


def _as_nhwc(pixels: np.ndarray) -> np.ndarray:
    if pixels.shape[1:] == (32, 32, 3):
        return pixels
    if pixels.shape[1:] not in ((_PIXELS,), (3, 32, 32), (3, 32 * 32)):
        raise ValueError(f"its pixels have the shape {list(pixels.shape)}")
    return pixels.reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)


class _ArrayUnpickler(pickle.Unpickler):
    """Builds NumPy arrays and plain values, and so cannot run a file's own code."""

    def find_class(self, module: str, name: str) -> Any:
        module = module.replace("numpy.core", "numpy._core")
        allowed = {
            ("numpy", "ndarray"),
            ("numpy", "dtype"),
            ("numpy._core.multiarray", "_reconstruct"),
            ("numpy._core.multiarray", "scalar"),
            ("numpy._core.numeric", "_frombuffer"),
            ("_codecs", "encode"),
        }
        if (module, name) not in allowed:
            raise pickle.UnpicklingError(f"it asks to run {module}.{name}")
        return super().find_class(module, name)
