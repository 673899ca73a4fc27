"""Expands a scenario into the nodes, pools and Pods of one run."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from faker import Faker

from fakes.nvml.machine import Machine
from fakes.nvml.models import MODELS, GpuModel
from gpuplane.api import names
from gpuplane.api.pool import PoolRef, PoolSpec
from gpuplane.api.selectors import LabelSelector
from gpuplane.controllers.settings import ApprovalMode
from simulator.scenario import format
from simulator.scenario.document import Document
from simulator.scenario.format import PoolEntry
from simulator.scenario.gpu_models import Models, find_model, models_of
from simulator.scenario.manifest_files import Manifest
from simulator.scenario.manifests import DEFAULT_NAMESPACE, Manifests, OwnPool, namespace_problem
from simulator.scenario.source import ScenarioError, quoted
from simulator.scenario.workloads import PlannedPod as PlannedPod
from simulator.scenario.workloads import Workloads, slug

ZONES = 3
ZONE_LABEL = "topology.kubernetes.io/zone"
# Every real kubelet sets these, and many manifests select by them.
PLATFORM_LABELS = {"kubernetes.io/os": "linux", "kubernetes.io/arch": "amd64"}
# Where the Pods of a ClusterGPUPool run, unless their workload names a namespace.
SHARED_NAMESPACE = DEFAULT_NAMESPACE


class PlannedNode(NamedTuple):
    name: str
    model: str
    gpus: int
    labels: dict[str, str]
    # Where `model` is the user's own.
    hardware: GpuModel | None = None

    def machine(self) -> Machine:
        return Machine(self.name, self.hardware or MODELS[self.model], self.gpus)


class PlannedPool(NamedTuple):
    ref: PoolRef
    spec: PoolSpec
    # Its GPUs, as node and slot.
    slots: list[tuple[str, int]]
    place: str
    # Where it is the user's own.
    manifest: Manifest | None = None


@dataclass(frozen=True)
class Plan:
    document: Document
    seed: int
    nodes: list[PlannedNode]
    pools: list[PlannedPool]
    # In order of their start.
    pods: list[PlannedPod]
    namespaces: list[str]
    # Those that the user's manifests do not enable for pools.
    disabled_namespaces: frozenset[str] = frozenset()
    # For the user: what of their manifests has no effect.
    notes: tuple[str, ...] = ()

    def pool_error(self, pool: PlannedPool, field: str, cause: str) -> ScenarioError:
        """`field` is a path in the pool's object, such as `spec.resource`, or ""."""
        if pool.manifest:
            return pool.manifest.error(field, cause)
        return self.document.error(f"{pool.place}.{field.partition('.')[2]}".rstrip("."), cause)


def make_plan(document: Document, seed: int | None = None) -> Plan:
    seed = document.scenario.seed if seed is None else seed
    _check_settings(document)
    models, manifests = models_of(document), Manifests(document)
    nodes = list(_nodes(document, models))
    pools = list(_pools(document, manifests, models, nodes, seed))
    pods = Workloads(document, manifests, {pool.ref: pool.spec for pool in pools}, seed).pods()
    used = dict.fromkeys([*(pool.ref.namespace for pool in pools), *(pod.namespace for pod in pods)])
    disabled = [name for name, enabled in manifests.namespaces.items() if not enabled and name in used]
    notes = (
        *manifests.notes(),
        *islice(_mixed_backends(pools), 1),
        *(
            f"the Namespace {name} lacks {names.ENABLED_LABEL}=true, so its Pods are denied"
            for name in disabled
        ),
    )
    namespaces = [name for name in {**used, **manifests.namespaces} if name not in ("", SHARED_NAMESPACE)]
    closed = frozenset(name for name, enabled in manifests.namespaces.items() if not enabled)
    return Plan(document, seed, nodes, pools, pods, namespaces, closed, notes)


def _check_settings(document: Document) -> None:
    approval, place = document.scenario.settings.device_approval, "settings.deviceApproval"
    if (approval.mode is ApprovalMode.SELECTOR) != (approval.selector is not None):
        raise document.error(place, "the mode Selector and a `selector` go together")
    if approval.selector and (problem := next(approval.selector.problems(), None)):
        raise document.error(f"{place}.selector", problem)


def _nodes(document: Document, models: Models) -> Iterator[PlannedNode]:
    if not document.scenario.fleet:
        raise document.error("fleet", "needs at least one entry, such as {model: H100-80GB, nodes: 4}")
    number = gpus = 0
    for index, entry in enumerate(document.scenario.fleet):
        place = f"fleet[{index}]"
        model = find_model(document, f"{place}.model", entry.model, models)
        if problem := next(LabelSelector(entry.labels).problems(), None):
            raise document.error(f"{place}.labels", problem)
        gpus += entry.nodes * entry.gpus_per_node
        if number + entry.nodes > format.MAX_NODES or gpus > format.MAX_FLEET_GPUS:
            raise document.error(
                place,
                f"past the limit of {format.MAX_NODES:,} nodes or {format.MAX_FLEET_GPUS:,} GPUs in all",
            )
        for _ in range(entry.nodes):
            labels = {ZONE_LABEL: f"zone-{number % ZONES}", **PLATFORM_LABELS, **entry.labels}
            yield PlannedNode(f"node-{number:05d}", model, entry.gpus_per_node, labels, models[model])
            number += 1


