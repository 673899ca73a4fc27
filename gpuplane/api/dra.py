"""Kubernetes' DRA kinds, cut down to the fields that we read, and the names that we give in them."""

from gpuplane.api import names
from gpuplane.api.meta import Kind, Object
from gpuplane.api.model import Model

DRIVER = names.GROUP
CLASS_SUFFIX = f".{DRIVER}"
# The device attribute by which a pool's class selects. A pool that is created again has another UID.
POOL_UID_ATTRIBUTE = "poolUID"

# Kubernetes' own limits.
MOST_DEVICES_PER_CLAIM = 32
MOST_DEVICES_PER_SLICE = 128

_VERSION = "resource.k8s.io/v1"


def class_name(pool_name: str) -> str:
    """Pools of both kinds share one set of names, so their classes can too."""
    return pool_name + CLASS_SUFFIX


class ExactRequest(Model, frozen=True):
    device_class_name: str = ""
    count: int = 1


class DeviceRequest(Model, frozen=True):
    name: str
    exactly: ExactRequest | None = None


class DeviceRequests(Model, frozen=True):
    # The API server gives null for none.
    requests: tuple[DeviceRequest, ...] | None = None


class ClaimSpec(Model, frozen=True):
    devices: DeviceRequests = DeviceRequests()


class AllocatedDevice(Model, frozen=True):
    request: str
    driver: str
    # A pool of ResourceSlices, not one of ours.
    pool: str
    device: str
    admin_access: bool = False


class AllocatedDevices(Model, frozen=True):
    results: tuple[AllocatedDevice, ...] = ()


class Allocation(Model, frozen=True):
    devices: AllocatedDevices = AllocatedDevices()


class Consumer(Model, frozen=True):
    resource: str
    name: str
    uid: str


class ClaimStatus(Model, frozen=True):
    allocation: Allocation | None = None
    reserved_for: tuple[Consumer, ...] = ()


class ResourceClaim(Object, frozen=True):
    spec: ClaimSpec = ClaimSpec()
    status: ClaimStatus = ClaimStatus()


RESOURCE_CLAIM = Kind(_VERSION, "ResourceClaim", "resourceclaims", ResourceClaim, namespaced=True)
# Each reader has a view of its own of these two.
DEVICE_CLASS = Kind(_VERSION, "DeviceClass", "deviceclasses", Object, namespaced=False)
RESOURCE_SLICE = Kind(_VERSION, "ResourceSlice", "resourceslices", Object, namespaced=False)
