"""What is worth knowing about a set of photos before training on it."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from trainkit.console import listing, printable
from trainkit.data import levels
from trainkit.data.names import PARTS, TRAIN, Entry
from trainkit.data.split import Kin
from trainkit.data.survey import Photo, Survey


class Finding(NamedTuple):
    kind: str
    text: str  # It follows the number of cases.
    cases: Sequence[Sequence[Photo | Entry]]

    def lines(self, examples: int) -> list[str]:
        cases = [listing((photo.source for photo in case), 3) for case in self.cases[:examples]]
        rest = [f"and {len(self.cases) - examples:,} more"] * (0 < examples < len(self.cases))
        return [
            f"{len(self.cases):,} {self.text}{':' if cases else '.'}",
            *(f"  {case}" for case in cases + rest),
        ]


def of(found: Survey, kin: Kin, left_out: list[Photo]) -> list[Finding]:
    def each(photos: list[Photo]) -> list[list[Photo]]:
        return [[photo] for photo in photos]

    copies, photos = kin.copies(found.photos), found.photos
    is_mixed = [len({photo.class_name for photo in case}) > 1 for case in copies]
    plain = [case for case, mixed in zip(copies, is_mixed, strict=True) if not mixed]
    findings = [
        Finding("broken", "image(s) cannot be read", [[entry] for entry in found.broken]),
        Finding(
            "mask",
            "file(s) are masks of the photos beside them, and are not used",
            each(found.masks),
        ),
        Finding("blank", "image(s) are blank", each([p for p in photos if p.is_blank])),
        Finding(
            "pages",
            "TIFF file(s) have several pages, of which the first is used",
            each([p for p in photos if p.pages > 1]),
        ),
        Finding(
            "two labels",
            "photo(s) occur under two labels, exactly or nearly",
            [c for c, mixed in zip(copies, is_mixed, strict=True) if mixed],
        ),
        Finding(
            "exact duplicate",
            "photo(s) have exact duplicates",
            [c for c in plain if len({p.digest for p in c}) < len(c)],
        ),
        Finding(
            "near duplicate",
            "photo(s) have near duplicates",
            [c for c in plain if len({p.digest for p in c}) > 1],
        ),
        *leaks(left_out),
    ]
    return [finding for finding in findings if finding.cases]


def leaks(left_out: list[Photo]) -> list[Finding]:
    return [
        Finding(
            "left out",
            f"{f'{part} ' * (part in PARTS)}image(s) are left out of the score, because training "
            "has them too, or a near duplicate"
            f"{', or their group' * any(photo.group for photo in left_out)}",
            [[photo] for photo in left_out if photo.part == part],
        )
        for part in dict.fromkeys(photo.part for photo in left_out)
    ]


def white_level(photos: list[Photo]) -> float:
    return max((photo.level for photo in photos if photo.part == TRAIN), default=0)


def remarks(photos: list[Photo], kin: Kin, white: float) -> Iterator[str]:
    if deep := Counter(photo.level for photo in photos if photo.level):
        held = levels.describe(white) if white else "each file's own, as training has none"
        yield f"{deep.total():,} image(s) have more than 8 bits. The white level is {held}."
    if len(deep) > 1:
        examples = {photo.level: photo.source for photo in reversed(photos)}
        yield "Their levels are mixed. Unless some are just darker, convert them to one level:"
        for level, count in sorted(deep.items()):
            yield f"  {count:,} fit {levels.describe(level)}, such as {examples[level]}"
    if kin.uniform_classes:
        yield (
            f"Most images of {listing(kin.uniform_classes)} look alike, so only their exact copies "
            "can be told. If they show one object, the score says little about others."
        )


def class_table(
    class_names: Sequence[str], counts: Mapping[str, Sequence[int]], most: int | None = None
) -> list[str]:
    rows = [
        (printable(name), [part[i] for part in counts.values()])
        for i, name in enumerate(class_names)
    ]
    if most and len(rows) > most:
        others = [sum(part[most - 1 :]) for part in counts.values()]
        rows[most - 1 :] = [(f"{len(rows) - most + 1:,} more classes", others)]
    rows.append(("all", [sum(part) for part in counts.values()]))
    width = max(5, *(len(name) for name, _ in rows))
    return [
        f"  {'class':{width}}" + "".join(f"{part:>12}" for part in counts),
        *(f"  {name:{width}}" + "".join(f"{count:12,}" for count in row) for name, row in rows),
    ]
