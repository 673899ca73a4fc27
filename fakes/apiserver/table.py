"""The stored objects of one resource, their recent history, and who is watching them."""

import asyncio
from collections import deque
from itertools import takewhile

import msgspec

from fakes.apiserver.filters import FIELD, Filter
from fakes.apiserver.resources import Json, Resource
from gpuplane.kube.errors import api_error
from gpuplane.kube.transport import RawEvent

# Changes kept for watches that resume. An older resource version is Gone.
HISTORY = 10_000

_ABSENT: Json = {}

encode = msgspec.json.Encoder().encode
decode = msgspec.json.Decoder(Json).decode


class Record(msgspec.Struct, frozen=True, gc=False):
    """Kept as JSON: a fraction of a dict's memory, and nobody can change it in place."""

    key: str
    version: int
    raw: bytes
    # Its labels and selectable fields.
    attributes: dict[str, str]


class Change(msgspec.Struct, frozen=True, gc=False):
    version: int
    old: Record | None
    new: Record | None


class Watcher:
    __slots__ = ("events", "filter", "waiter")

    def __init__(self, filter: Filter) -> None:
        self.filter = filter
        self.events: list[RawEvent] = []
        self.waiter: asyncio.Future[None] | None = None

    def notice(self, change: Change) -> None:
        """An object that starts or stops matching is added or deleted, as far as this watcher knows."""
        old, new = change.old, change.new
        was = old is not None and self.filter.matches(old.attributes)
        if new and self.filter.matches(new.attributes):
            self.events.append(("MODIFIED" if was else "ADDED", new.raw))
        elif old and was:
            last = decode(old.raw)
            last["metadata"]["resourceVersion"] = str(change.version)
            self.events.append(("DELETED", encode(last)))
        else:
            return
        self.wake()

    def wake(self) -> None:
        if self.waiter and not self.waiter.done():
            self.waiter.set_result(None)


class Table:
    def __init__(self, resource: Resource) -> None:
        self.resource = resource
        self.records: dict[str, Record] = {}
        paths = ("metadata.name", "metadata.namespace", *resource.selectable)
        self._fields = [(FIELD + path, path.split(".")) for path in paths]
        self._history: deque[Change] = deque()
        self._forgotten_up_to = 0
        # Both by attribute, then by its value. An index is built when a list first needs it.
        self._indexes: dict[str, dict[str | None, dict[str, None]]] = {}
        self._watchers: dict[str, dict[str | None, dict[Watcher, None]]] = {}

    def select(self, filter: Filter) -> list[Record]:
        keys = self._index(filter.anchor[0]).get(filter.anchor[1], {}) if filter.anchor else self.records
        return [record for key in sorted(keys) if filter.matches((record := self.records[key]).attributes)]

    def where(self, fields: str) -> list[Record]:
        return self.select(
            Filter(namespace="", labels="", fields=fields, selectable=self.resource.selectable)
        )

    def count(self, field: str, value: str) -> int:
        return len(self._index(FIELD + field).get(value, ()))

    def commit(self, key: str, obj: Json | None, version: int) -> bytes:
        """Store `obj`, or remove the key if it is None, and tell the watchers."""
        old, new = self.records.get(key), None
        if obj is None:
            del self.records[key]
        else:
            obj["metadata"]["resourceVersion"] = str(version)
            attributes = self._attributes(obj)
            if old and old.attributes == attributes:
                attributes = old.attributes
            new = self.records[key] = Record(key, version, encode(obj), attributes)
        change = Change(version, old, new)
        self._history.append(change)
        if len(self._history) > HISTORY:
            self._forgotten_up_to = self._history.popleft().version
        self._reindex(key, old, new)
        self._notify(change)
        return new.raw if new else b"{}"

    def subscribe(self, watcher: Watcher, *, after: int | None) -> None:
        if after is None:
            watcher.events += [("ADDED", record.raw) for record in self.select(watcher.filter)]
        elif after < self._forgotten_up_to:
            raise api_error(410, "Expired", f"too old resource version: {after} ({self._forgotten_up_to})")
        else:
            missed = list(takewhile(lambda change: change.version > after, reversed(self._history)))
            for change in reversed(missed):
                watcher.notice(change)
        attribute, value = watcher.filter.anchor or ("", None)
        self._watchers.setdefault(attribute, {}).setdefault(value, {})[watcher] = None

    def unsubscribe(self, watcher: Watcher) -> None:
        attribute, value = watcher.filter.anchor or ("", None)
        by_value = self._watchers[attribute]
        del by_value[value][watcher]
        if not by_value[value]:
            del by_value[value]

    def compact(self, up_to: int) -> None:
        self._history.clear()
        self._forgotten_up_to = up_to

    def _attributes(self, obj: Json) -> dict[str, str]:
        attributes = dict(obj["metadata"].get("labels") or ())
        for attribute, path in self._fields:
            value = obj
            for step in path:
                value = value.get(step) or _ABSENT
            attributes[attribute] = "" if value is _ABSENT else str(value)
        return attributes

    def _index(self, attribute: str) -> dict[str | None, dict[str, None]]:
        if attribute not in self._indexes:
            index = self._indexes[attribute] = {}
            for key, record in self.records.items():
                index.setdefault(record.attributes.get(attribute), {})[key] = None
        return self._indexes[attribute]

    def _reindex(self, key: str, old: Record | None, new: Record | None) -> None:
        for attribute, index in self._indexes.items():
            before = old.attributes.get(attribute) if old else None
            after = new.attributes.get(attribute) if new else None
            if old and new and before == after:
                continue
            if old:
                del index[before][key]
                if not index[before]:
                    del index[before]
            if new:
                index.setdefault(after, {})[key] = None

    def _notify(self, change: Change) -> None:
        old, new = change.old, change.new
        for attribute, by_value in self._watchers.items():
            before = old.attributes.get(attribute) if old else None
            after = new.attributes.get(attribute) if new else None
            for value in (after,) if before == after else (before, after):
                for watcher in by_value.get(value, ()):
                    watcher.notice(change)
