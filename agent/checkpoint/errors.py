"""Why a save or a restore is turned down. The text of each reaches the user."""

from collections.abc import Iterator
from contextlib import contextmanager


class CheckpointError(Exception):
    """A failed check or operation: exit status 1."""


class BadInput(CheckpointError):
    """A mistake on the command line: exit status 2."""


class Damaged(CheckpointError):
    """The checkpoint is not as it was saved."""


class Incompatible(CheckpointError):
    """The checkpoint may be sound, but it does not fit this machine or this release."""


class Untrusted(CheckpointError):
    """Another user could have written it, and a restore runs it as root."""


@contextmanager
def failing_as(summary: str) -> Iterator[None]:
    """Gives the system's refusals, such as a full disk, the form of ours."""
    try:
        yield
    except OSError as error:
        place = f"{error.filename}: " if error.filename else ""
        raise CheckpointError(f"{summary}: {place}{error.strerror or error}") from None
