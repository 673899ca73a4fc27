"""What must hold of the controllers' writes: one replica acts at a time, and a deposed one undoes nothing."""

from collections.abc import Iterator

from fakes.apiserver.storage import Storage
from fakes.apiserver.table import decode

LEASE = "gpuplane-system/gpuplane-controller"


class LeaderCheck:
    def __init__(self, storage: Storage) -> None:
        self._storage = storage

    def holder(self) -> str:
        lease = self._storage.tables["leases"].records.get(LEASE)
        return decode(lease.raw)["spec"].get("holderIdentity", "") if lease else ""

    def sending(self, identity: str, plural: str) -> Iterator[str]:
        """As a write leaves the replica. When it arrives is not in the replica's hands."""
        if plural != "leases" and (holder := self.holder()) != identity:
            yield f"two leaders: {identity} wrote to {plural} while the Lease was {holder or 'nobody'}'s"

    def version(self, plural: str, key: str) -> int | None:
        record = self._storage.tables[plural].records.get(key)
        return record.version if record else None

    def landed_late(
        self, identity: str, plural: str, key: str, *, sent: int | None, met: int | None
    ) -> Iterator[str]:
        """A write has succeeded. Its object had the version `sent` as it left, and `met` as it arrived."""
        if met is not None and met != sent and self.holder() != identity:
            yield f"a late write of the deposed {identity} replaced a newer one of {plural} {key}"
