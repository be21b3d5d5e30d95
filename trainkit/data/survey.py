"""Decodes each image once before it is used, and finds those that are broken or are masks."""

import re
from pathlib import PurePosixPath
from typing import NamedTuple

import numpy as np
from PIL import Image

from trainkit.console import progress
from trainkit.data import decoding, images, likeness
from trainkit.data.names import Entry
from trainkit.data.tree import Row, Source
from trainkit.errors import UserError

_MASK_ENDING = r"[-_ .](mask|gt|seg|segmentation|label|annotation)([-_ ]?[0-9]+)?$"


class Photo(NamedTuple):
    source: Source
    name: str
    class_name: str
    part: str
    group: str
    digest: str
    look: np.ndarray
    level: float
    pages: int
    is_blank: bool
    flatness: float  # The share of its pixels that have one of its eight commonest colours.


class Survey(NamedTuple):
    photos: list[Photo]
    masks: list[Photo]
    broken: dict[Entry, str]  # Each with its reason.


def survey(entries: list[Entry]) -> Survey:
    with progress(total=len(entries), desc="Checking", unit=" images") as bar:

        def examine(entry: Entry) -> Photo | str:
            bar.update()
            try:
                return _photo(entry)
            except UserError as error:
                return str(error)

        results = images.in_parallel(examine, entries)
    photos = [result for result in results if isinstance(result, Photo)]
    masks = _masks(photos)
    return Survey(
        [photo for photo in photos if photo.name not in masks],
        [photo for photo in photos if photo.name in masks],
        {e: result for e, result in zip(entries, results, strict=True) if isinstance(result, str)},
    )


def _photo(entry: Entry) -> Photo:
    image, level, pages, digest = decoding.read(entry.source, enough=64)
    sample = np.asarray(image.resize((32, 32), Image.Resampling.NEAREST)) @ [2**16, 2**8, 1]
    flatness = np.sort(np.unique(sample, return_counts=True)[1])[-8:].sum() / sample.size
    is_blank = all(high - low <= 2 for low, high in np.array(image.getextrema()))
    return Photo(*entry, digest, likeness.look_of(image), level, pages, is_blank, flatness)


def _masks(photos: list[Photo]) -> set[str]:
    """x_mask.png beside x.png is one. So is x.png beside x.jpg, if it has a mask's few colours."""
    namesakes: dict[tuple[PurePosixPath, str], list[Photo]] = {}
    for photo in (photo for photo in photos if not isinstance(photo.source, Row)):
        place = PurePosixPath(photo.name.lower())
        namesakes.setdefault((place.parent, re.sub(_MASK_ENDING, "", place.stem)), []).append(photo)
    masks = set()
    for (_, stem), files in namesakes.items():
        plain = [photo for photo in files if PurePosixPath(photo.name.lower()).stem == stem]
        if plain and len(files) > 1:
            real = min(
                plain, key=lambda p: (p.flatness, not p.name.lower().endswith(("jpg", "jpeg")))
            )
            least = {photo.name: 0.9 for photo in plain}  # A name can say what the colours do not.
            masks |= {
                p.name for p in files if p is not real and p.flatness > least.get(p.name, 0.5)
            }
    return masks
