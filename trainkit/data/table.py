"""A CSV of file names and labels, as Kaggle gives it and as spreadsheets save it."""

import csv
import io
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from trainkit.console import listing
from trainkit.data import names, tree
from trainkit.data.names import TEST, TRAIN, Entry
from trainkit.data.tree import File, Tree
from trainkit.errors import UserError
from trainkit.tables import DELIMITERS, decoded

MAX_BYTES = 200_000_000
_ROWS_TO_RECOGNISE = 200
# Each is a list of ranks. A column of the first rank beats one of the second.
_LABELS = [
    "label|labels",
    "class|class name|classname|label name|category|target",
    "class id|category id|species|breed|diagnosis|dx|y",
]
_SPLITS = ["split", "set|subset|partition|usage|data set"]
_GROUPS = ["group|group id", "patient|patient id", "subject id|participant id", "lesion id"]
_SWITCHES = {"is valid": names.VALIDATION, "is val": names.VALIDATION, "is test": TEST}
_FILES = r"\b(id|file|filename|filepath|filepaths|path|image|img|photo|name|code)\b"
_NO_LABEL = {"", "nan", "n/a", "#n/a", "null", "?"}


class Index:
    """Finds the images that a cell names: by a path's end, with or without the suffix."""

    def __init__(self, files: Tree) -> None:
        self._places: dict[str, list[PurePosixPath]] = {}
        for place in filter(tree.is_image, files.files):
            for key in {self._key(place.name), self._key(place.stem)}:
                self._places.setdefault(key, []).append(place)

    @staticmethod
    def _key(name: str) -> str:
        """A spreadsheet turns the id 007 into 7, and pandas into 7.0."""
        return re.sub(r"^0*([0-9]+?)(\.0+)?$", r"\1", name.casefold())

    def find(self, cell: str) -> list[PurePosixPath]:
        *folders, name = cell.replace("\\", "/").split("/")

        def fit(place: PurePosixPath) -> tuple[int, bool]:
            pairs = zip(reversed(folders), reversed(place.parts[:-1]), strict=False)
            agreeing = [ours.casefold() == theirs.casefold() for ours, theirs in pairs]
            return [*agreeing, False].index(False), name in (place.name, place.stem)

        places = self._places.get(self._key(name), [])
        best = max(map(fit, places), default=None)
        return [place for place in places if fit(place) == best]


class Table(NamedTuple):
    file: File
    place: PurePosixPath
    encoding: str
    header: list[str]
    rows: list[tuple[int, list[str]]]  # With their line numbers.
    file_column: int
    images: Index

    def column(self, ranks: Sequence[str]) -> int | None:
        spelt = [" ".join(names.words(name)) for name in self.header]
        for rank in ranks:
            found = [i for i, name in enumerate(spelt) if re.fullmatch(rank, name)]
            if len(found := [i for i in found if i != self.file_column]) > 1:
                raise UserError(
                    f"{self.file} has the columns {listing(self.header[i] for i in found)}. Only "
                    f"one can be used. Call it {ranks[0].split('|')[0]}, and rename the others."
                )
            if found:
                return found[0]
        return None

    def cells(self, column: int | None) -> list[str]:
        return ["" if column is None else row[column] for _, row in self.rows]

    @property
    def split_column(self) -> int | None:
        """By its name, or because it holds nothing but the names of parts."""
        if (named := self.column([*_SPLITS, *_SWITCHES])) is not None:
            return named
        kinds = [set(self.cells(column)) for column in range(len(self.header))]
        fitting = (
            i for i, k in enumerate(kinds) if len(k) > 1 and all(map(names.is_only_a_part, k))
        )
        return next((column for column in fitting if column != self.column(_LABELS)), None)

    def splits(self) -> list[str]:
        cells = self.cells(column := self.split_column)
        if column is None or not (
            part := _SWITCHES.get(" ".join(names.words(self.header[column])))
        ):
            return cells
        meanings = {"true": part, "1": part, "false": TRAIN, "0": TRAIN}
        return [meanings.get(_value(cell).lower(), cell) for cell in cells]

    @property
    def part(self) -> str | None:
        return _part_of(self.place)


def _value(cell: str) -> str:
    """A column with a gap comes out of pandas as floats."""
    return "" if cell.lower() in _NO_LABEL else re.sub(r"^(-?[0-9]+)[.,]0+$", r"\1", cell)


