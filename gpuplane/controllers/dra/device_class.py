"""The DeviceClass that turns a request for a pool's resource into a claim on its units."""

from typing import Any

import msgspec

from gpuplane.api import dra, names
from gpuplane.api.meta import Object
from gpuplane.api.pool import Pool


class DeviceClass(Object, frozen=True):
    # Whole, so that whatever someone adds to it is seen.
    spec: dict[str, Any] = msgspec.field(default_factory=dict)

    @property
    def resource_name(self) -> str:
        return str(self.spec.get("extendedResourceName", ""))

    @property
    def marked(self) -> bool:
        return names.POOL_LABEL in self.metadata.labels


DEVICE_CLASS = dra.DEVICE_CLASS.view(DeviceClass)


def class_spec(pool: Pool) -> dict[str, Any]:
    uid = f'device.attributes["{dra.DRIVER}"].{dra.POOL_UID_ATTRIBUTE}'
    expression = f'device.driver == "{dra.DRIVER}" && {uid} == "{pool.metadata.uid}"'
    return {
        "extendedResourceName": pool.ref.claim.resource_name,
        "selectors": [{"cel": {"expression": expression}}],
    }


def class_manifest(pool: Pool) -> dict[str, Any]:
    """It has no owner: a cluster-wide object cannot belong to a GPUPool."""
    name = pool.metadata.name
    return DEVICE_CLASS.manifest(
        dra.class_name(name), metadata={"labels": {names.POOL_LABEL: name}}, spec=class_spec(pool)
    )
