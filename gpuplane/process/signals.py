"""Stopping before the event loop exists."""

import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager

STOP_SIGNALS = signal.SIGTERM, signal.SIGINT


@contextmanager
def stoppable_at_once() -> Iterator[None]:
    """While there is nothing to wind up. A container's first process gets only the signals it catches."""
    before = [signal.signal(number, lambda *_: os._exit(0)) for number in STOP_SIGNALS]
    try:
        yield
    finally:
        for number, handler in zip(STOP_SIGNALS, before, strict=True):
            signal.signal(number, handler)
