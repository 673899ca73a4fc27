"""Expands a scenario into the nodes, pools and Pods of one run."""

import re
import unicodedata
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import NamedTuple

from faker import Faker

from fakes.nvml.machine import Machine
from fakes.nvml.models import MODELS
from gpuplane.api.pool import PoolRef, PoolSpec
from gpuplane.api.selectors import DNS_LABEL, LabelSelector
from gpuplane.controllers.settings import ApprovalMode
from simulator.scenario import format
from simulator.scenario.document import Document
from simulator.scenario.durations import MAX_SECONDS
from simulator.scenario.format import PoolEntry, WorkloadEntry
from simulator.scenario.source import ScenarioError, nearest, quoted
from simulator.scenario.trace import read_trace

ZONES = 3
ZONE_LABEL = "topology.kubernetes.io/zone"
# Where the Pods of a ClusterGPUPool run, unless their workload names a namespace.
SHARED_NAMESPACE = "default"


class PlannedNode(NamedTuple):
    name: str
    model: str
    gpus: int
    labels: dict[str, str]

    def machine(self) -> Machine:
        return Machine(self.name, MODELS[self.model], self.gpus)


class PlannedPool(NamedTuple):
    ref: PoolRef
    spec: PoolSpec
    # Its GPUs, as node and slot.
    slots: list[tuple[str, int]]
    place: str


class PlannedPod(NamedTuple):
    start: float
    name: str
    namespace: str
    pool: PoolRef
    units: int
    duration: float | None


@dataclass(frozen=True)
class Plan:
    document: Document
    seed: int
    nodes: list[PlannedNode]
    pools: list[PlannedPool]
    # In order of their start.
    pods: list[PlannedPod]
    namespaces: list[str]


def make_plan(document: Document, seed: int | None = None) -> Plan:
    seed = document.scenario.seed if seed is None else seed
    _check_settings(document)
    nodes = list(_nodes(document))
    pools = list(_pools(document, nodes, seed))
    refs = {pool.ref.name: pool.ref for pool in pools}
    pods: list[PlannedPod] = []
    for index, entry in enumerate(document.scenario.workloads):
        expand = _traced_pods if entry.trace else _described_pods
        for pod in expand(document, f"workloads[{index}]", entry, refs):
            # The number keeps names apart, whatever a trace calls its jobs.
            pods.append(pod._replace(name=f"{pod.name}-{len(pods)}"))
            if len(pods) > format.MAX_PODS:
                raise document.error(
                    f"workloads[{index}]", f"more than the limit of {format.MAX_PODS:,} Pods in all"
                )
    pods.sort(key=lambda pod: pod.start)
    used = dict.fromkeys([*(pool.ref.namespace for pool in pools), *(pod.namespace for pod in pods)])
    return Plan(
        document, seed, nodes, pools, pods, [name for name in used if name not in ("", SHARED_NAMESPACE)]
    )


def _check_settings(document: Document) -> None:
    approval, place = document.scenario.settings.device_approval, "settings.deviceApproval"
    if (approval.mode is ApprovalMode.SELECTOR) != (approval.selector is not None):
        raise document.error(place, "the mode Selector and a `selector` go together")
    if approval.selector and (problem := next(approval.selector.problems(), None)):
        raise document.error(f"{place}.selector", problem)


def _model(document: Document, place: str, name: str) -> str:
    best = nearest(name, MODELS)
    if best.casefold() != name.casefold():
        raise document.error(
            place, f"unknown model {quoted(name)}; the nearest is {best!r}, of {', '.join(MODELS)}"
        )
    return best


def _check_namespace(document: Document, place: str, name: str) -> None:
    if name and (len(name) > 63 or not re.fullmatch(DNS_LABEL, name)):
        raise document.error(
            place, f"{quoted(name)} is not a namespace: use up to 63 lower case letters, digits and '-'"
        )


def _nodes(document: Document) -> Iterator[PlannedNode]:
    if not document.scenario.fleet:
        raise document.error("fleet", "needs at least one entry, such as {model: H100-80GB, nodes: 4}")
    number = gpus = 0
    for index, entry in enumerate(document.scenario.fleet):
        place = f"fleet[{index}]"
        model = _model(document, f"{place}.model", entry.model)
        if problem := next(LabelSelector(entry.labels).problems(), None):
            raise document.error(f"{place}.labels", problem)
        gpus += entry.nodes * entry.gpus_per_node
        if number + entry.nodes > format.MAX_NODES or gpus > format.MAX_FLEET_GPUS:
            raise document.error(
                place,
                f"past the limit of {format.MAX_NODES:,} nodes or {format.MAX_FLEET_GPUS:,} GPUs in all",
            )
        for _ in range(entry.nodes):
            labels = {ZONE_LABEL: f"zone-{number % ZONES}", **entry.labels}
            yield PlannedNode(f"node-{number:05d}", model, entry.gpus_per_node, labels)
            number += 1


