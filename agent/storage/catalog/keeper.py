"""Reads the catalog from the LUN, and applies rules to it."""

import asyncio
from collections.abc import Callable

import msgspec

from agent.storage.catalog.model import Catalog
from agent.storage.lun.errors import NewerFormat
from agent.storage.lun.store import Record, Store

POLL_SECONDS = 0.05


def encode(catalog: Catalog) -> bytes:
    return msgspec.json.encode(catalog)


def decode(payload: bytes) -> Catalog:
    try:
        return msgspec.json.decode(payload, type=Catalog) if payload else Catalog()
    except msgspec.DecodeError as error:
        # Its checksum was right, so this is how somebody meant it.
        raise NewerFormat(f"this release cannot read the catalog ({error}): upgrade the driver") from None


class Keeper:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._last: tuple[int, Catalog] | None = None

    async def read(self) -> Catalog:
        """Takes no lock. It is the same object for as long as nothing has changed."""
        return self._decoded(await self._store.read())

    async def change(self, rule: Callable[[Catalog], Catalog]) -> Catalog:
        """Apply a pure rule, durably, and return the result. The rule may be called more than once."""
        # The mutex is a lease, and costs two LVM commands; most retries and most refusals can do without.
        seen = await self.read()
        if rule(seen) == seen:
            return seen
        async with self._store.transaction() as transaction:
            changed = rule(self._decoded(transaction.record))
            self._last = (await transaction.commit(encode(changed))).generation, changed
            return changed

    async def until(self, condition: Callable[[Catalog], object]) -> Catalog:
        """The first catalog for which it holds. The caller sets the deadline."""
        while not condition(catalog := await self.read()):  # noqa: ASYNC110 - a LUN sends no events
            await asyncio.sleep(POLL_SECONDS)
        return catalog

    def _decoded(self, record: Record) -> Catalog:
        if self._last is None or self._last[0] != record.generation:
            self._last = record.generation, decode(record.payload)
        return self._last[1]
