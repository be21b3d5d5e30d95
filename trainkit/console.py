"""The one place that prints: results on standard output, notes and progress on standard error."""

import re
import sys
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm


def show(lines: Iterable[str]) -> None:
    for line in lines:
        print(printable(line))


def note(message: str) -> None:
    tqdm.write("\n".join(map(printable, message.split("\n"))), file=sys.stderr)
    sys.stderr.flush()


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
