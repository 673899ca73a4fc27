"""Kubernetes' own kinds, cut down to the fields that we read."""

from typing import Any

import msgspec

from gpuplane.api.meta import Kind, Object
from gpuplane.api.model import Model

Quantities = dict[str, str | int | float]


class Taint(Model, frozen=True):
    key: str
    effect: str
    value: str = ""
    # Read only so that other people's taints are written back as they were.
    time_added: str | None = None


class NodeSpec(Model, frozen=True):
    taints: tuple[Taint, ...] = ()
    unschedulable: bool = False


class NodeStatus(Model, frozen=True):
    allocatable: Quantities = msgspec.field(default_factory=dict)


class Node(Object, frozen=True):
    spec: NodeSpec = NodeSpec()
    status: NodeStatus = msgspec.field(default_factory=NodeStatus)


class Toleration(Model, frozen=True):
    key: str = ""
    operator: str = "Equal"
    value: str = ""
    effect: str = ""

    def tolerates(self, taint: Taint) -> bool:
        if self.effect not in ("", taint.effect):
            return False
        if self.operator == "Exists":
            return self.key in ("", taint.key)
        return (self.key, self.value) == (taint.key, taint.value)


class Resources(Model, frozen=True):
    limits: Quantities | None = None
    requests: Quantities | None = None


class Container(Model, frozen=True):
    name: str = ""
    resources: Resources = Resources()
    restart_policy: str = ""


class PodSpec(Model, frozen=True):
    containers: tuple[Container, ...] = ()
    init_containers: tuple[Container, ...] = ()
    node_name: str = ""


class RequestMapping(Model, frozen=True):
    request_name: str = ""
    resource_name: str = ""


class ExtendedClaimStatus(Model, frozen=True):
    """Which requests of the scheduler's ResourceClaim serve each container."""

    request_mappings: tuple[RequestMapping, ...] = ()


class PodStatus(Model, frozen=True):
    phase: str = "Pending"
    extended_resource_claim_status: ExtendedClaimStatus | None = None

    @property
    def finished(self) -> bool:
        return self.phase in ("Succeeded", "Failed")


class Pod(Object, frozen=True):
    spec: PodSpec = PodSpec()
    status: PodStatus = PodStatus()


class LeaseSpec(Model, frozen=True):
    holder_identity: str = ""
    lease_duration_seconds: int = 0
    lease_transitions: int = 0


class Lease(Object, frozen=True):
    spec: LeaseSpec = LeaseSpec()


NAMESPACE = Kind("v1", "Namespace", "namespaces", Object, namespaced=False)
NODE = Kind("v1", "Node", "nodes", Node, namespaced=False)
POD = Kind("v1", "Pod", "pods", Pod, namespaced=True)
EVENT = Kind("v1", "Event", "events", Object, namespaced=True)
LEASE = Kind("coordination.k8s.io/v1", "Lease", "leases", Lease, namespaced=True)

_ADMISSION = "admissionregistration.k8s.io/v1"
# What an installation is made of, by the `kind` of its manifests.
INSTALL_KINDS: dict[str, Kind[Any]] = {
    name: Kind(api_version, name, plural, dict, namespaced=False)
    for api_version, name, plural in (
        ("apiextensions.k8s.io/v1", "CustomResourceDefinition", "customresourcedefinitions"),
        (_ADMISSION, "MutatingWebhookConfiguration", "mutatingwebhookconfigurations"),
        (_ADMISSION, "ValidatingWebhookConfiguration", "validatingwebhookconfigurations"),
        (_ADMISSION, "ValidatingAdmissionPolicy", "validatingadmissionpolicies"),
        (_ADMISSION, "ValidatingAdmissionPolicyBinding", "validatingadmissionpolicybindings"),
    )
}
