"""Writes that a crash or a full disk cannot leave half done."""

import os
from pathlib import Path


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
