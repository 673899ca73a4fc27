"""The keys of a scenario's `faults` and `expect`."""

from enum import StrEnum
from typing import Annotated

import msgspec
from msgspec import Meta

from gpuplane.api.model import Model
from simulator.scenario.durations import parse_seconds

MAX_FAULTS = 10_000

Seconds = Annotated[float, Meta(extra={"parse": parse_seconds})]
Count = Annotated[int, Meta(ge=0)]


class FaultKind(StrEnum):
    XID = "xid"
    GPU_LOST = "gpuLost"
    NODE_LOSS = "nodeLoss"
    NODE_REBOOT = "nodeReboot"
    AGENT_CRASH = "agentCrash"
    KUBELET_RESTART = "kubeletRestart"
    LEADER_CRASH = "leaderCrash"
    LEADER_PARTITION = "leaderPartition"
    API_LATENCY = "apiLatency"
    API_ERRORS = "apiErrors"
    API_THROTTLING = "apiThrottling"
    WATCH_DROP = "watchDrop"
    WEBHOOK_OUTAGE = "webhookOutage"
    REASSIGN = "reassign"
    POOL_CHURN = "poolChurn"


class Repair(StrEnum):
    RECHECK = "recheck"
    REBOOT = "reboot"


class Component(StrEnum):
    CONTROLLER = "controller"
    AGENT = "agent"
    WEBHOOK = "webhook"
    KUBELET = "kubelet"
    SCHEDULER = "scheduler"


class FaultEntry(Model, frozen=True):
    kind: FaultKind
    at: Seconds = 0
    lasts: Seconds | None = msgspec.field(name="for", default=None)

    # At random times from `at` to `until`.
    until: Seconds | None = None
    count: Annotated[int, Meta(ge=1, le=MAX_FAULTS)] | None = None
    per_hour: Annotated[float, Meta(ge=0.001, le=3600)] | None = None

    # What is not named here is chosen by the seed.
    node: str = ""
    nodes: Annotated[int, Meta(ge=1)] = 1
    gpu: Count | None = None
    pool: str = ""
    components: tuple[Component, ...] = ()

    code: Annotated[int, Meta(ge=1, le=999)] = 48
    instance: bool = False
    repair: Repair = Repair.RECHECK
    late_writes: bool = False
    latency: Seconds = 1
    share: Annotated[float, Meta(ge=0.001, le=1)] = 0.5
    lost_answers: bool = False
    retry_after: Seconds = 1
    compact: bool = False
    to: str = ""
    gpus: Annotated[int, Meta(ge=1)] | None = None


class WaitLimits(Model, frozen=True):
    p50: Seconds | None = None
    p95: Seconds | None = None
    p99: Seconds | None = None
    max: Seconds | None = None


class PoolLimits(Model, frozen=True):
    queue_wait: WaitLimits = WaitLimits()


class PodLimits(Model, frozen=True):
    pending: Count | None = None
    failed: Count | None = None
    denied: Count | None = None


class Expect(Model, frozen=True):
    """Each is an upper limit."""

    converge: Seconds | None = None
    recovery: Seconds | None = None
    queue_wait: WaitLimits = WaitLimits()
    # By a pool's name, or a pattern.
    pools: dict[str, PoolLimits] = msgspec.field(default_factory=dict)
    writes: Count | None = None
    pods: PodLimits = PodLimits()
