"""The result of a run. Its JSON form is a public format: add fields, and rename or drop none."""

import hashlib
from collections import Counter

import msgspec

from fakes.apiserver.storage import Storage
from fakes.apiserver.table import decode
from gpuplane.api.conditions import find_condition
from gpuplane.api.device import ASSIGNED, GPU_DEVICE


class PoolResult(msgspec.Struct, rename="camel"):
    total: int
    used: int
    available: int
    peak_used: int
    namespace: str
    unit: str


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

    def to_json(self) -> bytes:
        return msgspec.json.format(msgspec.json.encode(self)) + b"\n"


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


def pending_pods(storage: Storage) -> dict[str, int]:
    """By what the scheduler said when it first tried each."""
    causes: Counter[str] = Counter()
    for record in storage.tables["pods"].where("status.phase=Pending"):
        pod = decode(record.raw)
        said = [
            condition["message"]
            for condition in pod["status"].get("conditions", ())
            if "message" in condition
        ]
        causes[said[0] if said else f"the scheduler {pod['spec']['schedulerName']} is not simulated"] += 1
    return dict(causes.most_common())
