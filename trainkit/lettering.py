"""The user's names in pictures: as text, kept apart, and in a font that has their letters."""

import functools
import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence

from trainkit.console import listing, note, printable

USUAL_FONT = "DejaVu Sans"  # It comes with Matplotlib.
fonts = [USUAL_FONT]  # And those that have been needed so far.
_lacking: dict[str, bool] = {}  # For each letter that no font has: whether we have said so.


def _columns(text: str) -> int:
    return sum(1 + (unicodedata.east_asian_width(letter) in "WF") for letter in text)


def _head(text: str, columns: int) -> str:
    text = text[:columns]
    while _columns(text) > columns:
        text = text[:-1]
    return text


def shortened(text: str, columns: int) -> str:
    """Long names mostly differ at their ends, so the middle goes."""
    if _columns(text := _drawable(text)) <= columns:
        return text
    return f"{_head(text, columns // 2)}…{_head(text[::-1], (columns - 1) // 2)[::-1]}"


def told_apart(names: Sequence[str], columns: int) -> list[str]:
    short = [shortened(name, columns) for name in names]
    counts = Counter(short)
    return [name if counts[name] == 1 else f"{name} ({i})" for i, name in enumerate(short)]


def literal(text: str, columns: int = 200, lines: int = 1) -> str:
    """Wrapped, and ready for Matplotlib, which would read $...$ as a formula."""
    rows = [""]
    for word in re.findall(r"[^ _/]*[ _/]*", shortened(text, columns * lines)):
        if _columns(rows[-1] + word.rstrip()) > columns >= _columns(word.rstrip()):
            rows.append("")
        rows[-1] += word
        while _columns(rows[-1].rstrip()) > columns:
            first = _head(rows[-1], columns)
            rows[-1:] = first, rows[-1][len(first) :]
    return "\n".join(row.rstrip() for row in rows).replace("$", r"\$")


def _drawable(text: str) -> str:
    """Boxes in place of letters would make all names look alike. Their codes differ."""
    return "".join(c if _can_draw(c) else ascii(c)[1:-1] for c in printable(text))


@functools.cache
def _can_draw(letter: str) -> bool:
    if letter.isascii() or any(_has(font, letter) for font in fonts):
        return True
    if found := next((font for font in _installed() if _has(font, letter)), None):
        fonts.append(found)
    else:
        _lacking[letter] = False
    return bool(found)


def _has(font: str, letter: str) -> bool:
    from matplotlib import font_manager

    try:
        wanted = font_manager.FontProperties(family=[font])
        face = font_manager.get_font(font_manager.findfont(wanted, fallback_to_default=False))
    except (OSError, RuntimeError, ValueError):
        return False
    return bool(face.scalable and face.get_char_index(ord(letter)))


@functools.cache
def _installed() -> list[str]:
    """Matplotlib's own list lacks the fonts that were installed after its first use."""
    from matplotlib import font_manager

    logging.getLogger("matplotlib.font_manager").setLevel(logging.ERROR)  # About each odd font.
    manager = font_manager.fontManager
    for path in set(font_manager.findSystemFonts()) - {font.fname for font in manager.ttflist}:
        try:
            manager.addfont(path)
        except (OSError, RuntimeError, NotImplementedError):
            continue
    # The "Last Resort" fonts have a box for every letter.
    names = {font.name for font in manager.ttflist if not re.match(r"\.?Last ?Resort", font.name)}
    return sorted(names, key=lambda name: ("Sans" not in name, name))


def note_lacking_letters() -> None:
    if letters := [letter for letter, is_said in _lacking.items() if not is_said]:
        _lacking.update(dict.fromkeys(letters, True))
        note(
            f"No installed font has {listing(letters)}, so pictures show their codes. "
            "For Chinese, Japanese and Korean, install Noto Sans CJK."
        )
