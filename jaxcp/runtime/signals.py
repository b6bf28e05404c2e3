"""The signals that ask a run to save and stop."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from jaxcp.errors import Stopped

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)
_ECHO_SECONDS = 1  # a launcher may pass on a Ctrl-C that the terminal has delivered already


class Signals:
    """Notes the first signal, for the run to act on between steps. A second Ctrl-C doesn't wait."""

    def __init__(self) -> None:
        self.received, self._when, self._at_once = 0, 0.0, False

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Python lets only the main thread listen."""
        numbers = STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ()
        before = {number: signal.signal(number, self._hear) for number in numbers}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    @contextmanager
    def at_once(self) -> Iterator[None]:
        """For long work that leaves nothing to save: a signal raises `Stopped` wherever it finds the block."""
        self._at_once = True
        try:
            if self.received:
                raise Stopped(128 + self.received)
            yield
        finally:
            self._at_once = False

    def _hear(self, number: int, _: object) -> None:
        if not self.received:
            self.received, self._when = number, time.monotonic()
        elif number == signal.SIGINT and time.monotonic() - self._when > _ECHO_SECONDS:
            raise KeyboardInterrupt
        if self._at_once:
            self._at_once = False
            raise Stopped(128 + number)
