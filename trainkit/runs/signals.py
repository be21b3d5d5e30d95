"""Lets a signal wait until work can be saved, or cleaned up."""

import signal
import threading
import time
from types import FrameType
from typing import Any

_OTHERS = ("SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGXCPU", "SIGALRM", "SIGBREAK")
_PATIENCE_SECONDS = 3  # A closing terminal sends its signal twice, and so do hasty fingers.


class Stopped(KeyboardInterrupt):
    """A signal has ended the command."""

    def __init__(self, number: int) -> None:
        self.exit_status = 128 + number


class StopRequest:
    """While it is open, a signal only sets `received`. One that insists raises Stopped."""

    def __init__(self, *, at_once: bool = False) -> None:
        self.received, self._at_once = 0, at_once

    def __enter__(self) -> "StopRequest":
        others = [getattr(signal, name) for name in _OTHERS if hasattr(signal, name)]
        # Under nohup SIGHUP is ignored, and must stay so. Nor do we take a script's own signals.
        numbers = [n for n in others if signal.getsignal(n) == signal.SIG_DFL]
        self._previous: dict[int, Any] = {}
        if threading.current_thread() is threading.main_thread():  # Python allows no other.
            for number in (signal.SIGINT, signal.SIGTERM, *numbers):
                self._previous[number] = signal.signal(number, self._handle)
        return self

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if not self.received:
            self.received, self._since = number, time.monotonic()
        insists = number in (signal.SIGINT, signal.SIGTERM)
        if self._at_once or (insists and time.monotonic() - self._since > _PATIENCE_SECONDS):
            self._at_once = False
            raise Stopped(number)

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)
