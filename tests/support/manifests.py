"""Manifests for tests, with everything that does not matter filled in."""

from gpuplane.api.core import NAMESPACE, POD
from gpuplane.api.pool import PoolRef


def namespace(name, *, enabled=True):
    return NAMESPACE.manifest(
        name, metadata={"labels": {"gpu.deckhouse.io/enabled": "true"} if enabled else {}}
    )


def pool(name, namespace="", *, profile=None, slices=None, limit=None, **spec):
    resource = {
        "unit": "MIG" if profile else "Card",
        "migProfile": profile,
        "slicesPerUnit": slices,
        "maxDevicesPerNode": limit,
    }
    spec = {"resource": {key: value for key, value in resource.items() if value is not None}, **spec}
    return PoolRef(name, namespace).kind.manifest(name, namespace=namespace, spec=spec)


def container(limits, name="main", **fields):
    return {"name": name, "image": "job", "resources": {"limits": limits}, **fields}


def pod(name, namespace, limits=None, *, metadata=None, **spec):
    spec = {"containers": [container(limits or {})], **spec}
    return POD.manifest(name, namespace=namespace, metadata=metadata or {}, spec=spec)
