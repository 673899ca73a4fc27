"""The fields of DRA's objects that Kubernetes itself reads."""

from typing import Any, NamedTuple

import msgspec

from gpuplane.api import core, dra
from gpuplane.api.core import POD, ExtendedClaimStatus, Pod, PodStatus
from gpuplane.api.meta import Object, ObjectMeta
from gpuplane.api.model import Model

FINALIZER = "resource.kubernetes.io/delete-protection"
GENERATED = "resource.kubernetes.io/extended-resource-claim"


class DeviceKey(NamedTuple):
    driver: str
    pool: str
    device: str


class _Cel(Model, frozen=True):
    expression: str


class _Selector(Model, frozen=True):
    cel: _Cel


class _ClassSpec(Model, frozen=True):
    selectors: tuple[_Selector, ...] = ()
    extended_resource_name: str = ""


class DeviceClass(Object, frozen=True):
    spec: _ClassSpec = _ClassSpec()


class Device(Model, frozen=True):
    name: str
    # By name, then by type.
    attributes: dict[str, dict[str, Any]] = msgspec.field(default_factory=dict)


class _SlicePool(Model, frozen=True):
    name: str
    generation: int = 0


class _SliceSpec(Model, frozen=True):
    driver: str
    pool: _SlicePool
    node_name: str = ""
    listed: tuple[Device, ...] | None = msgspec.field(default=None, name="devices")

    @property
    def devices(self) -> tuple[Device, ...]:
        return self.listed or ()


class ResourceSlice(Object, frozen=True):
    spec: _SliceSpec


class _Owner(Model, frozen=True):
    kind: str
    name: str
    uid: str
    controller: bool = False


class _ClaimMeta(ObjectMeta, frozen=True):
    finalizers: tuple[str, ...] = ()
    owner_references: tuple[_Owner, ...] = ()


class Claim(dra.ResourceClaim, frozen=True):
    metadata: _ClaimMeta

    @property
    def pod(self) -> _Owner | None:
        """The Pod that it was generated for."""
        return next((o for o in self.metadata.owner_references if o.kind == "Pod" and o.controller), None)

    @property
    def devices(self) -> list[DeviceKey]:
        results = self.status.allocation.devices.results if self.status.allocation else ()
        return [DeviceKey(result.driver, result.pool, result.device) for result in results]


class RequestMapping(core.RequestMapping, frozen=True):
    container_name: str = ""


class PodClaimStatus(ExtendedClaimStatus, frozen=True):
    resource_claim_name: str = ""
    request_mappings: tuple[RequestMapping, ...] = ()


class _PodStatus(PodStatus, frozen=True):
    reason: str = ""
    extended_resource_claim_status: PodClaimStatus | None = None


class ClaimingPod(Pod, frozen=True):
    status: _PodStatus = _PodStatus()


DEVICE_CLASS = dra.DEVICE_CLASS.view(DeviceClass)
RESOURCE_SLICE = dra.RESOURCE_SLICE.view(ResourceSlice)
CLAIM = dra.RESOURCE_CLAIM.view(Claim)
CLAIMING_POD = POD.view(ClaimingPod)
