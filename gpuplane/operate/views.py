"""The parts of Nodes, Pods and Leases that explain things, and that no controller reads."""

import msgspec

from gpuplane.api import core, names
from gpuplane.api.core import NodeSpec, Quantities, Toleration
from gpuplane.api.meta import Object
from gpuplane.api.model import Model
from gpuplane.api.node_state import DRIVER_RELEASED, GPU_NODE_STATE, Offer, Problem
from gpuplane.api.pod_requests import whole_units
from gpuplane.api.pool import PoolRef
from gpuplane.api.selectors import Requirement


class CoreCondition(Model, frozen=True):
    """Kubernetes' own conditions may lack fields that ours always have."""

    type: str = ""
    status: str = ""
    reason: str = ""
    message: str = ""
    last_transition_time: str | None = None


class Conditioned(Model, frozen=True):
    conditions: tuple[CoreCondition, ...] = ()

    def condition(self, type: str) -> CoreCondition | None:
        return next((c for c in self.conditions if c.type == type), None)


class NodeStatus(Conditioned, frozen=True):
    allocatable: Quantities = msgspec.field(default_factory=dict)


class Node(Object, frozen=True):
    spec: NodeSpec = NodeSpec()
    status: NodeStatus = msgspec.field(default_factory=NodeStatus)
    # No field of a Node: the units in its ResourceSlices, by pool name. None if the user may not read those.
    published: dict[str, int] | None = msgspec.field(default_factory=dict)

    @property
    def has_plugin_units(self) -> bool:
        return any(
            resource.startswith((names.NAMESPACED_PREFIX, names.CLUSTER_PREFIX)) and whole_units(quantity)
            for resource, quantity in self.status.allocatable.items()
        )

    def advertised(self, ref: PoolRef) -> int | None:
        """The pool's healthy units, as the scheduler sees them. None if that is not known."""
        # A node's allocatable wins, even if it is 0.
        if (quantity := self.status.allocatable.get(ref.claim.resource_name)) is not None:
            return whole_units(quantity)
        return None if self.published is None else self.published.get(ref.name, 0)

    @property
    def core(self) -> core.Node:
        return core.Node(self.metadata, self.spec, core.NodeStatus(self.status.allocatable))

    @property
    def down(self) -> CoreCondition | None:
        ready = self.status.condition("Ready")
        return ready if ready and ready.status != "True" else None


class NodeConditions(Object, frozen=True):
    """A GPUNodeState without its report, which is most of it."""

    status: Conditioned = Conditioned()

    @property
    def failed_release(self) -> CoreCondition | None:
        """The agent was asked to close NVML, and cannot."""
        found = self.status.condition(DRIVER_RELEASED)
        return found if found and found.status == "False" and found.reason != "InvalidRequest" else None


class _Card(Model, frozen=True):
    uuid: str = ""


class CardReport(Model, frozen=True):
    hardware: _Card = _Card()
    offer: Offer | None = None
    holders: tuple[str, ...] = ()
    unrestored: Problem | None = None


class _Report(Model, frozen=True):
    gpus: tuple[CardReport, ...] = ()
    original_mig_modes: tuple[_Card, ...] = ()


class _BriefStatus(Conditioned, frozen=True):
    report: _Report | None = None


class NodeBrief(Object, frozen=True):
    """A GPUNodeState with only what shows how far its agent has come. Devices show that late, or never."""

    status: _BriefStatus = _BriefStatus()

    def card(self, uuid: str) -> CardReport | None:
        report = self.status.report
        return next((gpu for gpu in report.gpus if gpu.hardware.uuid == uuid), None) if report else None

    def owes_mig_mode(self, uuid: str) -> bool:
        report = self.status.report
        return report is not None and any(card.uuid == uuid for card in report.original_mig_modes)


class NodeTerm(Model, frozen=True):
    match_expressions: tuple[Requirement, ...] = ()
    match_fields: tuple[Requirement, ...] = ()


class _NodeTerms(Model, frozen=True):
    node_selector_terms: tuple[NodeTerm, ...] = ()


class _NodeAffinity(Model, frozen=True):
    required_during_scheduling_ignored_during_execution: _NodeTerms = _NodeTerms()


class _Affinity(Model, frozen=True):
    node_affinity: _NodeAffinity = _NodeAffinity()


class _Gate(Model, frozen=True):
    name: str = ""


class PodSpec(core.PodSpec, frozen=True):
    node_selector: dict[str, str] | None = None
    affinity: _Affinity = _Affinity()
    tolerations: tuple[Toleration, ...] = ()
    scheduler_name: str = "default-scheduler"
    scheduling_gates: tuple[_Gate, ...] = ()

    @property
    def node_terms(self) -> tuple[NodeTerm, ...]:
        required = self.affinity.node_affinity.required_during_scheduling_ignored_during_execution
        return required.node_selector_terms


class Stall(Model, frozen=True):
    reason: str = ""
    message: str = ""


class _ContainerState(Model, frozen=True):
    waiting: Stall | None = None


class _ContainerStatus(Model, frozen=True):
    name: str = ""
    state: _ContainerState = _ContainerState()


class PodStatus(Conditioned, frozen=True):
    phase: str = "Pending"
    reason: str = ""
    message: str = ""
    init_container_statuses: tuple[_ContainerStatus, ...] = ()
    container_statuses: tuple[_ContainerStatus, ...] = ()

    @property
    def finished(self) -> bool:
        return self.phase in ("Succeeded", "Failed")

    @property
    def stall(self) -> Stall | None:
        """Why its first waiting container waits."""
        statuses = (*self.init_container_statuses, *self.container_statuses)
        return next((status.state.waiting for status in statuses if status.state.waiting), None)


class Pod(Object, frozen=True):
    spec: PodSpec = PodSpec()
    status: PodStatus = PodStatus()


class _LeaseSpec(core.LeaseSpec, frozen=True):
    renew_time: str | None = None


class Lease(Object, frozen=True):
    spec: _LeaseSpec = _LeaseSpec()


NODE = core.NODE.view(Node)
POD = core.POD.view(Pod)
LEASE = core.LEASE.view(Lease)
NODE_BRIEF = GPU_NODE_STATE.view(NodeBrief)
NODE_CONDITIONS = GPU_NODE_STATE.view(NodeConditions)
