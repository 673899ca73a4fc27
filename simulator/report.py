"""The result of a run. Its JSON form is a public format: add fields, and rename or drop none."""

import hashlib
from collections import Counter
from collections.abc import Iterator, Sequence

import msgspec

from fakes.apiserver.storage import Storage
from fakes.apiserver.table import decode
from gpuplane.api.conditions import find_condition
from gpuplane.api.device import ASSIGNED, GPU_DEVICE, DeviceState
from simulator.actors import Actors
from simulator.history import History
from simulator.scenario.plan import Plan

MAX_VIOLATIONS = 1000


class QueueWait(msgspec.Struct, frozen=True):
    """Seconds from a Pod's first submission to its start. One still `waiting` counts with its wait so far."""

    pods: int = 0
    waiting: int = 0
    p50: float = 0
    p95: float = 0
    p99: float = 0
    max: float = 0
    # The figures that fall on a Pod that never started, and so only tell how long the run went on.
    never: tuple[str, ...] = ()

    def figure(self, name: str) -> float | None:
        """`p50`, `p95`, `p99` or `max`. None for never."""
        return None if name in self.never else float(getattr(self, name))


class FaultResult(msgspec.Struct, rename="camel"):
    kind: str
    target: str
    # Both since the run began. A fault has ended when its cause was lifted.
    at_seconds: float
    ended_seconds: float | None
    # From its end, or its start if it has no duration, until the cluster is right again. None if never.
    recovery_seconds: float | None
    detail: str = ""


class ExpectationResult(msgspec.Struct):
    name: str
    limit: float
    # None if it never came about.
    measured: float | None
    met: bool
    # "seconds", or nothing for a count.
    unit: str = ""


class ApiLoad(msgspec.Struct):
    reads: int
    writes: int
    lists: int
    relists: int
    watches: int
    deliveries: int


class PoolResult(msgspec.Struct, rename="camel"):
    total: int
    used: int
    available: int
    peak_used: int
    namespace: str
    unit: str
    queue_wait: QueueWait = QueueWait()
    # Unit-seconds that running Pods held, over those that the pool had, while the workloads ran.
    utilisation: float = 0


class PodCounts(msgspec.Struct):
    created: int
    running: int
    pending: int
    succeeded: int
    failed: int
    denied: int


class WriteCounts(msgspec.Struct, rename="camel"):
    by_resource: dict[str, int]
    # Both from nothing until the GPUs are assigned, without Lease renewals.
    most_per_device: int = 0
    others_per_node: float = 0
    # In the idle time that ends a run, without Lease renewals.
    when_settled: int = 0


class Report(msgspec.Struct, rename="camel"):
    scenario: str
    seed: int
    ok: bool
    violations: list[str]
    nodes: int
    devices: int
    assigned_devices: int
    namespaces: int
    pools: dict[str, PoolResult]
    pods: PodCounts
    # Each by its cause.
    held_back: dict[str, int]
    denied_assignments: dict[str, int]
    denied_pods: dict[str, int]
    pending_pods: dict[str, int]
    control_plane_writes: int
    writes: WriteCounts
    converged_seconds: float
    virtual_seconds: float
    wall_seconds: float
    digest: str
    # In real time: the longest that a timer of the simulator's own was late.
    lag_seconds: float = 0
    queue_wait: QueueWait = QueueWait()
    peak_gpus_in_use: int = 0
    failed_pods: dict[str, int] = {}
    faults: list[FaultResult] = []
    expectations: list[ExpectationResult] = []
    # By component. Only a simulated API server can tell.
    api: dict[str, ApiLoad] = {}
    # For the page alone.
    history: History | msgspec.UnsetType = msgspec.UNSET

    def set_expectations(self, results: Sequence[ExpectationResult]) -> None:
        self.expectations = list(results)
        self.ok = not self.violations and all(result.met for result in results)

    def to_json(self) -> bytes:
        public = msgspec.structs.replace(self, history=msgspec.UNSET)
        return msgspec.json.format(msgspec.json.encode(public)) + b"\n"


