"""How every checkpoint command ends: on an error, and on a signal."""

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from agent.checkpoint.errors import BadInput, CheckpointError
from gpuplane.cli.layout import printable
from gpuplane.cli.streams import fail


@contextmanager
def reported() -> Iterator[None]:
    try:
        yield
    except CheckpointError as error:
        fail(printable(str(error)), 2 if isinstance(error, BadInput) else 1)
    except OSError as error:
        where = f"{error.filename}: " if error.filename else ""
        fail(printable(f"{where}{error.strerror or error}"), 1)


@contextmanager
def unwinding_on_signals() -> Iterator[None]:
    """So that the command ends only once the job runs again, or is gone."""
    numbers = [n for n in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(n) is signal.SIG_DFL]
    for number in numbers:
        signal.signal(number, lambda caught, _: sys.exit(128 + caught))
    try:
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)