def _part_of(place: PurePosixPath) -> str | None:
    return next(filter(None, map(names.part_named, reversed(place.parts))), None)


def is_table(path: Path | PurePosixPath) -> bool:
    return path.suffix.lower() in (".csv", ".tsv")


def find(files: Tree) -> list[Table]:
    """The tables that name these images. Submissions and our own reports hold no true labels."""
    places = [
        p
        for p in files.files
        if is_table(p) and not re.search("submission|findings", p.name.lower())
    ]
    index = Index(files) if places else None
    tables = (_parse(files, place, index) for place in places if index)
    return [t for t in tables if t and not {"path", "probability"} <= set(t.header)]


def beside(files: Tree, place: PurePosixPath) -> list[Table]:
    """The table that the user named. With train.csv go test.csv and val.csv."""
    if not (named := _parse(files, place, Index(files))):
        raise UserError(f"No column of {files.files[place]} names images in or below its folder.")
    others = find(files) if named.part == TRAIN else []
    return [named, *(each for each in others if each.part not in (None, TRAIN))]


def _parse(files: Tree, place: PurePosixPath, index: Index) -> Table | None:
    if tree.size_of(file := files.files[place]) > MAX_BYTES:
        raise UserError(f"{file} is larger than {MAX_BYTES / 1e6:g} MB, the most for a table.")
    text, encoding = decoded(file.read_bytes(), str(file))

    def rows_with(delimiter: str, most: int | None) -> list[tuple[int, list[str]]]:
        lines = io.StringIO(tree.normal(text).replace("\0", ""), newline=None)
        reader, rows = (
            csv.reader(lines, delimiter=delimiter, skipinitialspace=True),
            list[tuple[int, list[str]]](),
        )
        try:
            while len(rows) != most and (row := next(reader, None)) is not None:
                if any(cells := [cell.strip(" \t\n\xa0\u200b\ufeff") for cell in row]):
                    rows.append((reader.line_num, cells))
        except csv.Error as error:
            raise UserError(f"{file}, line {reader.line_num}: {error}. Is a quote open?") from error
        return rows

    def named_images(delimiter: str) -> Counter[int]:
        """For each column, how many different images it names."""
        rows = rows_with(delimiter, _ROWS_TO_RECOGNISE)
        cells = {(i, cell) for _, row in rows for i, cell in enumerate(row) if len(row) > 1}
        return Counter(column for column, cell in sorted(cells) if index.find(cell))

    counts = {delimiter: named_images(delimiter) for delimiter in DELIMITERS}
    delimiter = max(counts, key=lambda delimiter: max(counts[delimiter].values(), default=0))
    if not (hits := counts[delimiter]):
        return None
    rows = rows_with(delimiter, None)
    width = max(len(row) for _, row in rows)
    rows = [(line, row + [""] * (width - len(row))) for line, row in rows]
    likely = [column for column in hits if 2 * hits[column] > max(hits.values())]
    first = next(i for i, (_, row) in enumerate(rows) if any(index.find(row[c]) for c in likely))
    start = _after_header([row for _, row in rows[:first]])
    header = rows[start - 1][1] if start else [""] * width
    rows = [(line, row) for line, row in rows[start:] if not start or row != header]

    def rank(column: int) -> tuple[bool, bool, int]:
        """With images called 1.jpg and 2.jpg, a column that counts the rows also names them."""
        is_named = re.search(_FILES, " ".join(names.words(header[column])))
        has_suffix = any(tree.is_image(PurePosixPath(row[column])) for _, row in rows[:9])
        return has_suffix, bool(is_named), hits[column]

    table = Table(file, place, encoding, header, rows, max(likely, key=rank), index)
    _refuse_row_numbers(table)
    return table


def _refuse_row_numbers(table: Table) -> None:
    """They name 0.png and 1.png by chance, if the column that was meant names nothing."""
    cells = table.cells(table.file_column)
    if not any(cells == [str(first + row) for row in range(len(cells))] for first in (0, 1)):
        return
    for column in range(len(table.header)):
        meant = [PurePosixPath(cell.partition("?")[0]) for cell in table.cells(column)]
        if meant and all(map(tree.is_image, meant)) and [name.stem for name in meant] != cells:
            raise UserError(
                f"In {table.file}, {_title(table, column)} names images that are not there, such "
                f"as {meant[0].name}. Correct those names. If {_title(table, table.file_column)} "
                "names the images, and does not just count the rows, remove the other column."
            )


