"""The one place that prints: results on standard output, notes and progress on standard error."""

import os
import re
import sys
import textwrap
from collections.abc import Iterable
from typing import Any, TextIO

from tqdm import tqdm


def show(lines: Iterable[str]) -> None:
    for line in lines:
        encoding = sys.stdout.encoding or "utf-8"  # On Windows, it may lack a name's letters.
        text = printable(line).encode(encoding, "backslashreplace").decode(encoding)
        is_sentence = text.endswith((".", ":"))  # Rows of a table, a CSV or JSON stay whole.
        print(wrapped(text, terminal_width(sys.stdout)) if is_sentence else text)
    sys.stdout.flush()


def note(message: str) -> None:
    try:
        width = terminal_width(sys.stderr)
        lines = (wrapped(printable(line), width) for line in message.split("\n"))
        tqdm.write("\n".join(lines), file=sys.stderr)
        sys.stderr.flush()
    except OSError:  # The terminal or the pipe has gone. The work is worth more than the note.
        discard(sys.stderr)


def terminal_width(stream: TextIO) -> int:
    """0 for a file or a pipe."""
    return os.get_terminal_size(stream.fileno()).columns if stream.isatty() else 0


def wrapped(line: str, width: int) -> str:
    """A terminal would break it in the middle of a word. In a log it stays one line, for grep."""
    if not 20 < width < len(line):
        return line
    return textwrap.fill(
        line, width, subsequent_indent="    ", break_long_words=False, break_on_hyphens=False
    )


def discard(stream: TextIO) -> None:
    """Sends a broken stream nowhere. Python would complain about it again on exit."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def progress(items: Iterable[Any] | None = None, **options: Any) -> tqdm:
    """A progress bar on a terminal, and nothing in a log file."""
    return tqdm(items, disable=None, leave=False, dynamic_ncols=True, **options)


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} hours"


def listing(names: Iterable[Any], limit: int = 5) -> str:
    """Joins the first few names, and counts the rest."""
    texts = [str(name) for name in names]
    rest = f" and {len(texts) - limit:,} more" if len(texts) > limit else ""
    return ", ".join(texts[:limit]) + rest


def printable(text: str) -> str:
    """Spells out control characters and undecodable bytes, which a terminal would act on."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]", lambda match: ascii(match[0])[1:-1], text)
