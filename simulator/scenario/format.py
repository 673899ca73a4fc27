"""The keys of a scenario file."""

from typing import Annotated

import msgspec
from msgspec import Meta

from fakes.nvml.machine import MAX_GPUS
from gpuplane.api.model import Model
from gpuplane.api.pool import PoolResource, PoolSpec, Unit
from gpuplane.controllers.settings import ControllerSettings
from simulator.scenario.durations import parse_seconds
from simulator.scenario.fault_format import Expect, FaultEntry

MAX_NODES = 50_000
MAX_FLEET_GPUS = 400_000
MAX_POOLS = 20_000
MAX_PODS = 500_000
MAX_UNITS = 1_000_000

Seconds = Annotated[float, Meta(extra={"parse": parse_seconds})]


class FleetEntry(Model, frozen=True):
    model: str
    nodes: Annotated[int, Meta(ge=1, le=MAX_NODES)] = 1
    gpus_per_node: Annotated[int, Meta(ge=1, le=MAX_GPUS)] = 8
    labels: dict[str, str] = msgspec.field(default_factory=dict)


class PoolEntry(PoolSpec, frozen=True):
    resource: PoolResource = PoolResource(Unit.CARD)
    name: str = ""
    namespace: str = ""
    count: Annotated[int, Meta(ge=1, le=MAX_POOLS)] | None = None
    gpus: Annotated[int, Meta(ge=0, le=MAX_FLEET_GPUS)] = 0
    model: str = ""

    @property
    def spec(self) -> PoolSpec:
        return PoolSpec(**{field: getattr(self, field) for field in PoolSpec.__struct_fields__})


class WorkloadEntry(Model, frozen=True):
    pool: str = ""
    namespace: str = ""
    pods: Annotated[int, Meta(ge=0, le=MAX_PODS)] = 1
    units: Annotated[int, Meta(ge=1, le=MAX_UNITS)] = 1
    start: Seconds = 0
    interval: Seconds = 0
    duration: Seconds | None = None
    trace: str = ""


class Scenario(Model, frozen=True):
    fleet: tuple[FleetEntry, ...]
    description: str = ""
    seed: int = 1
    settings: ControllerSettings = ControllerSettings()
    pools: tuple[PoolEntry, ...] = ()
    workloads: tuple[WorkloadEntry, ...] = ()
    faults: tuple[FaultEntry, ...] = ()
    expect: Expect = Expect()
