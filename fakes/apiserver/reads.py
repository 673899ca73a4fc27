"""List and watch."""

import asyncio
from collections.abc import AsyncGenerator
from functools import lru_cache

from fakes.apiserver.filters import Filter
from fakes.apiserver.lag import Lag
from fakes.apiserver.storage import Storage
from fakes.apiserver.table import Record, Table, Watcher, encode
from fakes.apiserver.traffic import Traffic
from gpuplane.kube.errors import api_error
from gpuplane.kube.transport import RawEvent, Request

# Lists that were left unfinished are dropped, oldest first, past this many.
MAX_OPEN_LISTS = 256
# An event reaches its watchers at most this long after its write.
WATCH_LAG_SECONDS = 0.02


# A client watches what it has just listed, and then again and again.
_parsed = lru_cache(maxsize=1024)(Filter)


def _filter(table: Table, request: Request) -> Filter:
    return _parsed(
        namespace=request.namespace,
        labels=request.query.get("labelSelector", ""),
        fields=request.query.get("fieldSelector", ""),
        selectable=table.resource.selectable,
    )


class Reads:
    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        # Every page of one list shows the same moment.
        self._open_lists: dict[str, tuple[int, list[Record], int]] = {}
        self._tokens = 0
        self._delivery = Lag(WATCH_LAG_SECONDS, together=WATCH_LAG_SECONDS)

    def page(self, table: Table, request: Request) -> bytes:
        if token := request.query.get("continue"):
            if token not in self._open_lists:
                raise api_error(410, "Expired", "the continue token has expired; list again from the start")
            version, records, start = self._open_lists.pop(token)
        else:
            version, records, start = self._storage.version, table.select(_filter(table, request)), 0
        end = start + (int(request.query.get("limit", 0)) or len(records))
        metadata: dict[str, str | int] = {"resourceVersion": str(version)}
        if end < len(records):
            self._tokens += 1
            metadata["continue"] = token = str(self._tokens)
            self._open_lists[token] = version, records, end
            if not request.query.keys() & {"labelSelector", "fieldSelector"}:
                metadata["remainingItemCount"] = len(records) - end
            if len(self._open_lists) > MAX_OPEN_LISTS:
                del self._open_lists[next(iter(self._open_lists))]
        items = b",".join(record.raw for record in records[start:end])
        return b'{"metadata":%b,"items":[%b]}' % (encode(metadata), items)

    async def watch(
        self, table: Table, request: Request, *, open_watchers: dict[Watcher, None], traffic: Traffic
    ) -> AsyncGenerator[list[RawEvent], None]:
        """Runs until its time is up, or until the caller takes it out of `open_watchers` and wakes it."""
        loop = asyncio.get_running_loop()
        watcher = Watcher(_filter(table, request), self._delivery)
        table.subscribe(watcher, after=int(request.query.get("resourceVersion", 0)) or None)
        open_watchers[watcher] = None
        expired = False

        def expire() -> None:
            nonlocal expired
            expired = True
            # The real server also sends one each minute. No client may count on that, and it would
            # wake every idle agent.
            if request.query.get("allowWatchBookmarks") == "true":
                bookmark = b'{"metadata":{"resourceVersion":"%d"}}' % self._storage.version
                watcher.events.append(("BOOKMARK", bookmark))
                traffic.deliveries -= 1
            watcher.wake()

        timer = loop.call_later(int(request.query.get("timeoutSeconds", 1800)), expire)
        try:
            while watcher in open_watchers:
                if watcher.events:
                    events, watcher.events = watcher.events, []
                    traffic.deliveries += len(events)
                    yield events
                    del events
                elif expired:
                    return
                else:
                    watcher.waiter = loop.create_future()
                    await watcher.waiter
            raise api_error(503, "ServiceUnavailable", "the watch was cut off")
        finally:
            timer.cancel()
            table.unsubscribe(watcher)
            open_watchers.pop(watcher, None)
