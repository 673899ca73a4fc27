"""GPUPool and ClusterGPUPool. They share one type; a pool without a namespace is a ClusterGPUPool."""

from collections.abc import Iterator
from enum import StrEnum
from typing import Annotated, NamedTuple

import msgspec

from gpuplane.api import names
from gpuplane.api.conditions import Conditions
from gpuplane.api.meta import Kind, Object, object_key
from gpuplane.api.model import Model, doc, rule
from gpuplane.api.selectors import DNS_SUBDOMAIN, LABEL_KEY, LABEL_WORD, LabelSelector

CONFIGURED = "Configured"
SUPPORTED = "Supported"
DEGRADED = "Degraded"


class Provider(StrEnum):
    NVIDIA = "Nvidia"


class Backend(StrEnum):
    DEVICE_PLUGIN = "DevicePlugin"
    DRA = "DRA"
    HAMI = "HAMi"


class Unit(StrEnum):
    CARD = "Card"
    MIG = "MIG"


class Strategy(StrEnum):
    SPREAD = "Spread"
    BIN_PACK = "BinPack"


def _immutable(field: str) -> dict[str, str]:
    return rule("self == oldSelf", f"{field} is immutable; delete the pool and create it again to change it")


_MIG_PROFILE = r"^[1-9][0-9]*g\.[1-9][0-9]*gb([+-][a-z]+(\.[a-z]+)?)*$"
_PciId = Annotated[str, doc("Four hexadecimal digits.", pattern="^[0-9a-fA-F]{4}$")]
_MigProfile = Annotated[str, doc("A MIG profile, such as 1g.10gb.", pattern=_MIG_PROFILE, maxLength=63)]


class PoolResource(Model, frozen=True):
    unit: Annotated[Unit, doc("What one unit is: a whole card, or a MIG instance.")]
    mig_profile: Annotated[
        str,
        doc("With MIG only: the profile, such as 1g.10gb or 1g.10gb+me.", pattern=_MIG_PROFILE, maxLength=63),
    ] = ""
    slices_per_unit: Annotated[
        int, doc("Time slices of each card or instance. Slices share its memory.", minimum=1, maximum=64)
    ] = 1
    max_devices_per_node: Annotated[int | None, doc("The most GPUs taken from one node.", minimum=1)] = None


class DeviceRules(Model, frozen=True):
    inventory_ids: Annotated[tuple[str, ...], doc("Values of a GPUDevice's status.inventoryID.")] = (
        msgspec.field(default=(), name="inventoryIDs")
    )
    products: Annotated[tuple[str, ...], doc("Product names, as NVML gives them.")] = ()
    pci_vendors: Annotated[tuple[_PciId, ...], doc("PCI vendor ids, such as 10de.")] = ()
    pci_devices: Annotated[tuple[_PciId, ...], doc("PCI device ids, such as 2330.")] = ()
    mig_capable: Annotated[bool | None, doc("Whether the GPU supports MIG.")] = None
    mig_profiles: Annotated[tuple[_MigProfile, ...], doc("The GPU supports at least one of these.")] = ()


class DeviceSelector(Model, frozen=True):
    include: Annotated[DeviceRules, doc("A GPU must match every field listed here.")] = DeviceRules()
    exclude: Annotated[DeviceRules, doc("A GPU must match no field listed here.")] = DeviceRules()


class DeviceAssignment(Model, frozen=True):
    require_annotation: Annotated[bool, doc("Never take a GPU automatically.")] = False
    auto_approve_selector: Annotated[
        LabelSelector | None,
        doc("Take approved GPUs whose labels, or whose node's, match. An empty selector takes none."),
    ] = None


class PoolTaint(Model, frozen=True):
    key: Annotated[str, doc("The taint's key.", pattern=f"^{LABEL_KEY}$", maxLength=253)]
    value: Annotated[str, doc("The taint's value.", pattern=f"^({LABEL_WORD})?$")] = ""
    effect: Annotated[
        str,
        doc(
            "NoSchedule or PreferNoSchedule.",
            rule(
                "self in ['NoSchedule', 'PreferNoSchedule']",
                "use NoSchedule or PreferNoSchedule; a pool never evicts Pods, so NoExecute is refused",
            ),
            maxLength=16,
        ),
    ] = "NoSchedule"


class Scheduling(Model, frozen=True):
    strategy: Annotated[Strategy | None, doc("A soft preference added to the pool's Pods.")] = None
    topology_key: Annotated[
        str,
        doc(
            "The node label that the strategy works on. Unset: the zone for Spread, the node for BinPack.",
            pattern=f"^({LABEL_KEY})?$",
            maxLength=253,
        ),
    ] = ""
    taints_enabled: Annotated[bool, doc("Taint the nodes that host this pool.")] = True
    taints: Annotated[
        tuple[PoolTaint, ...],
        doc("More taints, for nodes that host this pool alone. ClusterGPUPool only.", maxItems=16),
    ] = ()
    scheduler_name: Annotated[
        str,
        doc("The scheduler for Pods that name none.", pattern=f"^({DNS_SUBDOMAIN})?$", maxLength=253),
    ] = ""