def summarise(
    plan: Plan,
    storage: Storage,
    actors: Actors,
    *,
    violations: list[str],
    peaks: Counter[str],
    writes: WriteCounts,
    converged_seconds: float,
    virtual_seconds: float,
    faults: Sequence[FaultResult] = (),
) -> Report:
    devices, pods = storage.tables[GPU_DEVICE.plural], storage.tables["pods"]
    if more := violations[MAX_VIOLATIONS:]:
        violations = [*violations[:MAX_VIOLATIONS], f"and {len(more):,} more"]
    phases = (pods.count("status.phase", phase) for phase in ("Running", "Pending", "Succeeded", "Failed"))
    return Report(
        scenario=plan.document.name,
        seed=plan.seed,
        ok=not violations,
        violations=violations,
        nodes=len(storage.tables["nodes"].records),
        devices=len(devices.records),
        assigned_devices=devices.count("status.state", DeviceState.ASSIGNED),
        namespaces=len(plan.namespaces),
        pools=dict(_pool_results(plan, storage, peaks)),
        pods=PodCounts(actors.pods_created, *phases, denied=actors.denied_pods.total()),  # type: ignore[misc]
        held_back=held_back(storage),
        denied_assignments=dict(actors.denied_assignments.most_common()),
        pending_pods=pending_pods(storage),
        denied_pods=dict(actors.denied_pods.most_common()),
        control_plane_writes=sum(writes.by_resource.values()),
        writes=writes,
        converged_seconds=round(converged_seconds, 3),
        virtual_seconds=round(virtual_seconds, 3),
        wall_seconds=0,
        digest=digest(storage),
        failed_pods=failed_pods(storage),
        faults=list(faults),
    )


def _pool_results(plan: Plan, storage: Storage, peaks: Counter[str]) -> Iterator[tuple[str, PoolResult]]:
    for planned in plan.pools:
        ref, resource = planned.ref, planned.spec.resource
        if record := storage.tables[ref.kind.plural].records.get(ref.key):
            shown = ref.kind.decode(record.raw).status.capacity
            unit = resource.mig_profile or "card"
            if resource.slices_per_unit > 1:
                unit = f"1/{resource.slices_per_unit} {unit}"
            yield (
                ref.name,
                PoolResult(shown.total, shown.used, shown.available, peaks[ref.name], ref.namespace, unit),
            )


def digest(storage: Storage) -> str:
    """Of every stored byte: UIDs, versions and timestamps too, so that any other order of events shows."""
    state = hashlib.sha256()
    for _, table in sorted(storage.tables.items()):
        for key in sorted(table.records):
            state.update(table.records[key].raw)
    return state.hexdigest()


def held_back(storage: Storage) -> dict[str, int]:
    causes: Counter[str] = Counter()
    for record in storage.tables[GPU_DEVICE.plural].where("status.state!=Assigned"):
        assigned = find_condition(GPU_DEVICE.decode(record.raw).status.conditions, ASSIGNED)
        if assigned and assigned.status != "True":
            causes[f"{assigned.reason}: {assigned.message}"] += 1
    return dict(causes.most_common())


def failed_pods(storage: Storage) -> dict[str, int]:
    causes: Counter[str] = Counter()
    for record in storage.tables["pods"].where("status.phase=Failed"):
        status = decode(record.raw)["status"]
        causes[": ".join(filter(None, map(status.get, ("reason", "message")))) or "no reason was given"] += 1
    return dict(causes.most_common())


def pending_pods(storage: Storage) -> dict[str, int]:
    """By what the scheduler said when it first tried each, or else by what its kubelet says."""
    causes: Counter[str] = Counter()
    for record in storage.tables["pods"].where("status.phase=Pending"):
        pod = decode(record.raw)
        said = [
            condition["message"]
            for condition in pod["status"].get("conditions", ())
            if "message" in condition
        ]
        if "nodeName" in pod["spec"]:
            said = [
                ": ".join(filter(None, map(pod["status"].get, ("reason", "message")))) or "it is starting"
            ]
        causes[said[0] if said else f"the scheduler {pod['spec']['schedulerName']} is not simulated"] += 1
    return dict(causes.most_common())