def _after_header(leading: list[list[str]]) -> int:
    """The rows before the first that names an image may also be titles, or name lost images."""
    spelt = ([" ".join(names.words(cell)) for cell in row if "." not in cell] for row in leading)
    pattern = "|".join([*_LABELS, _FILES.replace(r"\b", "")])
    known = [sum(bool(re.fullmatch(pattern, cell)) for cell in row) for row in spelt]
    return max(range(len(leading)), key=lambda i: (known[i], i), default=-1) + 1


def _are_classes(by_folders: Sequence[Entry]) -> bool:
    return not all(names.is_for_images(name) for name in {e.class_name for e in by_folders})


def beats_folders(tables: list[Table], by_folders: list[Entry]) -> bool:
    """Both could give the classes. They must agree, unless the folders plainly are no classes."""
    if not _are_classes(by_folders):
        return True
    folders = {entry.name: entry.class_name for entry in by_folders}
    for table in tables:
        has_more = table.split_column is not None or table.column(_GROUPS) is not None
        if (column := table.column(_LABELS)) is None and (has_more or len(table.header) != 2):
            continue
        labels = table.cells(1 - table.file_column if column is None else column)
        found = map(table.images.find, table.cells(table.file_column))
        pairs = {
            (folders[str(places[0])], label)
            for places, label in zip(found, labels, strict=True)
            if len(places) == 1 and str(places[0]) in folders and label
        }
        if any(len(set(side)) < len(pairs) for side in zip(*pairs, strict=True)):
            raise UserError(
                f"{table.file} and the folders give the images different classes. To use the "
                "table, give it as --data_dir. To use the folders, move it out of the data."
            )
    return any(t.split_column is not None or t.column(_GROUPS) is not None for t in tables)


def entries(
    tables: list[Table], files: Tree, by_folders: Sequence[Entry] = ()
) -> tuple[list[Entry], list[str]]:
    """A table without a column of labels may still give the parts or groups of `by_folders`."""
    folders = {e.name: e.class_name for e in by_folders} if _are_classes(by_folders) else {}
    origins = {_labels(table, folders)[1] for table in tables if table.part != TEST}
    notes, found, first_of = list[str](), dict[PurePosixPath, Entry](), dict[str | None, File]()
    for table in tables:
        labels, origin, used = _labels(table, folders)
        # A test table's only other column may be anything, unless training takes it too.
        is_stray = (
            origins
            and origin not in origins
            and table.column(_LABELS) is None
            and any(table.header)
        )
        if not any(labels) or is_stray:
            notes.append(f"Not used: {table.file}, which has no labels.")
            continue
        if (other := first_of.setdefault(table.part or TRAIN, table.file)) != table.file:
            raise UserError(
                f"Both {other} and {table.file} label the images. Give one as --data_dir."
            )
        optional = {"parts": table.split_column, "groups": table.column(_GROUPS)}
        more = "".join(
            f", {k} from {table.header[v]!r}" for k, v in optional.items() if v is not None
        )
        encoding = f" (read as {table.encoding})" if table.encoding else ""
        notes.append(
            f"Layout: {table.file}{encoding}, with files from "
            f"{_title(table, table.file_column)}, classes from {origin}{more}."
        )
        used += [table.file_column, *optional.values()]
        if spare := [repr(name) for i, name in enumerate(table.header) if name and i not in used]:
            advice = " To keep an object's images together, call its column group."
            notes.append(
                f"Columns not used: {listing(spare, 10)}.{advice * (optional['groups'] is None)}"
            )
        _add_rows(table, labels, files, found)
    if not found:
        raise UserError(f"{tables[0].file} has no labels. Give it a column called label.")
    if rest := [place for place in files.files if tree.is_image(place) and place not in found]:
        places = Counter(str(files.root / place.parent) for place in rest).most_common()
        where = listing(f"{count:,} in {folder}" for folder, count in places)
        notes.append(f"Not used, as they have no label: {len(rest):,} images ({where}).")
    _refuse_doubtful_classes(tables[0].file, [entry.class_name for entry in found.values()])
    return [found[place] for place in sorted(found)], notes


