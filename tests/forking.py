"""Real processes that start at once: each is forked from one that has imported TensorFlow.

Nothing of the product is imported here, so a process can run an edited copy of it.
"""

import ctypes
import gc
import multiprocessing
import os
import resource
import runpy
import signal
import sys
import tempfile
from pathlib import Path

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(
    [
        "tensorflow.compat.v1",
        "matplotlib.figure",
        "matplotlib.backends.backend_agg",
        "filelock",
        "PIL.Image",
        "tqdm",
        "unittest.mock",
    ]
)


def _run(script, arguments, root, folder, environment, outputs, namespace, file_limit):
    gc.freeze()
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    for descriptor, path in enumerate(outputs, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_APPEND), descriptor)
    if namespace:
        assert ctypes.CDLL(None).setns(os.open(f"/proc/{namespace}/ns/net", os.O_RDONLY), 0) == 0
    if file_limit:
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (file_limit, file_limit))
    # Drawing takes as long as a tiny run. A test of it imports matplotlib afresh.
    sys.modules["matplotlib.figure"].Figure.savefig = lambda *arguments, **options: None
    sys.path[:0] = [str(Path(script).parent), root]
    sys.argv = [script, *arguments]
    runpy.run_path(script, run_name="__main__")


class Process:
    """`python script arguments`, with the product in `root`."""

    def __init__(self, script, arguments, root, folder=".", env=None, namespace=0, file_limit=0):
        self._outputs = [tempfile.NamedTemporaryFile("r") for _ in range(2)]  # noqa: SIM115
        where = os.path.abspath(script), arguments, os.path.abspath(root), os.path.abspath(folder)
        how = os.environ | (env or {}), [file.name for file in self._outputs], namespace, file_limit
        self._process = _FORKS.Process(target=_run, args=(*where, *how), daemon=True)
        self._process.start()

    @property
    def status(self):
        return self._process.exitcode

    @property
    def outputs(self):
        return tuple(Path(file.name).read_text() for file in self._outputs)

    def send_signal(self, number):
        if self.status is None:
            os.kill(self._process.pid, number)

    def wait(self, seconds=100):
        self._process.join(seconds)
        self.send_signal(signal.SIGKILL)
        return self.status
