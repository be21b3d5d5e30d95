"""Runs the product's command, as a user does, for the benchmarks that measure whole commands."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

COMMAND = [sys.executable, str(Path(__file__).absolute().parents[1] / "cifar10_train.py")]


class Finished(NamedTuple):
    output: str
    peak_megabytes: float


def run(*arguments: str) -> Finished:
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as notes:
        process = subprocess.Popen([*COMMAND, *arguments], stdout=output, stderr=notes)
        _, status, usage = os.wait4(process.pid, 0)
        output.seek(0)
        notes.seek(0)
        if status:
            sys.exit(notes.read())
        return Finished(output.read(), usage.ru_maxrss / 1024)