def _title(table: Table, column: int) -> str:
    return repr(table.header[column]) if table.header[column] else f"column {column + 1}"


def _labels(table: Table, folders: Mapping[str, str]) -> tuple[list[str], str, list[int | None]]:
    """Each row's label, where the labels come from in words, and their columns."""
    taken = table.file_column, table.split_column, table.column(_GROUPS)
    rest = [i for i in range(len(table.header)) if i not in taken and any(table.cells(i))]
    rest = [i for i in rest if table.header[i]] or rest  # pandas adds a column without a name.
    column = table.column(_LABELS)
    if column is None and folders:
        found = map(table.images.find, table.cells(table.file_column))
        return (
            [folders.get(str(places[0]), "") if places else "?" for places in found],
            "the folders",
            [],
        )
    if column is None and len(rest) > 1:
        marks = [[row[i].removesuffix(".0") for i in rest] for _, row in table.rows]
        if all(sorted(row) == ["0"] * (len(rest) - 1) + ["1"] for row in marks):
            return (
                [table.header[rest[row.index("1")]] for row in marks],
                "the column with a 1",
                [*rest],
            )
        if table.part != TEST:
            raise UserError(
                f"It is unclear which column of {table.file} holds the class: "
                f"{listing((_title(table, i) for i in rest), 10)}. Call that column label."
            )
    if column is None and (
        len(rest) != 1 or (table.part == TEST and _is_unnamed_value(table, rest[0]))
    ):
        return [], "", []
    column = rest[0] if column is None else column
    return list(map(_value, table.cells(column))), _title(table, column), [column]


def _is_unnamed_value(table: Table, column: int) -> bool:
    """Such as a size or a date, which nearly every row has to itself."""
    return len(table.rows) > 20 and 2 * len(set(table.cells(column))) > len(table.rows)


def _add_rows(
    table: Table, labels: list[str], files: Tree, found: dict[PurePosixPath, Entry]
) -> None:
    groups = [_value(cell) if cell != "NA" else "" for cell in table.cells(table.column(_GROUPS))]
    has_splits, missing = table.split_column is not None, []
    for (line, _), label, cell, split, group in zip(
        table.rows, labels, table.cells(table.file_column), table.splits(), groups, strict=True
    ):
        where, part = f"{table.file}, line {line}", names.part_named(split) or table.part
        if not label:
            continue
        if "\n" in label + cell:
            raise UserError(f"{where}: a cell runs over several lines. Is a quote open?")
        if has_splits and not names.part_named(split):
            raise UserError(f"{where}: the part {split!r} must be train, val or test.")
        if not (places := table.images.find(cell)):
            missing.append(f"{cell!r} (line {line})")
            continue
        # Kaggle numbers the images of train/ and of test/ from 1 alike.
        places = [p for p in places if _part_of(p.parent) == (part or TRAIN)] or places
        places = [p for p in places if p.is_relative_to(table.place.parent)] or places
        places = [p for p in places if not names.is_for_masks(p.parent.name)] or places
        if len(places) > 1:
            raise UserError(f"{where}: {cell} could be {listing(places, 2)}. Write the whole path.")
        [place] = places
        part = part or _part_of(place.parent) or TRAIN
        entry = Entry(files.files[place], f"{label}/{place}", label, part, group)
        if (other := found.setdefault(place, entry)) != entry:
            raise UserError(
                f"{where}: {cell} is {label} in {part}, but another row makes it "
                f"{other.class_name} in {other.part}. An image takes one class, part and group."
            )
    if missing:
        raise UserError(
            f"{table.file} names {len(missing):,} image(s) that are not there: {listing(missing)}. "
            "Add them, or empty those rows' labels."
        )


def _refuse_doubtful_classes(file: File, labels: list[str]) -> None:
    spellings: dict[str, str] = {}
    for label in dict.fromkeys(labels):
        if (other := spellings.setdefault(" ".join(label.casefold().split()), label)) != label:
            raise UserError(
                f"{file} has the labels {other!r} and {label!r}. If they are one class, spell them "
                "alike. If they are two, give them names that differ in more than case or spaces."
            )
    if len(labels) > 20 and 2 * len(spellings) > len(labels):
        raise UserError(
            f"{file} gives {len(labels):,} images {len(spellings):,} different labels, such as "
            f"{listing(labels, 3)}. Call the column of their classes label."
        )
