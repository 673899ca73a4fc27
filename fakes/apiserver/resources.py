"""The resources that the server serves: a few of Kubernetes' own, and one for each CRD created."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import msgspec

from fakes.apiserver.compiled import compile_schema
from fakes.apiserver.schema import Schema
from gpuplane.api import core, dra
from gpuplane.api.meta import Kind

Json = dict[str, Any]


@dataclass(frozen=True, eq=False)
class Resource:
    api_version: str
    kind: str
    plural: str
    namespaced: bool
    has_status: bool = False
    # Paths that field selectors may use, besides the name and namespace.
    selectable: tuple[str, ...] = ()
    # Only a custom resource has one.
    schema: Schema | None = None
    decode_status: Callable[[Any], Any] | None = None

    @cached_property
    def group(self) -> str:
        return self.api_version.rpartition("/")[0]

    @cached_property
    def version(self) -> str:
        return self.api_version.rpartition("/")[2]

    def __str__(self) -> str:
        return f"{self.plural}.{self.group}" if self.group else self.plural


def built_in() -> list[Resource]:
    kinds: list[Kind[Any]] = [
        core.NAMESPACE,
        core.NODE,
        core.POD,
        core.EVENT,
        core.LEASE,
        dra.DEVICE_CLASS,
        dra.RESOURCE_SLICE,
        dra.RESOURCE_CLAIM,
        *core.INSTALL_KINDS.values(),
    ]
    selectable: dict[str, tuple[str, ...]] = {
        "pods": ("spec.nodeName", "status.phase"),
        "events": ("reason", "involvedObject.name"),
        "resourceslices": ("spec.nodeName", "spec.driver"),
    }
    return [
        Resource(
            kind.api_version,
            kind.name,
            kind.plural,
            kind.namespaced,
            has_status=kind.plural in ("nodes", "pods", "resourceclaims"),
            selectable=selectable.get(kind.plural, ()),
        )
        for kind in kinds
    ]


def from_definition(crd: Json) -> Resource:
    return _defined_by(msgspec.json.encode(crd["spec"]))


@lru_cache(maxsize=16)
def _defined_by(raw: bytes) -> Resource:
    spec = msgspec.json.decode(raw)
    [version] = spec["versions"]
    source = version["schema"]["openAPIV3Schema"]
    schema, status = Schema(source), source["properties"].get("status")
    return Resource(
        f"{spec['group']}/{version['name']}",
        spec["names"]["kind"],
        spec["names"]["plural"],
        namespaced=spec["scope"] == "Namespaced",
        has_status="status" in version.get("subresources", {}),
        selectable=tuple(field["jsonPath"].lstrip(".") for field in version.get("selectableFields", ())),
        schema=schema,
        # A rule at the root may read the status too.
        decode_status=compile_schema(status) if status and not schema.has_rules else None,
    )
