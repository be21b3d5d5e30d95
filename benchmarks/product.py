"""Runs the product's command, as a user does, for the benchmarks that measure whole commands."""

import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

COMMAND = [sys.executable, str(Path(__file__).absolute().parents[1] / "cifar10_train.py")]


class Finished(NamedTuple):
    output: str
    notes: str
    seconds: float
    peak_megabytes: float

    @property
    def images_per_second(self) -> float:
        """Of the training loop, as it last reported."""
        return float(re.findall(r"([\d,]+) images/s", self.notes)[-1].replace(",", ""))


def run(*arguments: str, prefix: tuple[str, ...] = ()) -> Finished:
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as notes:
        started = time.perf_counter()
        process = subprocess.Popen([*prefix, *COMMAND, *arguments], stdout=output, stderr=notes)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - started
        output.seek(0)
        notes.seek(0)
        if status:
            sys.exit(notes.read())
        return Finished(output.read(), notes.read(), seconds, usage.ru_maxrss / 1024)
