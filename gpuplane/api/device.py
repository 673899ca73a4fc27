"""GPUDevice: one slot of one node, and the GPU in it."""

from enum import StrEnum
from functools import lru_cache
from typing import Annotated

import msgspec
from msgspec.structs import force_setattr, replace

from gpuplane.api import names
from gpuplane.api.conditions import Conditions, find_condition
from gpuplane.api.meta import Kind, Object, ObjectMeta
from gpuplane.api.model import Model, doc
from gpuplane.api.pool import API_VERSION, PoolClaim, PoolRef

HEALTHY = "Healthy"
ASSIGNED = "Assigned"
RESTORED = "Restored"
# The one reason of Healthy=False under which the rest of the GPU goes on serving.
INSTANCE_FAULTED = "InstanceFaulted"


class DeviceState(StrEnum):
    DISCOVERED = "Discovered"
    VALIDATING = "Validating"
    READY = "Ready"
    PENDING_ASSIGNMENT = "PendingAssignment"
    ASSIGNED = "Assigned"
    FAULTED = "Faulted"


class Pci(Model, frozen=True):
    address: Annotated[
        str,
        doc("The address, as sysfs spells it.", pattern=r"^[0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]$"),
    ]
    vendor: Annotated[str, doc("The vendor id: four hexadecimal digits.")] = ""
    device: Annotated[str, doc("The device id: four hexadecimal digits.")] = ""
    class_: Annotated[str, doc("The class and subclass: four hexadecimal digits.")] = msgspec.field(
        default="", name="class"
    )


class MigType(Model, frozen=True):
    name: Annotated[str, doc("The profile, such as 1g.10gb.")]
    count: Annotated[int, doc("How many instances of it this GPU can hold.")]


class MigSupport(Model, frozen=True, omit_defaults=False, cache_hash=True):
    capable: Annotated[bool, doc("Whether the GPU supports MIG.")] = False
    profiles_supported: Annotated[tuple[str, ...], doc("The profiles that it supports.")] = ()
    types: Annotated[tuple[MigType, ...], doc("Each profile, with how many instances fit.")] = ()

    def instances(self, profile: str) -> int:
        return next((t.count for t in self.types if t.name == profile), 0)


@lru_cache(maxsize=256)
def shared_mig(mig: MigSupport) -> MigSupport:
    return mig


class Hardware(Model, frozen=True):
    pci: Annotated[Pci, doc("The GPU on the PCI bus.")]
    uuid: Annotated[str, doc("The GPU's UUID.")] = ""
    product: Annotated[str, doc("The product name, as NVML gives it.")] = ""
    memory_mib: Annotated[int, doc("Memory in MiB; absent if it could not be read.")] = msgspec.field(
        default=0, name="memoryMiB"
    )
    mig: Annotated[MigSupport, doc("What MIG can do on this GPU.")] = MigSupport()

    def __post_init__(self) -> None:
        # The table is half of a device's size, and the same for every card of a model.
        force_setattr(self, "mig", shared_mig(self.mig))


class MigPlace(Model, frozen=True):
    profile: Annotated[str, doc("The instance's profile.", maxLength=63)]
    start: Annotated[int, doc("Its first memory slice.")]

    def __str__(self) -> str:
        return f"{self.profile} at slice {self.start}"


class Fault(Model, frozen=True):
    reason: Annotated[str, doc("The cause, as one word for programs.", maxLength=128)]
    message: Annotated[str, doc("The cause and the remedy, for people.", maxLength=4096)]
    since: Annotated[str, doc("When the agent first saw it.", format="date-time")]
    xid: Annotated[int | None, doc("NVIDIA's XID, if the driver raised one.")] = None
    instance: Annotated[MigPlace | None, doc("The MIG instance that failed; absent for the whole GPU.")] = (
        None
    )


Faults = Annotated[tuple[Fault, ...], doc("What is wrong with the GPU, oldest first.", maxItems=64)]
Holders = Annotated[
    tuple[str, ...],
    doc(
        "The Pods on it, as namespace/name. Kept only while it is faulted, cordoned or draining.", maxItems=64
    ),
]
Rechecked = Annotated[str, doc("The last recheck token that the agent has acted on.", maxLength=253)]


class DeviceStatus(Model, frozen=True, omit_defaults=False):
    node_name: Annotated[str, doc("The node that the GPU is in.")] = ""
    inventory_id: Annotated[str, doc("The node and the PCI address, for device selectors.")] = msgspec.field(
        default="", name="inventoryID"
    )
    managed: Annotated[bool, doc("False if the node is disabled or the GPU is ignored.")] = False
    auto_attach: Annotated[bool, doc("Whether a pool may take this GPU automatically.")] = False
    state: Annotated[DeviceState, doc("Where the GPU stands, in one word.")] = DeviceState.DISCOVERED
    pool_ref: Annotated[PoolRef | None, doc("The pool that this GPU is a member of.")] = None
    pool_uid: Annotated[str | None, doc("That pool's UID, which changes if it is created again.")] = (
        msgspec.field(default=None, name="poolUID")
    )
    member_uuid: Annotated[str | None, doc("The card that was checked against that pool.")] = msgspec.field(
        default=None, name="memberUUID"
    )
    last_pool_ref: Annotated[PoolRef | None, doc("The pool that the present annotation last named.")] = None
    paused: Annotated[
        bool | None,
        doc("Other software runs this node's GPUs: the agent neither offers nor changes this one."),
    ] = None
    hardware: Annotated[Hardware | None, doc("The GPU last seen in this slot.")] = None
    faults: Faults | None = None
    holders: Holders | None = None
    rechecked: Rechecked | None = None
    conditions: Conditions = ()

    def with_state(self) -> "DeviceStatus":
        """This status, with the `state` that follows from its other fields."""
        healthy = find_condition(self.conditions, HEALTHY)
        assigned = find_condition(self.conditions, ASSIGNED)
        if (
            healthy
            and healthy.status == "False"
            and not (self.pool_ref and healthy.reason == INSTANCE_FAULTED)
        ):
            state = DeviceState.FAULTED
        elif self.pool_ref:
            offered = assigned and assigned.status == "True"
            state = DeviceState.ASSIGNED if offered else DeviceState.PENDING_ASSIGNMENT
        else:
            state = DeviceState.READY if healthy and healthy.status == "True" else DeviceState.DISCOVERED
        return self if state is self.state else replace(self, state=state)


class Device(Object, frozen=True):
    status: Annotated[DeviceStatus, doc("The GPU as the controllers see it.")] = DeviceStatus()


def assignments(metadata: ObjectMeta) -> list[PoolClaim]:
    """The pools that a device's annotations name. More than one is a mistake."""
    annotations = metadata.annotations
    claims = []
    if name := annotations.get(names.ASSIGNMENT):
        claims.append(PoolClaim(name, cluster=False))
    if name := annotations.get(names.CLUSTER_ASSIGNMENT):
        claims.append(PoolClaim(name, cluster=True))
    return claims


def is_ignored(metadata: ObjectMeta) -> bool:
    return metadata.labels.get(names.IGNORE_LABEL) == "true"


def is_cordoned(metadata: ObjectMeta) -> bool:
    return metadata.annotations.get(names.CORDONED) == "true"


GPU_DEVICE = Kind(API_VERSION, "GPUDevice", "gpudevices", Device, namespaced=False)
