"""DRA's objects for tests of Kubernetes' own side. A test's driver is named after it."""

from gpuplane.api import dra

CLAIM, CLASS, SLICE = (kind.view(dict) for kind in (dra.RESOURCE_CLAIM, dra.DEVICE_CLASS, dra.RESOURCE_SLICE))


def device(name, **attributes):
    return {"name": name, "attributes": {key: {"string": value} for key, value in attributes.items()}}


def resource_slice(name, driver, node, devices, *, pool="p", generation=1, of=1):
    shape = {"name": pool, "generation": generation, "resourceSliceCount": of}
    return SLICE.manifest(name, spec={"driver": driver, "nodeName": node, "pool": shape, "devices": devices})


def device_class(name, resource, expression):
    spec = {"extendedResourceName": resource, "selectors": [{"cel": {"expression": expression}}]}
    return CLASS.manifest(name, spec=spec)
