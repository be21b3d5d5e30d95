"""Writes that a crash or a full disk cannot leave half done."""

import os
from collections.abc import Mapping
from pathlib import Path

from trainkit.console import note


def publish(finished: Path, path: Path) -> None:
    """Moves a file into place, once its content is on the disk."""
    with finished.open("rb+") as file:
        os.fsync(file.fileno())
    finished.replace(path)


def write_atomically(path: Path, content: bytes) -> None:
    partial = path.with_name(f".{path.name}.partial")
    try:
        partial.write_bytes(content)
        publish(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def write_into(folder: str, files: Mapping[str, bytes]) -> None:
    """Writes what a command has made for --output, and says so."""
    (path := Path(folder).expanduser()).mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        write_atomically(path / name, content)
    note(f"Wrote {', '.join(files) or 'nothing'} to {path}.")
