"""Checks a scenario's `faults`, and draws the time of each."""

import random
from collections.abc import Iterator
from fnmatch import fnmatchcase
from typing import NamedTuple

from agent.health.xids import APPLICATION_XIDS
from simulator.scenario.fault_format import MAX_FAULTS, FaultEntry, FaultKind
from simulator.scenario.plan import Plan
from simulator.scenario.source import nearest, quoted

# Past this, a client's own time-out would strike: that is `apiErrors`.
MAX_LATENCY_SECONDS = 30

# The target of a fault that found none.
NOTHING = "nothing"

_ALWAYS = ("kind", "at", "for", "until", "count", "perHour")
_NODES = ("node", "nodes", "pool")
KEYS = {
    FaultKind.XID: ("node", "gpu", "pool", "code", "instance", "repair"),
    FaultKind.GPU_LOST: ("node", "gpu", "pool"),
    FaultKind.NODE_LOSS: _NODES,
    FaultKind.NODE_REBOOT: _NODES,
    FaultKind.AGENT_CRASH: _NODES,
    FaultKind.KUBELET_RESTART: _NODES,
    FaultKind.LEADER_CRASH: (),
    FaultKind.LEADER_PARTITION: ("lateWrites",),
    FaultKind.API_LATENCY: ("components", "latency"),
    FaultKind.API_ERRORS: ("components", "share", "lostAnswers"),
    FaultKind.API_THROTTLING: ("components", "share", "retryAfter"),
    FaultKind.WATCH_DROP: ("components", "compact"),
    FaultKind.WEBHOOK_OUTAGE: (),
    FaultKind.REASSIGN: ("pool", "to", "gpus"),
    FaultKind.POOL_CHURN: ("pool",),
}


class PlannedFault(NamedTuple):
    # Counted from when the workloads start.
    at: float
    entry: FaultEntry
    # For its own choices, so that no other fault shifts them.
    seed: str


def schedule(plan: Plan) -> list[PlannedFault]:
    """In order of time. Raises `ScenarioError`, whatever the seed."""
    faults: list[PlannedFault] = []
    expected = 0.0
    for index, entry in enumerate(plan.document.scenario.faults):
        place = f"faults[{index}]"
        for check in (_key_problems, _time_problems, _target_problems):
            for key, cause in check(plan, place, entry):
                raise plan.document.error(f"{place}.{key}", cause)
        hours = ((entry.until or entry.at) - entry.at) / 3600
        expected += entry.per_hour * hours if entry.per_hour else entry.count or 1
        if expected > MAX_FAULTS:
            raise plan.document.error(place, f"more than the limit of {MAX_FAULTS:,} faults in all")
        seed = f"faults/{plan.seed}/{index}"
        times = sorted(_times(entry, random.Random(seed)))
        faults += (PlannedFault(at, entry, f"{seed}/{number}") for number, at in enumerate(times))
    return sorted(faults, key=lambda fault: fault.at)


def pools_matching(plan: Plan, pattern: str) -> list[str]:
    names = [pool.ref.name for pool in plan.pools]
    return [pattern] if pattern in names else [name for name in names if fnmatchcase(name, pattern or "*")]


def no_such_pool(plan: Plan, pattern: str) -> str:
    if not plan.pools:
        return "the scenario has no `pools`"
    best = nearest(pattern, (pool.ref.name for pool in plan.pools))
    return f"the scenario has no pool {quoted(pattern)}; the nearest is {best!r}"


def _times(entry: FaultEntry, rng: random.Random) -> Iterator[float]:
    if entry.until is None:
        yield entry.at
    elif entry.per_hour:
        at = entry.at
        while (at := at + rng.expovariate(entry.per_hour / 3600)) < entry.until:
            yield at
    else:
        yield from (rng.uniform(entry.at, entry.until) for _ in range(entry.count or 1))


Problems = Iterator[tuple[str, str]]


def _key_problems(plan: Plan, place: str, entry: FaultEntry) -> Problems:
    def has(key: str) -> bool:
        return plan.document.has(f"{place}.{key}")

    own = KEYS[entry.kind]
    for key in FaultEntry.__struct_encode_fields__:
        if key not in (*_ALWAYS, *own) and has(key):
            yield key, f"has no meaning for {entry.kind}, which takes {', '.join((*_ALWAYS[1:], *own))}"
    for one, other in (("node", "nodes"), ("node", "pool"), ("count", "perHour")):
        if has(one) and has(other):
            yield other, f"cannot go with `{one}`; give one of the two"
    if has("components") and not entry.components:
        yield "components", "is empty; leave it out to strike them all"
    if entry.kind is FaultKind.XID and entry.code in APPLICATION_XIDS and entry.lasts is not None:
        yield "for", f"XID {entry.code} is a program's own fault, and leaves nothing to repair"
    if has("repair") and entry.lasts is None:
        yield "repair", "needs `for`, the time until the repair"


def _time_problems(_: Plan, __: str, entry: FaultEntry) -> Problems:
    if entry.until is None and (entry.count or entry.per_hour):
        yield "count" if entry.count else "perHour", "needs `until`: the faults fall between `at` and then"
    if entry.until is not None and entry.until <= entry.at:
        yield "until", f"must be later than `at`, which is {entry.at:g} s"
    if entry.lasts == 0:
        yield "for", "must be more than 0"
    if not 0 < entry.latency <= MAX_LATENCY_SECONDS:
        yield "latency", f"must be more than 0, and at most {MAX_LATENCY_SECONDS} s"
    if not 1 <= entry.retry_after <= 60 or entry.retry_after % 1:
        yield "retryAfter", "must be whole seconds, from 1 to 60"


def _target_problems(plan: Plan, _: str, entry: FaultEntry) -> Problems:
    nodes = [node for node in plan.nodes if entry.node in ("", node.name)]
    if not nodes:
        first, last = plan.nodes[0].name, plan.nodes[-1].name
        yield "node", f"the fleet has no node {quoted(entry.node)}; its nodes are {first} to {last}"
    if entry.nodes > len(nodes):
        yield "nodes", f"the fleet has only {len(nodes):,}"
    if entry.gpu is not None and entry.gpu >= (most := max(node.gpus for node in nodes)):
        yield "gpu", f"must be a slot from 0 to {most - 1}"
    if entry.instance and entry.node and not nodes[0].machine().gpus[0].model.profiles:
        yield "instance", f"the GPUs of {entry.node} have no MIG"
    sources = pools_matching(plan, entry.pool)
    if not sources and (entry.pool or entry.kind in (FaultKind.REASSIGN, FaultKind.POOL_CHURN)):
        yield "pool", no_such_pool(plan, entry.pool)
    cut = (pool.ref.name for pool in plan.pools if pool.spec.resource.mig_profile)
    if entry.instance and set(sources).isdisjoint(cut):
        among = "that `pool` names " if entry.pool else ""
        yield "instance", f"no pool {among}has the unit MIG, so there is no instance to strike"
    if entry.kind is FaultKind.REASSIGN:
        targets = pools_matching(plan, entry.to)
        if not targets:
            yield "to", no_such_pool(plan, entry.to)
        if len({*sources, *targets}) < 2:
            yield "to", "needs a pool other than the one that the GPUs leave"
