"""Lets Ctrl-C and SIGTERM wait for the end of a step."""

import signal
import threading
from types import FrameType


class StopRequest:
    """While it is open, the first signal only sets `received`. A second one acts at once."""

    def __enter__(self) -> "StopRequest":
        self.received = 0
        # Python lets only the main thread handle signals.
        on_main_thread = threading.current_thread() is threading.main_thread()
        handled = (signal.SIGINT, signal.SIGTERM) if on_main_thread else ()
        self._previous = {number: signal.signal(number, self._handle) for number in handled}
        return self

    def _handle(self, number: int, frame: FrameType | None) -> None:
        self.received = number
        self.__exit__()

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)


class Stopped(KeyboardInterrupt):
    """Training has saved and stopped, because of a signal."""

    def __init__(self, number: int) -> None:
        self.exit_status = 128 + number
