"""Keeps copies of a photo on one side of a split, and out of the score where they are not."""

import base64
from collections import Counter
from collections.abc import Iterable
from pathlib import PurePosixPath

import numpy as np

from trainkit.data import likeness
from trainkit.data.dataset import Seen
from trainkit.data.names import TRAIN, VALIDATION
from trainkit.data.survey import Photo

_HELD_OUT = 0.2


def looks_to_store(photos: Iterable[Photo]) -> dict[str, list[str]]:
    return {
        p.digest: [p.class_name, base64.b64encode(p.look.data).decode(), p.group] for p in photos
    }


class Kin:
    """Which photos belong together, among these and those that a model has seen before."""

    def __init__(self, photos: list[Photo], seen: Seen) -> None:
        # The same photos give the same families in training and in eval, which reads fewer.
        stored = dict(sorted({**seen.looks, **looks_to_store(photos)}.items()))
        self._numbers = {digest: number for number, digest in enumerate(stored)}
        self._classes = [class_name for class_name, _, _ in stored.values()]
        self._looks = np.array(
            [np.frombuffer(base64.b64decode(v[1]), np.int8) for v in stored.values()]
        )
        self.pairs = self._without_stereotypes(likeness.near_pairs(self._looks))
        self._copies = likeness.families(len(stored), self.pairs)
        first: dict[str, int] = {}
        groups = [(group, number) for number, (_, _, group) in enumerate(stored.values())]
        groups += [(photo.group, self._numbers[photo.digest]) for photo in photos]
        grouped = [(first.setdefault(group, number), number) for group, number in groups if group]
        self._families = likeness.families(len(stored), np.array([*self.pairs, *grouped], int))
        self._groups = [group for _, _, group in stored.values()]
        self._seen, self._former = seen, self._former_digests(photos, seen)

    def _without_stereotypes(self, pairs: np.ndarray) -> np.ndarray:
        """If most of a class looks alike, that is the look of the class, and not of one photo."""
        families = likeness.families(len(self._classes), pairs).tolist()
        sizes, members = Counter(self._classes), Counter(zip(families, self._classes, strict=True))
        crowds = [key for key, count in members.items() if count > max(sizes[key[1]] / 2, 2)]
        self.uniform_classes = sorted(class_name for _, class_name in crowds)
        is_crowd = np.isin(families, [family for family, _ in crowds])
        return np.asarray(pairs[~is_crowd[pairs[:, 0]]])

    def _former_digests(self, photos: list[Photo], seen: Seen) -> dict[str, str]:
        """Recognises files that were saved again under their old name."""

        def stem(name: str) -> str:
            return str(PurePosixPath(name).with_suffix(""))

        before = {stem(name): d for part in seen.photos.values() for name, d in part.items()}
        known = set(before.values())
        namesakes = [(p, before[stem(p.name)]) for p in photos if stem(p.name) in before]
        if not seen.looks:  # Format 1 has names alone. Most must match, as 1.jpg is no rare name.
            is_same_folder = len(namesakes) > 0.9 * len(before)
            return {
                p.digest: old for p, old in namesakes if is_same_folder and p.digest not in known
            }
        return {
            photo.digest: old
            for photo, old in namesakes
            if photo.digest not in known
            and likeness.distance(photo.look, self._looks[self._numbers[old]]) < likeness.NEAR
        }

    def family(self, photo: Photo) -> int:
        """Shared by copies, and by the photos of a table's group."""
        return int(self._families[self._numbers[photo.digest]])

    def copies(self, photos: Iterable[Photo]) -> list[list[Photo]]:
        sets: dict[int, list[Photo]] = {}
        for photo in photos:
            sets.setdefault(self._copies[self._numbers[photo.digest]], []).append(photo)
        return [copies for copies in sets.values() if len(copies) > 1]

    def sides(self, photos: list[Photo]) -> list[str | None]:
        """The part that each photo was in before, or else that of one of its family."""
        own = {d: part for part in (VALIDATION, TRAIN) for d in self._seen.split.get(part, ())}
        shared = {self._families[self._numbers[d]]: p for d, p in own.items() if d in self._numbers}
        shared |= {
            self._families[self._numbers[d]]: TRAIN
            for d in self._seen.split.get(TRAIN, ())
            if d in self._numbers
        }
        return [
            own.get(self._former.get(photo.digest, photo.digest)) or shared.get(self.family(photo))
            for photo in photos
        ]

    def hold_out(self, photos: list[Photo]) -> list[Photo]:
        """Moves a fifth of each class to validation, by whole families and by content alone."""
        families: dict[int, set[tuple[str, str]]] = {}
        sides, fixed = self.sides(photos), dict[int, str]()
        sizes = Counter(name for name, _ in {(p.class_name, p.digest) for p in photos})
        held = Counter(
            c
            for c, _ in {
                (p.class_name, p.digest)
                for p, s in zip(photos, sides, strict=True)
                if s == VALIDATION
            }
        )
        for photo, side in zip(photos, sides, strict=True):
            families.setdefault(self.family(photo), set()).add((photo.class_name, photo.digest))
            if side and fixed.get(self.family(photo)) != TRAIN:
                fixed[self.family(photo)] = side
        wanted = {name: max(round(_HELD_OUT * size), 1) for name, size in sizes.items()}
        free = {
            f: Counter(name for name, _ in families[f]) for f in sorted(families) if f not in fixed
        }
        # First those that bring a class nearer to its fifth. Then any, for a class that has none.
        for is_last_resort in (False, True):
            for family, counts in free.items():
                gain = sum(
                    abs(wanted[c] - held[c]) - abs(wanted[c] - held[c] - n)
                    for c, n in counts.items()
                )
                helps = not all(held[c] for c in counts) if is_last_resort else gain > 0
                if (
                    family not in fixed
                    and helps
                    and all(held[c] + n < sizes[c] for c, n in counts.items())
                ):
                    fixed[family] = VALIDATION
                    held.update(counts)
        return [
            photo._replace(part=side or fixed.get(self.family(photo), TRAIN))
            for photo, side in zip(photos, sides, strict=True)
        ]

    def leaked(self, photos: list[Photo]) -> list[bool]:
        """Whether each photo, a copy with its label, or one of its group is or was trained on."""
        trained = {*self._seen.split.get(TRAIN, ()), *(p.digest for p in photos if p.part == TRAIN)}
        numbers = [self._numbers[digest] for digest in trained if digest in self._numbers]
        # A look-alike with another label flatters no score. It may be the part without its defect.
        copies = {(self._copies[number], self._classes[number]) for number in numbers}
        groups = {self._groups[number] for number in numbers} - {""}
        return [
            photo.digest in trained
            or self._former.get(photo.digest) in trained
            or (self._copies[self._numbers[photo.digest]], photo.class_name) in copies
            or photo.group in groups
            for photo in photos
        ]
