"""Keeps the catalog: one record of bytes that every host reads, and one at a time replaces."""

from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Protocol

MAX_PAYLOAD = 16 * 2**20 - 4096


@dataclass(frozen=True)
class Record:
    generation: int
    """Rises with each commit."""
    payload: bytes
    """Empty on a new LUN."""


class Transaction(Protocol):
    @property
    def record(self) -> Record:
        """The latest; nobody else can replace it meanwhile."""

    async def commit(self, payload: bytes) -> Record:
        """Durable on return, and all or nothing. May be called again. An equal payload writes nothing."""


class Store(Protocol):
    async def generation(self) -> int:
        """For polling: reads only headers, takes no lock and runs no program."""

    async def read(self) -> Record:
        """Takes no lock. While nothing has changed it costs what `generation` does."""

    def transaction(self) -> AbstractAsyncContextManager[Transaction]:
        """Holds the mutex of all hosts; not re-entrant. Raises HeldElsewhere after a long wait for it."""
