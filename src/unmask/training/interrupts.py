"""Stopping between steps."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from unmask.training.team import launched_processes


@contextmanager
def deferred_interrupt() -> Iterator[threading.Event]:
    """Turn the first Ctrl-C, or a scheduler's SIGTERM, into a flag, so that a step is never torn. A second Ctrl-C
    stops at once, unless a launcher has only passed the first one on."""
    pressed = threading.Event()
    if threading.current_thread() is not threading.main_thread():
        yield pressed
        return

    def note(number: int, _: object) -> None:
        if pressed.is_set() and number == signal.SIGINT and launched_processes() == 1:
            raise KeyboardInterrupt
        pressed.set()

    # `getsignal` returns None for a handler that was installed from C, which Python could not restore.
    signal_numbers = [number for number in (signal.SIGINT, signal.SIGTERM) if signal.getsignal(number) is not None]
    previous = {number: signal.signal(number, note) for number in signal_numbers}
    try:
        yield pressed
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