def _pools(
    document: Document, manifests: Manifests, known: Models, nodes: list[PlannedNode], seed: int
) -> Iterator[PlannedPool]:
    entries = document.scenario.pools
    unlisted = dict(manifests.pools)
    if (
        len(unlisted) + sum(entry.count or 1 for entry in entries if entry.name not in unlisted)
        > format.MAX_POOLS
    ):
        raise document.error("pools", f"more than the limit of {format.MAX_POOLS:,} pools in all")
    # By model, in fleet order.
    free: dict[str, deque[tuple[str, int]]] = {}
    for node in nodes:
        free.setdefault(node.model, deque()).extend((node.name, slot) for slot in range(node.gpus))
    named: list[PoolEntry | PoolRef] = [*entries, *(own.ref for own in unlisted.values())]
    taken = {*manifests.namespaces, *(name for pool in named for name in (pool.name, pool.namespace))}
    tenants = _tenant_names(seed, taken)
    places: dict[str, str] = {}
    for index, entry in enumerate(entries):
        place = f"pools[{index}]"
        models = [find_model(document, f"{place}.model", entry.model, known)] if entry.model else list(free)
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
            slots = _take_nodes(queues, entry.gpus) if entry.whole_nodes else _take(queues, entry.gpus)
            if len(slots) < entry.gpus:
                raise document.error(
                    f"{place}.gpus",
                    f"needs {entry.gpus:,} GPUs on nodes of its own, but only {len(slots):,} such are left",
                )
            if own := unlisted.pop(ref.name, None):
                _check_only_gpus(document, place, entry, own)
                yield PlannedPool(own.ref, own.spec, slots, place, own.manifest)
            else:
                yield PlannedPool(ref, entry.spec, slots, place)
    for own in unlisted.values():
        if not own.spec.device_assignment.auto_approve_selector:
            manifests.note(
                own.manifest, "the pool gets no GPUs; list it under `pools`, with `name` and `gpus`"
            )
        elif document.scenario.settings.device_approval.mode is ApprovalMode.MANUAL:
            manifests.note(
                own.manifest, "the pool takes no GPUs while settings.deviceApproval.mode is Manual"
            )
        yield PlannedPool(own.ref, own.spec, [], "manifests", own.manifest)


def _take(queues: list[deque[tuple[str, int]]], count: int) -> list[tuple[str, int]]:
    return [
        min(filter(None, queues), key=lambda queue: queue[0]).popleft() for _ in range(count) if any(queues)
    ]


def _take_nodes(queues: list[deque[tuple[str, int]]], count: int) -> list[tuple[str, int]]:
    """A node that an earlier pool has begun stays for later ones. The rest of its own last goes to none."""
    begun = [_rest_of_node(queue) for queue in queues]
    slots = _take(queues, count)
    for queue, rest in zip(queues, begun, strict=True):
        _rest_of_node(queue)
        queue.extendleft(reversed(rest))
    return slots


def _rest_of_node(queue: deque[tuple[str, int]]) -> list[tuple[str, int]]:
    rest = []
    while queue and queue[0][1]:
        rest.append(queue.popleft())
    return rest


def _mixed_backends(pools: list[PlannedPool]) -> Iterator[str]:
    first: dict[str, PlannedPool] = {}
    for pool in pools:
        rivals = (first.setdefault(node, pool) for node, _ in pool.slots)
        if rival := next((r for r in list(rivals) if r.spec.backend is not pool.spec.backend), None):
            yield (
                f"the pools {rival.ref.name} and {pool.ref.name} share a node, which runs only one backend; "
                "`wholeNodes: true` gives a pool nodes of its own"
            )


def _check_only_gpus(document: Document, place: str, entry: PoolEntry, own: OwnPool) -> None:
    for key in ("count", *PoolSpec.__struct_encode_fields__):
        if document.has(f"{place}.{key}"):
            raise document.error(
                f"{place}.{key}",
                f"{own.manifest} defines this pool; here it takes only `gpus`, `model` and `wholeNodes`",
            )
    if entry.namespace not in ("", own.ref.namespace):
        raise document.error(f"{place}.namespace", f"{own.manifest} defines this pool as {own.ref}")


def _refs(document: Document, place: str, entry: PoolEntry, tenants: Iterator[str]) -> Iterator[PoolRef]:
    if entry.count is None:
        if not entry.name:
            raise document.error(place, "needs a `name`, or a `count` of generated tenants")
        if problem := namespace_problem(entry.namespace):
            raise document.error(f"{place}.namespace", problem)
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
        name = slug(faker.word(part_of_speech="noun") + faker.numerify("-###"))
        if name not in taken:
            taken.add(name)
            yield name
