"""Manifests of resource.k8s.io, as a tenant, an administrator or another driver would write them."""

from gpuplane.api import dra
from gpuplane.api.meta import Kind

CLAIM = dra.RESOURCE_CLAIM.view(dict)
CLASS = dra.DEVICE_CLASS.view(dict)
SLICE = dra.RESOURCE_SLICE.view(dict)
TEMPLATE = Kind(CLAIM.api_version, "ResourceClaimTemplate", "resourceclaimtemplates", dict, namespaced=True)


def exactly(device_class):
    return {"devices": {"requests": [{"name": "gpu", "exactly": {"deviceClassName": device_class}}]}}


def first_available(*classes):
    choices = [{"name": f"choice-{n}", "deviceClassName": name} for n, name in enumerate(classes)]
    return {"devices": {"requests": [{"name": "gpu", "firstAvailable": choices}]}}


def resource_slice(name, node, *, driver=dra.DRIVER, devices=1, pool_uid="none"):
    attributes = {dra.POOL_UID_ATTRIBUTE: {"string": pool_uid}}
    spec = {
        "driver": driver,
        "nodeName": node,
        "pool": {"name": name, "generation": 1, "resourceSliceCount": 1},
        "devices": [{"name": f"unit-{n}", "attributes": attributes} for n in range(devices)],
    }
    return SLICE.manifest(name, spec=spec)
