"""The keys of a scenario's `faults` and `expect`."""

from enum import StrEnum
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from gpuplane.api.model import Model
from simulator.scenario.durations import Seconds

MAX_FAULTS = 10_000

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


def _about(description: str, **limits: Any) -> Meta:
    return Meta(description=description, **limits)


class FaultEntry(Model, frozen=True):
    kind: Annotated[FaultKind, _about("What goes wrong.")]
    at: Annotated[Seconds, _about("When, counted from the start of the workloads.")] = 0
    lasts: Annotated[Seconds | None, _about("How long it lasts.")] = msgspec.field(name="for", default=None)

    until: Annotated[Seconds | None, _about("It strikes at random times from `at` until then.")] = None
    count: Annotated[
        Annotated[int, Meta(ge=1, le=MAX_FAULTS)] | None, _about("With `until`: how many times.")
    ] = None
    per_hour: Annotated[
        Annotated[float, Meta(ge=0.001, le=3600)] | None, _about("With `until`: how often, on average.")
    ] = None

    node: Annotated[str, _about("The node to strike. Otherwise the seed chooses.")] = ""
    nodes: Annotated[int, _about("How many nodes to strike at once.", ge=1)] = 1
    gpu: Annotated[Count | None, _about("The GPU's slot in its node, from 0.")] = None
    pool: Annotated[str, _about("A pool's name or a pattern: strike it, its GPUs or its nodes.")] = ""
    components: Annotated[
        tuple[Component, ...], _about("Whom a fault of the API server strikes. All, if left out.")
    ] = ()

    code: Annotated[int, _about("xid: its number.", ge=1, le=999)] = 48
    instance: Annotated[bool, _about("xid: strike one MIG instance, and not the card.")] = False
    repair: Annotated[Repair, _about("xid: how it is repaired after `for`.")] = Repair.RECHECK
    late_writes: Annotated[bool, _about("leaderPartition: the leader's writes arrive when it ends.")] = False
    latency: Annotated[Seconds, _about("apiLatency: the mean time added to a request.")] = 1
    share: Annotated[
        float, _about("apiErrors, apiThrottling: the share of requests struck.", ge=0.001, le=1)
    ] = 0.5
    lost_answers: Annotated[bool, _about("apiErrors: a struck write lands, and its answer is lost.")] = False
    retry_after: Annotated[Seconds, _about("apiThrottling: how long clients are told to wait.")] = 1
    compact: Annotated[bool, _about("watchDrop: the server forgets its history, which forces relists.")] = (
        False
    )
    to: Annotated[str, _about("reassign: the pool that gets the GPUs, as a name or a pattern.")] = ""
    gpus: Annotated[
        Annotated[int, Meta(ge=1)] | None, _about("reassign: how many GPUs. All, if left out.")
    ] = None


class WaitLimits(Model, frozen=True):
    p50: Annotated[Seconds | None, _about("The median.")] = None
    p95: Annotated[Seconds | None, _about("The 95th percentile.")] = None
    p99: Annotated[Seconds | None, _about("The 99th percentile.")] = None
    max: Annotated[Seconds | None, _about("The longest.")] = None


QueueWaitLimits = Annotated[WaitLimits, _about("The time from a Pod's submission to its start.")]


class PoolLimits(Model, frozen=True):
    queue_wait: QueueWaitLimits = WaitLimits()


class PodLimits(Model, frozen=True):
    pending: Annotated[Count | None, _about("Pods that still wait at the end.")] = None
    failed: Annotated[Count | None, _about("Pods that have failed.")] = None
    denied: Annotated[Count | None, _about("Pods that admission refused.")] = None


class Expect(Model, frozen=True):
    """Each is an upper limit."""

    converge: Annotated[Seconds | None, _about("The time until the GPUs are first assigned.")] = None
    recovery: Annotated[Seconds | None, _about("The longest recovery from a fault.")] = None
    queue_wait: QueueWaitLimits = WaitLimits()
    pools: Annotated[dict[str, PoolLimits], _about("Limits for each pool, by its name or a pattern.")] = (
        msgspec.field(default_factory=dict)
    )
    writes: Annotated[Count | None, _about("Writes by controllers and agents, Lease renewals included.")] = (
        None
    )
    pods: Annotated[PodLimits, _about("Numbers of Pods.")] = PodLimits()
