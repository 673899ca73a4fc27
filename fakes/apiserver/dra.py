"""The defaults and checks that a real API server has for resource.k8s.io, and its feature gate."""

import re
from collections.abc import Iterator
from enum import Enum, auto
from typing import Any

from fakes.apiserver.schema import Fault
from gpuplane.api.selectors import DNS_LABEL, DNS_SUBDOMAIN, is_label_key

Json = dict[str, Any]

GROUP = "resource.k8s.io"

# Spelled out again, so that a mistake in gpuplane's own copy is refused here.
_DEVICES_PER_SLICE = 128
_ATTRIBUTES_PER_DEVICE = 32
_ATTRIBUTE_LENGTH = 64
_PER_CLAIM = 32

_is_label = re.compile(f"(?=.{{1,63}}$){DNS_LABEL}").fullmatch
_is_subdomain = re.compile(DNS_SUBDOMAIN).fullmatch
_is_attribute = re.compile(
    rf"(?:(?=[^/]{{1,63}}/){DNS_SUBDOMAIN.strip('^$')}/)?[A-Za-z_]\w{{0,31}}"
).fullmatch
_VALUE_TYPES = {"string": str, "version": str, "int": int, "bool": bool}


class DraSupport(Enum):
    EXTENDED_RESOURCES = auto()
    # Kubernetes 1.34 as it comes: DRAExtendedResource is off.
    NO_GATE = auto()
    # Before 1.34.
    NO_API = auto()


def drop_gated_fields(kind: str, obj: Json, old: Json | None) -> None:
    """Silently, and only from an object that does not have them yet."""
    if kind == "DeviceClass" and not (old and "extendedResourceName" in old["spec"]):
        obj.get("spec", {}).pop("extendedResourceName", None)


def fill_in_defaults(kind: str, obj: Json) -> None:
    spec = obj.setdefault("spec", {})
    if kind == "ResourceClaim":
        devices = spec.setdefault("devices", {})
        devices["requests"] = devices.get("requests") or None
        for request in devices["requests"] or ():
            exactly = request.get("exactly")
            if exactly is not None and exactly.setdefault("allocationMode", "ExactCount") == "ExactCount":
                exactly.setdefault("count", 1)
    elif kind == "ResourceSlice" and not spec.get("devices"):
        spec["devices"] = None


def faults(kind: str, obj: Json, old: Json | None) -> Iterator[Fault]:
    if kind == "ResourceSlice":
        return _slice_faults(obj["spec"], old and old["spec"])
    return _claim_faults(obj, old) if kind == "ResourceClaim" else _class_faults(obj["spec"])


def _class_faults(spec: Json) -> Iterator[Fault]:
    name = spec.get("extendedResourceName")
    if name is not None and not ("/" in name and "kubernetes.io/" not in name and is_label_key(name)):
        yield "spec.extendedResourceName", f"Invalid value: {name!r}: must be a valid extended resource name"
    for index, selector in enumerate(spec.get("selectors", ())):
        if not selector.get("cel", {}).get("expression"):
            yield f"spec.selectors[{index}].cel.expression", "Required value"


