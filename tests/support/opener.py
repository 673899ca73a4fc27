from collections.abc import Callable
from typing import NamedTuple


class Opener(NamedTuple):
    """What a fixture returns in place of a value that must be made on the test's event loop."""

    open: Callable