class PoolSpec(Model, frozen=True):
    resource: Annotated[
        PoolResource,
        doc(
            "How GPUs are cut into the units that Pods request. Immutable.",
            _immutable("resource"),
            rule(
                "self.unit != 'MIG' || has(self.migProfile)", "unit MIG needs a migProfile, such as 1g.10gb"
            ),
            rule("self.unit == 'MIG' || !has(self.migProfile)", "migProfile goes with unit MIG only"),
        ),
    ]
    provider: Annotated[Provider, doc("The GPU vendor. Immutable.", _immutable("provider"))] = Provider.NVIDIA
    backend: Annotated[Backend, doc("How units reach the kubelet. Immutable.", _immutable("backend"))] = (
        Backend.DEVICE_PLUGIN
    )
    node_selector: Annotated[LabelSelector | None, doc("Only GPUs on matching nodes may join.")] = None
    device_selector: Annotated[DeviceSelector | None, doc("Only matching GPUs may join.")] = None
    device_assignment: Annotated[DeviceAssignment, doc("Whether GPUs join without being annotated.")] = (
        DeviceAssignment()
    )
    scheduling: Annotated[Scheduling, doc("Taints, and hints for the scheduler.")] = Scheduling()

    def selector_problems(self) -> Iterator[str]:
        for path, selector in (
            ("spec.nodeSelector", self.node_selector),
            ("spec.deviceAssignment.autoApproveSelector", self.device_assignment.auto_approve_selector),
        ):
            if selector:
                yield from (f"{path}: {problem}" for problem in selector.problems())


class Capacity(Model, frozen=True):
    total: Annotated[int, doc("Units of all members, whatever their health or load.")] = 0
    used: Annotated[int, doc("Units requested by Pods that are bound to a node and not finished.")] = 0
    available: Annotated[int, doc("total minus used, and at least 0.")] = 0


def capacity_fields(total: int, used: int) -> dict[str, int]:
    return {"total": total, "used": used, "available": max(0, total - used)}


class PoolStatus(Model, frozen=True):
    capacity: Annotated[Capacity, doc("The pool's size and use, for display.")] = Capacity()
    conditions: Conditions = ()


class PoolRef(Model, frozen=True):
    name: Annotated[str, doc("The pool's name.")]
    namespace: Annotated[str, doc("The GPUPool's namespace; absent for a ClusterGPUPool.")] = ""

    @property
    def key(self) -> str:
        return object_key(self.name, self.namespace)

    @property
    def kind(self) -> "Kind[Pool]":
        return GPU_POOL if self.namespace else CLUSTER_GPU_POOL

    @property
    def claim(self) -> "PoolClaim":
        return PoolClaim(self.name, cluster=not self.namespace)

    def __str__(self) -> str:
        return f"{self.kind.name} {self.key}"


class PoolClaim(NamedTuple):
    """A pool as a resource name or an annotation names it: with a scope, but with no namespace."""

    name: str
    cluster: bool

    @property
    def resource_name(self) -> str:
        return (names.CLUSTER_PREFIX if self.cluster else names.NAMESPACED_PREFIX) + self.name

    @property
    def annotation(self) -> str:
        return names.CLUSTER_ASSIGNMENT if self.cluster else names.ASSIGNMENT

    def seen_from(self, namespace: str) -> PoolRef:
        """The pool that a Pod in this namespace reaches."""
        return PoolRef(self.name, "" if self.cluster else namespace)

    def __str__(self) -> str:
        return f"{(CLUSTER_GPU_POOL if self.cluster else GPU_POOL).name} {self.name}"


class Pool(Object, frozen=True):
    spec: Annotated[PoolSpec, doc("Which GPUs may join, and how they are served.")]
    status: Annotated[PoolStatus, doc("The pool as the controllers see it.")] = PoolStatus()

    @property
    def ref(self) -> PoolRef:
        return PoolRef(self.metadata.name, self.metadata.namespace)

    @property
    def seniority(self) -> tuple[str, str]:
        """Sorts the older pool first, then the lower UID."""
        return self.metadata.creation_timestamp, self.metadata.uid

    @property
    def own_taints(self) -> tuple[PoolTaint, ...]:
        scheduling = self.spec.scheduling
        return scheduling.taints if scheduling.taints_enabled and not self.metadata.namespace else ()


API_VERSION = f"{names.GROUP}/{names.VERSION}"
GPU_POOL = Kind(API_VERSION, "GPUPool", "gpupools", Pool, namespaced=True)
CLUSTER_GPU_POOL = Kind(API_VERSION, "ClusterGPUPool", "clustergpupools", Pool, namespaced=False)
