"""Tables as text. In every format, the user's names stay text."""

import contextlib
import csv
import io
import re
import sys
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from trainkit.console import printable, terminal_width, wrapped
from trainkit.errors import UserError

DELIMITERS = ",;\t|"
_ENCODINGS = ["utf_8", "utf_16", "cp1252", "cp1251", "gb18030", "cp932"]
_LATEX = str.maketrans(
    {sign: rf"\{sign}" for sign in "#$%&_{}"}
    | {sign: f"{{{sign}}}" for sign in "[]*"}  # After a row's end, they would be its options.
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
)


def _looks_like_formula(text: str) -> bool:
    """Spreadsheets take the full-width forms of these signs for the signs."""
    return unicodedata.normalize("NFKC", text).lstrip(' "').startswith(("=", "+", "-", "@"))


def _cell(value: Any, column: str, *, is_first: bool) -> str:
    if not isinstance(value, str):
        return "" if value is None else f"{value:.6f}" if isinstance(value, float) else str(value)
    # A spreadsheet that parts cells at semicolons heeds quotes only in the first column.
    first, *rest = [printable(value)] if is_first else printable(value).split(";")
    guard = "./" if column == "path" else "'"  # With "./" a path still opens its file.
    text = guard * _looks_like_formula(first) + first
    for piece in rest:
        opens_quotes = piece[:1] in ("", '"')  # They would run on into the next row.
        text += ";" + "'" * (opens_quotes or _looks_like_formula(piece)) + piece
    line = io.StringIO()
    quoting: Any = csv.QUOTE_ALL if ";" in text else csv.QUOTE_MINIMAL
    csv.writer(line, lineterminator="", quoting=quoting).writerow([text])
    return line.getvalue()


def csv_lines(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> Iterator[str]:
    yield ",".join(header)
    for row in rows:
        cells = enumerate(zip(row, header, strict=True))
        yield ",".join(_cell(value, column, is_first=not i) for i, (value, column) in cells)


def as_file(lines: Iterable[str]) -> bytes:
    return "".join(f"{line}\n" for line in lines).encode()


def _texts(header: Sequence[str], rows: Sequence[Sequence[str]]) -> list[list[str]]:
    return [[printable(cell) for cell in row] for row in (header, *rows)]


def _is_text(header: Sequence[str], column: int) -> bool:
    return column == 0 or header[column] == "remark"


def aligned(header: Sequence[str], rows: Sequence[Sequence[str]]) -> Iterator[str]:
    """Where a terminal would break the rows, each row's text goes above its numbers."""
    texts = _texts(header, rows)
    widths = [max(map(len, column)) for column in zip(*texts, strict=True)]
    room = terminal_width(sys.stdout)
    is_too_wide = 0 < room < sum(widths) + 2 * (len(widths) - 1)
    words = [i for i in range(len(header)) if _is_text(header, i)]
    for row in texts:
        cells = [
            c.ljust(widths[i]) if i in words else c.rjust(widths[i]) for i, c in enumerate(row)
        ]
        if is_too_wide:
            if row is not texts[0]:
                yield from wrapped(": ".join(row[i] for i in words if row[i]), room).split("\n")
            cells = ["", *(cell for i, cell in enumerate(cells) if i not in words)]
        yield "  ".join(cells).rstrip()


def markdown(header: Sequence[str], rows: Sequence[Sequence[str]]) -> Iterator[str]:
    # An underscore inside a word starts no emphasis, and reads better as it is.
    special = r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])|:(?=/)"
    first, *rest = (
        [re.sub(special, r"\\\g<0>", cell) for cell in row] for row in _texts(header, rows)
    )
    rule = ["---" if _is_text(header, i) else "---:" for i in range(len(header))]
    yield from (f"| {' | '.join(row)} |" for row in (first, rule, *rest))


def latex(header: Sequence[str], rows: Sequence[Sequence[str]]) -> Iterator[str]:
    first, *rest = (
        " & ".join(cell.translate(_LATEX) for cell in row) for row in _texts(header, rows)
    )
    sides = "".join("l" if _is_text(header, i) else "r" for i in range(len(header)))
    yield from (rf"\begin{{tabular}}{{{sides}}}", r"\hline", rf"{first} \\", r"\hline")
    yield from (rf"{row} \\" for row in rest)
    yield from (r"\hline", r"\end{tabular}")


def decoded(content: bytes, name: str) -> tuple[str, str]:
    """A text file's content, and its encoding if that had to be guessed."""
    import charset_normalizer

    try:
        return content.decode("utf-8-sig"), ""
    except UnicodeDecodeError:
        if not (guess := charset_normalizer.from_bytes(content, cp_isolation=_ENCODINGS).best()):
            raise UserError(f"{name} is not UTF-8 text. Save it as CSV UTF-8.") from None
        return str(guess), guess.encoding


def read_columns(content: bytes, names: Sequence[str], name: str) -> list[list[str]]:
    """The cells under these headers, wherever the header is and whatever parts the cells."""
    lines = decoded(content, name)[0].splitlines()
    for delimiter in DELIMITERS:
        with contextlib.suppress(csv.Error):
            rows = [
                [cell.strip() for cell in row]
                for row in csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
            ]
            for start, row in enumerate(rows):
                if set(names) <= set(header := [cell.lower().replace(" ", "_") for cell in row]):
                    filled = (
                        each + [""] * len(row)
                        for each in rows[start + 1 :]
                        if any(each) and each != row
                    )
                    return [[each[header.index(column)] for column in names] for each in filled]
    raise UserError(f"{name} lacks the columns {', '.join(names)}.")