def _slice_faults(spec: Json, old: Json | None) -> Iterator[Fault]:
    pool = spec.get("pool", {})
    driver, name = spec.get("driver", ""), pool.get("name", "")
    if len(driver) > 63 or not _is_subdomain(driver):
        yield "spec.driver", f"Invalid value: {driver!r}"
    if len(name) > 253 or not all(map(_is_subdomain, name.split("/"))):
        yield "spec.pool.name", f"Invalid value: {name!r}"
    if pool.get("resourceSliceCount", 0) < 1:
        yield "spec.pool.resourceSliceCount", "Invalid value: must be greater than zero"
    if sum(bool(spec.get(field)) for field in ("nodeName", "nodeSelector", "allNodes")) != 1:
        yield "spec", "Invalid value: exactly one of nodeName, nodeSelector and allNodes is required"
    if old:
        for path, before, after in (
            ("driver", old["driver"], driver),
            ("nodeName", old.get("nodeName"), spec.get("nodeName")),
            ("pool.name", old["pool"]["name"], name),
        ):
            if before != after:
                yield f"spec.{path}", "Invalid value: field is immutable"
    devices = spec["devices"] or ()
    if len(devices) > _DEVICES_PER_SLICE:
        yield "spec.devices", f"Too many: {len(devices)}: must have at most {_DEVICES_PER_SLICE} items"
    seen = set()
    for index, device in enumerate(devices):
        if (name := device.get("name", "")) in seen:
            yield f"spec.devices[{index}].name", f"Duplicate value: {name!r}"
        seen.add(name)
        for path, text in _device_faults(device):
            yield f"spec.devices[{index}]{path}", text


def _device_faults(device: Json) -> Iterator[Fault]:
    if not _is_label(device.get("name", "")):
        yield ".name", f"Invalid value: {device.get('name')!r}: must be a DNS label"
    attributes, capacity = device.get("attributes", {}), device.get("capacity", {})
    if len(attributes) + len(capacity) > _ATTRIBUTES_PER_DEVICE:
        yield "", f"Invalid value: at most {_ATTRIBUTES_PER_DEVICE} attributes and capacities together"
    for name in (*attributes, *capacity):
        if not _is_attribute(name):
            yield f".attributes[{name}]", "Invalid value: must be a C identifier, after an optional domain"
    for name, value in attributes.items():
        [(tag, content), *more] = value.items() or [("", None)]
        if more or type(content) is not _VALUE_TYPES.get(tag):
            yield f".attributes[{name}]", "Invalid value: exactly one value must be specified"
        elif isinstance(content, str) and len(content.encode()) > _ATTRIBUTE_LENGTH:
            yield f".attributes[{name}].{tag}", f"Too long: may not be more than {_ATTRIBUTE_LENGTH} bytes"


def _claim_faults(claim: Json, old: Json | None) -> Iterator[Fault]:
    requests = claim["spec"]["devices"]["requests"] or ()
    if old is None:
        if len(requests) > _PER_CLAIM:
            yield "spec.devices.requests", f"Too many: must have at most {_PER_CLAIM} items"
        for index, request in enumerate(requests):
            if not _is_label(request.get("name", "")):
                yield f"spec.devices.requests[{index}].name", "Invalid value: must be a DNS label"
            if ("exactly" in request) == ("firstAvailable" in request):
                yield f"spec.devices.requests[{index}]", "Invalid value: set exactly or firstAvailable"
        return
    if claim["spec"] != old["spec"]:
        yield "spec", "Invalid value: field is immutable"
    status, before = claim.get("status", {}), old.get("status", {})
    # Unless the status is written, it is the old one and unparsed.
    if status != before:
        yield from _status_faults(status, before, {request["name"] for request in requests})
        if "deletionTimestamp" in old["metadata"] and status.get("allocation") and "allocation" not in before:
            yield "status.allocation", "Forbidden: may not be set while the claim is being deleted"


def _status_faults(status: Json, old: Json, requests: set[str]) -> Iterator[Fault]:
    allocation = status.get("allocation")
    if allocation is None:
        if status.get("reservedFor"):
            yield "status.reservedFor", "Forbidden: may not be specified when `allocated` is not set"
        return
    if old.get("allocation") not in (None, allocation):
        yield "status.allocation", "Invalid value: field is immutable"
    results = allocation.get("devices", {}).get("results", ())
    if len(results) > _PER_CLAIM:
        yield "status.allocation.devices.results", f"Too many: must have at most {_PER_CLAIM} items"
    for index, result in enumerate(results):
        if result.get("request", "").partition("/")[0] not in requests:
            yield f"status.allocation.devices.results[{index}].request", "Invalid value: no such request"
