"""CSV in which the user's names stay text, even in a spreadsheet."""

import csv
import io
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from trainkit.console import printable


def _looks_like_formula(text: str) -> bool:
    """Spreadsheets take the full-width forms of these signs for the signs."""
    return unicodedata.normalize("NFKC", text).lstrip(' "').startswith(("=", "+", "-", "@"))


def _cell(value: Any, column: str, *, is_first: bool) -> str:
    if not isinstance(value, str):
        return "" if value is None else f"{value:.6f}" if isinstance(value, float) else str(value)
    # A spreadsheet that parts cells at semicolons heeds quotes only in the first column.
    first, *rest = [printable(value)] if is_first else printable(value).split(";")
    guard = "./" if column == "path" else "'"  # With "./" a path still opens its file.
    pieces = [guard * _looks_like_formula(first) + first]
    text = ";".join(pieces + ["'" * _looks_like_formula(piece) + piece for piece in rest])
    line = io.StringIO()
    quoting: Any = csv.QUOTE_ALL if ";" in text else csv.QUOTE_MINIMAL
    csv.writer(line, lineterminator="", quoting=quoting).writerow([text])
    return line.getvalue()


def csv_lines(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> Iterator[str]:
    yield ",".join(header)
    for row in rows:
        cells = enumerate(zip(row, header, strict=True))
        yield ",".join(_cell(value, column, is_first=not i) for i, (value, column) in cells)
