"""Images and labels as arrays in .npz files, under Keras's or MedMNIST's names."""

import io
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from trainkit.console import listing
from trainkit.data import names, tree
from trainkit.data.names import TRAIN, Entry
from trainkit.data.tree import File, Row
from trainkit.errors import UserError

_KINDS = {
    **dict.fromkeys(("x", "data", "image", "images", "img", "imgs"), "images"),
    **dict.fromkeys(("y", "label", "labels", "target", "targets"), "labels"),
}
_CHANNELS = (1, 3, 4)


def read(files: Sequence[File]) -> tuple[list[Entry], list[str]]:
    found: dict[tuple[str, str], tuple[str, np.ndarray]] = {}
    unused = []
    for file in files:
        for key, array in _arrays_in(file).items():
            if not (kinds := [_KINDS[word] for word in names.words(key) if word in _KINDS]):
                unused.append(key)
                continue
            stem = Path(str(file)).stem if len(files) > 1 else ""
            part, title = names.part_named(key) or names.part_named(stem) or TRAIN, f"{file}:{key}"
            if (other := found.setdefault((part, kinds[-1]), (title, array))[0]) != title:
                raise UserError(
                    f"{other} and {title} are both {part} {kinds[-1]}. Give --data_dir one file, "
                    "with one such array."
                )

    entries, sources = list[Entry](), []
    for part in names.PARTS:
        if (part, "images") in found and (part, "labels") not in found:
            unused.append(f"{found[part, 'images'][0]} (no labels)")
        elif (part, "images") in found:
            title, images = found[part, "images"]
            labels, images = _class_names(*found[part, "labels"]), _as_nhwc(title, images)
            if len(labels) != len(images):
                raise UserError(f"{title} has {len(images):,} images, but {len(labels):,} labels.")
            sources.append(f"{part} in {title}")
            entries += [
                Entry(Row(images, row, title), f"{label}/{part}[{row}]", label, part)
                for row, label in enumerate(labels)
            ]
    if not entries:
        held = listing([*(title for title, _ in found.values()), *unused], 10)
        raise UserError(
            f"{files[0]} needs arrays called x_train and y_train, or train_images and "
            f"train_labels. It has {held or 'none'}."
        )
    notes = [f"Layout: arrays, with {', '.join(sources)}."]
    return entries, notes + [f"Not used: {listing(unused)}."] * bool(unused)


def _arrays_in(file: File) -> dict[str, np.ndarray]:
    try:
        with np.load(file if isinstance(file, Path) else io.BytesIO(file.read_bytes())) as stored:
            return dict(stored)
    except MemoryError:
        raise UserError(f"{file} does not fit in memory. Save its images as files.") from None
    except Exception as error:  # A damaged archive can raise anything.
        is_pickled = "Object arrays" in str(error)
        cause = "it holds Python objects, which could run code" if is_pickled else "it is damaged"
        raise UserError(
            f"{file} cannot be read: {cause}. Save plain arrays with np.savez."
        ) from error


def _as_nhwc(title: str, images: np.ndarray) -> np.ndarray:
    if images.ndim == 3:
        images = images[..., None]
    elif images.ndim == 4 and images.shape[3] not in _CHANNELS and images.shape[1] in _CHANNELS:
        images = images.transpose(0, 2, 3, 1)
    if images.ndim != 4 or images.shape[3] not in _CHANNELS or min(images.shape[1:3]) < 4:
        raise UserError(
            f"{title} has the shape {list(images.shape)}. Images are [n, height, width], or "
            "[n, height, width, 3] in colour. Reshape them so."
        )
    is_binary = images.dtype.kind in "ui" and images.size and (images.min(), images.max()) == (0, 1)
    return images.astype(bool) if is_binary else images


def _class_names(title: str, labels: np.ndarray) -> list[str]:
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    elif labels.ndim == 2 and np.isin(labels, (0, 1)).all() and (labels.sum(axis=1) == 1).all():
        labels = labels.argmax(axis=1)
    if labels.ndim != 1:
        raise UserError(
            f"{title} has the shape {list(labels.shape)}, but an image takes one label."
        )
    if labels.dtype.kind in "SU":
        texts = (
            text.decode(errors="replace") if isinstance(text, bytes) else text
            for text in labels.tolist()
        )
        return [tree.normal(text.strip()) for text in texts]
    if labels.dtype.kind not in "buif" or not np.isfinite(labels).all() or (labels % 1).any():
        raise UserError(f"{title} must hold whole numbers or names, one class for each image.")
    return [str(int(label)) for label in labels]