def _pools(document: Document, nodes: list[PlannedNode], seed: int) -> Iterator[PlannedPool]:
    entries = document.scenario.pools
    if sum(entry.count or 1 for entry in entries) > format.MAX_POOLS:
        raise document.error("pools", f"more than the limit of {format.MAX_POOLS:,} pools in all")
    # By model, in fleet order.
    free: dict[str, deque[tuple[str, int]]] = {}
    for node in nodes:
        free.setdefault(node.model, deque()).extend((node.name, slot) for slot in range(node.gpus))
    tenants = _tenant_names(seed, taken={name for entry in entries for name in (entry.name, entry.namespace)})
    places: dict[str, str] = {}
    for index, entry in enumerate(entries):
        place = f"pools[{index}]"
        models = [_model(document, f"{place}.model", entry.model)] if entry.model else list(free)
        queues = [free[model] for model in models if model in free]
        wanted, left = entry.gpus * (entry.count or 1), sum(map(len, queues))
        if wanted > left:
            of_model = f" {models[0]}" if entry.model else ""
            raise document.error(
                f"{place}.gpus", f"needs {wanted:,} GPUs, but the fleet has {left:,}{of_model} left"
            )
        for ref in _refs(document, place, entry, tenants):
            if places.setdefault(ref.name, place) != place:
                raise document.error(
                    f"{place}.name", f"{quoted(ref.name)} is the name of {places[ref.name]} too"
                )
            slots = [
                min(filter(None, queues), key=lambda queue: queue[0]).popleft() for _ in range(entry.gpus)
            ]
            yield PlannedPool(ref, entry.spec, slots, place)


def _refs(document: Document, place: str, entry: PoolEntry, tenants: Iterator[str]) -> Iterator[PoolRef]:
    if entry.count is None:
        if not entry.name:
            raise document.error(place, "needs a `name`, or a `count` of generated tenants")
        _check_namespace(document, f"{place}.namespace", entry.namespace)
        yield PoolRef(entry.name, entry.namespace)
    elif entry.namespace:
        raise document.error(
            f"{place}.namespace", "cannot go with `count`: each generated tenant gets its own"
        )
    else:
        for _, tenant in zip(range(entry.count), tenants, strict=False):
            yield PoolRef(f"{entry.name}-{tenant}" if entry.name else tenant, tenant)


def _tenant_names(seed: int, taken: set[str]) -> Iterator[str]:
    faker = Faker("en_US", providers=["faker.providers.lorem"])
    faker.seed_instance(seed)
    while True:
        name = _slug(faker.word(part_of_speech="noun") + faker.numerify("-###"))
        if name not in taken:
            taken.add(name)
            yield name


def _slug(text: str) -> str:
    plain = unicodedata.normalize("NFKD", text[:200]).encode("ascii", "ignore").decode()
    return re.sub(r"[^a-z0-9]+", "-", plain.lower())[:50].strip("-")


def _unknown_pool(name: str, refs: dict[str, PoolRef]) -> str:
    hint = f"the nearest is {nearest(name, refs)!r}" if refs else "it has no `pools`"
    return f"the scenario has no pool {quoted(name)}; {hint}"


def _described_pods(
    document: Document, place: str, entry: WorkloadEntry, refs: dict[str, PoolRef]
) -> Iterator[PlannedPod]:
    if not entry.pool:
        raise document.error(place, "needs a `pool` (a name, or a pattern such as '*') or a `trace`")
    _check_namespace(document, f"{place}.namespace", entry.namespace)
    matching = (
        [refs[entry.pool]] if entry.pool in refs else [refs[n] for n in refs if fnmatchcase(n, entry.pool)]
    )
    if not matching:
        raise document.error(f"{place}.pool", _unknown_pool(entry.pool, refs))
    if entry.start + entry.pods * entry.interval > MAX_SECONDS:
        raise document.error(
            f"{place}.interval", f"the last Pod would start past the limit of {MAX_SECONDS // 86400} days"
        )
    for number in range(entry.pods):
        for ref in matching:
            namespace = entry.namespace or ref.namespace or SHARED_NAMESPACE
            yield PlannedPod(
                entry.start + number * entry.interval, "job", namespace, ref, entry.units, entry.duration
            )


def _traced_pods(
    document: Document, place: str, entry: WorkloadEntry, refs: dict[str, PoolRef]
) -> Iterator[PlannedPod]:
    for key in WorkloadEntry.__struct_encode_fields__:
        if key != "trace" and document.has(f"{place}.{key}"):
            raise document.error(f"{place}.{key}", "cannot go with `trace`, whose rows describe the Pods")
    path = document.path.parent / entry.trace
    try:
        for job in read_trace(path):
            ref = refs.get(job.pool.lower())
            if ref is None:
                raise ScenarioError(f"{path}:{job.line}: pool: {_unknown_pool(job.pool, refs)}")
            namespace = ref.namespace or SHARED_NAMESPACE
            yield PlannedPod(job.start, _slug(job.name) or "job", namespace, ref, job.units, job.duration)
    except ScenarioError as error:
        raise document.error(f"{place}.trace", str(error)) from None
