"""The claims that hold this node's units, as they are kept on the node."""

import asyncio
import logging
from collections.abc import Iterator
from enum import Enum, auto

import msgspec

from agent.engines.dra.link import ClaimRef, DraLink
from agent.engines.dra.units import UnitKey, place_of

log = logging.getLogger(__name__)

VERSION = 1


class Grant(msgspec.Struct, frozen=True, rename="camel"):
    request: str
    pool: str
    device: str
    # Empty until the kubelet has been answered.
    cdi_device: str = ""

    @property
    def key(self) -> UnitKey:
        return UnitKey(self.pool, self.device)


class Entry(msgspec.Struct, frozen=True, rename="camel"):
    claim: ClaimRef
    # The namespace/name of the Pods that it is reserved for.
    pods: tuple[str, ...]
    # The last boot in which a container may have had its devices.
    boot_id: str
    grants: tuple[Grant, ...]

    @property
    def answered(self) -> bool:
        return all(grant.cdi_device for grant in self.grants)

    @property
    def allocation(self) -> list[tuple[str, UnitKey]]:
        return [(grant.request, grant.key) for grant in self.grants]

    @property
    def holders(self) -> tuple[str, ...]:
        """For people."""
        return self.pods or (f"the ResourceClaim {self.claim.namespace}/{self.claim.name}",)


class _Contents(msgspec.Struct):
    version: int
    claims: tuple[Entry, ...]


class Found(Enum):
    NOTHING = auto()
    INTACT = auto()
    DAMAGED = auto()


class Record:
    def __init__(self, link: DraLink) -> None:
        # By the claim's UID.
        self.entries: dict[str, Entry] = {}
        self._link = link
        self._saved: bytes | None = None
        self._turn = asyncio.Lock()

    async def load(self) -> Found:
        try:
            content = await self._link.load()
            if content is None:
                return Found.NOTHING
            self.entries = {entry.claim.uid: entry for entry in decode(content)}
        except (OSError, ValueError) as error:
            log.warning("the record of prepared claims is unusable, and will be made anew: %s", error)
            return Found.DAMAGED
        self._saved = content
        return Found.INTACT

    async def save(self) -> None:
        """Writes only on a difference. Raises `OSError`."""
        async with self._turn:
            content = msgspec.json.encode(_Contents(VERSION, tuple(self.entries.values())))
            if content != self._saved:
                self._saved = None
                await self._link.save(content)
                self._saved = content

    async def try_to_save(self) -> None:
        """For a change that an agent which missed it would find out for itself."""
        try:
            await self.save()
        except OSError as error:
            log.warning("cannot save the record of prepared claims: %s", error)

    def grants(self) -> Iterator[tuple[Entry, Grant]]:
        return ((entry, grant) for entry in self.entries.values() for grant in entry.grants)


def decode(content: bytes) -> tuple[Entry, ...]:
    """Raises `ValueError`."""
    try:
        contents = msgspec.json.decode(content, type=_Contents)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    if contents.version != VERSION:
        raise ValueError(f"it is of version {contents.version}, and this agent knows {VERSION}")
    if not all(place_of(*grant.key) for entry in contents.claims for grant in entry.grants):
        raise ValueError("it names a device that is none of ours")
    return contents.claims
