"""What the names of folders, tables, columns and arrays say about their content."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from trainkit.data.tree import Source

TRAIN, VALIDATION, TEST = PARTS = "train", "validation", "test"
_PART_WORDS = {
    **dict.fromkeys(("train", "training", "trn"), TRAIN),
    **dict.fromkeys(
        ("val", "valid", "validation", "validate", "dev", "eval", "evaluation"), VALIDATION
    ),
    **dict.fromkeys(("test", "testing", "tst"), TEST),
}
_FILLER = r"(sets?|data(set)?|images?|imgs?|photos?|files?|split)"


class Entry(NamedTuple):
    """One image, as a layout labels it."""

    source: Source
    name: str  # Without the data's own place, which may change.
    class_name: str
    part: str
    group: str = ""  # Images of one group belong on one side of a split.


def words(name: str) -> list[str]:
    """Of train_images, TrainImages or trainimages2017 alike."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    spaced = re.sub(rf"(?<=[a-z]){_FILLER}(?![a-z])", r" \1", spaced)
    return re.findall(r"[^\W\d_]+", spaced)


def part_named(name: str) -> str | None:
    """The part that a name such as seg_train or training_set speaks of, if of one alone."""
    parts = {_PART_WORDS[word] for word in words(name) if word in _PART_WORDS}
    return parts.pop() if len(parts) == 1 else None


def is_only_a_part(name: str) -> bool:
    """True of test_set, but not of test_tube."""
    rest = [word for word in words(name) if word not in _PART_WORDS]
    return bool(part_named(name)) and all(re.fullmatch(_FILLER, word) for word in rest)


def is_for_images(name: str) -> bool:
    """Whether it is a name such as images, batch_2 or scans_part_1, which no class would have."""
    return any(re.fullmatch(rf"{_FILLER}|part|batch", word) for word in words(name))


def is_only_images(name: str) -> bool:
    return re.fullmatch(rf"(jpe?g|png)? ?{_FILLER}", " ".join(words(name))) is not None


def is_for_masks(name: str) -> bool:
    pattern = r"masks?|gt|ground ?truth|seg(mentations?)?|annotations?|labels?"
    return re.fullmatch(pattern, " ".join(words(name))) is not None


def in_order(class_names: Iterable[str], *, as_numbers: bool) -> tuple[str, ...]:
    names = sorted(set(class_names))
    if as_numbers and all(re.fullmatch(r"-?[0-9]{1,18}", name) for name in names):
        names.sort(key=int)
    return tuple(names)
