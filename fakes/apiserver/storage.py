"""All tables under one resource version, and what follows from a change: new kinds, and deletions."""

from collections.abc import Callable, Iterator
from typing import Any

from fakes.apiserver.filters import FIELD
from fakes.apiserver.record import Parts, Record, decode
from fakes.apiserver.resources import Json, built_in, from_definition
from fakes.apiserver.table import Table
from gpuplane.api.meta import object_key
from gpuplane.clock import Clock

DEFAULT_GRACE_SECONDS = 30


def key_of(obj: Json) -> str:
    return object_key(obj["metadata"]["name"], obj["metadata"].get("namespace", ""))


class Storage:
    def __init__(self, clock: Clock, *, on_admission_change: Callable[[], None]) -> None:
        self.version = 1
        self.tables = {resource.plural: Table(resource) for resource in built_in()}
        # The API group that is switched off.
        self.unserved: str | None = None
        # Told of each ResourceSlice that has been stored.
        self.on_slice: Callable[[Json], None] | None = None
        self._clock = clock
        self._on_admission_change = on_admission_change
        self._live_uids: set[str] = set()
        self._dependents: dict[str, dict[tuple[Table, str], None]] = {}

    def objects(self, plural: str) -> Iterator[Json]:
        records = self.tables[plural].records
        return (decode(records[key].raw) for key in sorted(records))

    def put(self, table: Table, obj: Json, old: Json | None, parts: Parts | None = None) -> bytes:
        """`parts` spares encoding `obj` again."""
        metadata, key = obj["metadata"], key_of(obj)
        if metadata.get("deletionGracePeriodSeconds") == 0 and not metadata.get("finalizers"):
            raw = table.records[key].raw
            self._remove(table, obj)
            return raw
        raw = self._commit(table, key, obj, parts)
        if self.on_slice and table.resource.kind == "ResourceSlice":
            self.on_slice(obj)
        if old is None:
            self._live_uids.add(metadata["uid"])
            if table.resource.kind == "CustomResourceDefinition":
                resource = from_definition(obj)
                self.tables[resource.plural] = Table(resource)
        owners = metadata.get("ownerReferences")
        if owners and (old is None or owners != old["metadata"].get("ownerReferences")):
            for owner in owners:
                self._dependents.setdefault(owner["uid"], {})[table, key] = None
            if owners[0]["uid"] not in self._live_uids:
                self._collect(table, decode(raw))
        return raw

    def put_status(self, table: Table, old: Record, parts: Parts, status: Any) -> bytes:
        self.version += 1
        return table.commit_status(old, parts, status, self.version)

    def delete(self, table: Table, obj: Json, grace: int | None = None) -> None:
        """Remove it, or only mark it while a finalizer or a running Pod's kubelet has a say."""
        running = (
            table.resource.kind == "Pod"
            and obj["spec"].get("nodeName")
            and obj["status"].get("phase") not in ("Succeeded", "Failed")
        )
        grace = 0 if not running else DEFAULT_GRACE_SECONDS if grace is None else grace
        metadata = obj["metadata"]
        if grace < metadata.get("deletionGracePeriodSeconds", grace + 1):
            marks = {
                "deletionTimestamp": metadata.get("deletionTimestamp") or self._clock.timestamp(),
                "deletionGracePeriodSeconds": grace,
            }
            self.put(table, {**obj, "metadata": metadata | marks}, obj)

    def _commit(self, table: Table, key: str, obj: Json | None, parts: Parts | None = None) -> bytes:
        self.version += 1
        if table.resource.group == "admissionregistration.k8s.io":
            self._on_admission_change()
        return table.commit(key, obj, self.version, parts)

    def _remove(self, table: Table, obj: Json) -> None:
        metadata = obj["metadata"]
        if table.resource.kind == "Namespace":
            for other in self.tables.values():
                for record in list(other.records.values()) if other.resource.namespaced else ():
                    if (
                        record.attributes[f"{FIELD}metadata.namespace"] == metadata["name"]
                        and record.key in other.records
                    ):
                        self.delete(other, decode(record.raw))
        self._commit(table, key_of(obj), None)
        self._live_uids.discard(metadata["uid"])
        for dependent_table, key in self._dependents.pop(metadata["uid"], {}):
            if dependent := dependent_table.records.get(key):
                self._collect(dependent_table, decode(dependent.raw))

    def _collect(self, table: Table, obj: Json) -> None:
        """An object goes once all its owners have."""
        owners = obj["metadata"].get("ownerReferences")
        if owners and not any(owner["uid"] in self._live_uids for owner in owners):
            self.delete(table, obj)
