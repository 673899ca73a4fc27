"""How long Pods wait, and what they then hold of their pools."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

from gpuplane.api.backends import units_held
from gpuplane.api.core import Pod
from gpuplane.api.pod_requests import pool_requests
from simulator.report import QueueWait

# Less is the time that any Pod takes to be admitted and bound. As a queue, each would be a spike.
QUEUED_SECONDS = 1.0
PERCENTILES = {"p50": 50, "p95": 95, "p99": 99, "max": 100}


@dataclass(slots=True)
class Stay:
    """One Pod's time in the cluster, on the loop's clock."""

    key: str
    # By pool name.
    units: dict[str, int]
    submitted: float
    started: float | None = None
    ended: float | None = None

    def left_queue(self) -> float | None:
        """A Pod that fails or is deleted before it starts has waited until then."""
        return self.ended if self.started is None else self.started


class Stays:
    def __init__(self) -> None:
        self.all: list[Stay] = []
        self._by_uid: dict[str, Stay] = {}

    def note(self, old: Pod | None, new: Pod | None, now: float) -> bool:
        """Whether a Pod has started or ended by this change."""
        moved = False
        if old and (new is None or new.metadata.uid != old.metadata.uid):
            moved = _end(self._by_uid.pop(old.metadata.uid), now)
        if new is None:
            return moved
        if (stay := self._by_uid.get(new.metadata.uid)) is None:
            units = {claim.name: count for claim, count in pool_requests(new.spec).items()}
            stay = self._by_uid[new.metadata.uid] = Stay(new.metadata.key, units, now)
            self.all.append(stay)
        if stay.started is None and new.status.phase in ("Running", "Succeeded"):
            stay.started, moved = now, True
            if new.status.extended_resource_claim_status:
                stay.units = {claim.name: units for claim, units in units_held(new).items()}
        return (new.status.finished and _end(stay, now)) or moved

    def backdate(self, first_tries: Mapping[str, float]) -> None:
        """To a tenant's first try, which an outage may have refused. A later Pod of that name is new."""
        unclaimed = dict(first_tries)
        for stay in self.all:
            stay.submitted = min(stay.submitted, unclaimed.pop(stay.key, math.inf))

    def by_pool(self) -> dict[str, list[Stay]]:
        found: dict[str, list[Stay]] = {}
        for stay in self.all:
            for pool in stay.units:
                found.setdefault(pool, []).append(stay)
        return found


def _end(stay: Stay, now: float) -> bool:
    if stay.ended is not None:
        return False
    stay.ended = now
    return True


def queue_wait(stays: Sequence[Stay], now: float) -> QueueWait:
    """Percentiles by nearest rank. A Pod that still waits ranks last, however late it came."""
    if not stays:
        return QueueWait()
    over = sorted(left - stay.submitted for stay in stays if (left := stay.left_queue()) is not None)
    so_far = sorted(now - stay.submitted for stay in stays if stay.left_queue() is None)
    waits = list(accumulate([*over, *so_far], max))
    ranks = {name: math.ceil(len(waits) * percent / 100) for name, percent in PERCENTILES.items()}
    p50, p95, p99, most = (round(waits[rank - 1], 3) for rank in ranks.values())
    never = tuple(name for name, rank in ranks.items() if rank > len(over))
    return QueueWait(len(waits), len(so_far), p50, p95, p99, most, never)


def queue_changes(stays: Iterable[Stay]) -> Iterator[tuple[float, int]]:
    for stay in stays:
        if (left := stay.left_queue()) is None:
            yield stay.submitted, 1
        elif left - stay.submitted >= QUEUED_SECONDS:
            yield from ((stay.submitted, 1), (left, -1))


def use_changes(stays: Iterable[Stay], pool: str) -> Iterator[tuple[float, int]]:
    for stay in stays:
        if stay.started is not None:
            yield stay.started, stay.units[pool]
            if stay.ended is not None:
                yield stay.ended, -stay.units[pool]


def area(changes: Iterable[tuple[float, int]], start: float, end: float) -> float:
    """Under the running sum of the changes, between two times."""
    return sum(change * (end - max(time, start)) for time, change in changes if time < end)
