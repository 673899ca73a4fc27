"""The stored objects of one resource, their recent history, and who is watching them."""

import asyncio
from collections import deque
from itertools import takewhile
from typing import Any

import msgspec

from fakes.apiserver.filters import FIELD, Filter
from fakes.apiserver.lag import Lag
from fakes.apiserver.record import Parts
from fakes.apiserver.record import Record as Record
from fakes.apiserver.record import decode as decode
from fakes.apiserver.record import encode as encode
from fakes.apiserver.resources import Json, Resource
from gpuplane.kube.errors import api_error
from gpuplane.kube.transport import RawEvent

# Changes kept for watches that resume. An older resource version is Gone.
HISTORY = 10_000

_ABSENT: Json = {}


class Change(msgspec.Struct, frozen=True, gc=False):
    version: int
    old: Record | None
    new: Record | None


class Watcher:
    __slots__ = ("events", "filter", "lag", "waiter")

    def __init__(self, filter: Filter, lag: Lag) -> None:
        self.filter = filter
        self.lag = lag
        self.events: list[RawEvent] = []
        self.waiter: asyncio.Future[None] | None = None

    def notice(self, change: Change) -> None:
        old, new, matches = change.old, change.new, self.filter.matches
        self.tell(
            change, old is not None and matches(old.attributes), new is not None and matches(new.attributes)
        )

    def tell(self, change: Change, matched: bool, matches: bool) -> None:
        """An object that starts or stops matching is added or deleted, as far as this watcher knows."""
        if matches and change.new:
            self.events.append(("MODIFIED" if matched else "ADDED", change.new.raw))
        elif matched and change.old:
            self.events.append(("DELETED", change.old.parts().at(change.version)))
        else:
            return
        if self.waiter and len(self.events) == 1:
            self.lag.release(self.waiter)

    def wake(self) -> None:
        waiter, self.waiter = self.waiter, None
        if waiter and not waiter.done():
            waiter.set_result(None)


class Table:
    def __init__(self, resource: Resource) -> None:
        self.resource = resource
        self.records: dict[str, Record] = {}
        paths = ("metadata.name", "metadata.namespace", *resource.selectable)
        self._fields = [(FIELD + path, path.split(".")) for path in paths]
        self._status_fields = [(name, path[1:]) for name, path in self._fields if path[0] == "status"]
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

    def commit(self, key: str, obj: Json | None, version: int, parts: Parts | None = None) -> bytes:
        """Store `obj`, or remove the key if it is None, and tell the watchers."""
        old = self.records.get(key)
        if obj is None:
            del self.records[key]
            self._announce(key, Change(version, old, None))
            return b"{}"
        return self._store(key, old, version, parts or Parts.of(obj), self._attributes(obj, old))

    def commit_status(self, old: Record, parts: Parts, status: Any, version: int) -> bytes:
        """`status` is what `parts` has, as a struct."""
        attributes = old.attributes.copy()
        for attribute, path in self._status_fields:
            value = status
            for step in path:
                value = value and getattr(value, step)
            attributes[attribute] = str(value) if value else ""
        return self._store(old.key, old, version, parts, attributes)

    def subscribe(self, watcher: Watcher, *, after: int | None) -> None:
        if after is None:
            watcher.events += [("ADDED", record.raw) for record in self.select(watcher.filter)]
        elif after < self._forgotten_up_to:
            raise api_error(410, "Expired", f"too old resource version: {after} ({self._forgotten_up_to})")
        elif self._history and self._history[-1].version > after:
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

    def _store(
        self, key: str, old: Record | None, version: int, parts: Parts, attributes: dict[str, str]
    ) -> bytes:
        if old:
            key = old.key
            if old.attributes == attributes:
                attributes = old.attributes
        new = self.records[key] = Record(key, version, parts.at(version), attributes, len(parts.status))
        self._announce(key, Change(version, old, new))
        return new.raw

    def _announce(self, key: str, change: Change) -> None:
        self._history.append(change)
        if len(self._history) > HISTORY:
            self._forgotten_up_to = self._history.popleft().version
        old, new = change.old, change.new
        if self._indexes and not (old and new and old.attributes is new.attributes):
            self._reindex(key, old, new)
        for attribute, by_value in self._watchers.items():
            before = old.attributes.get(attribute) if old else None
            after = new.attributes.get(attribute) if new else None
            for value in (after,) if before == after else (before, after):
                for watcher in by_value.get(value, ()):
                    if watcher.filter.only_anchor:
                        watcher.tell(
                            change, old is not None and before == value, new is not None and after == value
                        )
                    else:
                        watcher.notice(change)

    def _attributes(self, obj: Json, old: Record | None) -> dict[str, str]:
        attributes = dict(obj["metadata"].get("labels") or ())
        unparsed = old if type(obj.get("status")) is msgspec.Raw else None
        for attribute, path in self._fields:
            if unparsed and path[0] == "status":
                attributes[attribute] = unparsed.attributes[attribute]
                continue
            value = obj
            for step in path:
                if not (value := value.get(step, _ABSENT)):
                    break
            attributes[attribute] = str(value) if value else ""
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
