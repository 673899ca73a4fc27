"""The checks and defaults that are compiled into a real API server: for metadata, Pods and DRA."""

import re
from collections.abc import Iterator
from functools import lru_cache

from fakes.apiserver import dra
from fakes.apiserver.resources import Json, Resource
from fakes.apiserver.schema import Fault
from gpuplane.api.quantity import parse_quantity
from gpuplane.api.selectors import DNS_LABEL, DNS_SUBDOMAIN, is_label_key, is_label_value
from gpuplane.kube.errors import api_error

_label_name = re.compile(DNS_LABEL).fullmatch
_subdomain_name = re.compile(DNS_SUBDOMAIN).fullmatch
_valid_key = lru_cache(maxsize=1024)(is_label_key)
_valid_value = lru_cache(maxsize=1024)(is_label_value)


def fill_in_defaults(resource: Resource, obj: Json) -> None:
    if resource.kind == "Namespace":
        obj["metadata"].setdefault("labels", {})["kubernetes.io/metadata.name"] = obj["metadata"].get(
            "name", ""
        )
    elif resource.kind == "Pod":
        obj.setdefault("spec", {}).setdefault("schedulerName", "default-scheduler")
        for _, container in _containers(obj):
            resources = container.setdefault("resources", {})
            for side in ("limits", "requests"):
                if side in resources:
                    resources[side] = {name: _canonical(amount) for name, amount in resources[side].items()}
            if "limits" in resources:
                resources["requests"] = resources["limits"] | resources.get("requests", {})
    elif resource.group == dra.GROUP:
        dra.fill_in_defaults(resource.kind, obj)


def validate(resource: Resource, obj: Json, old: Json | None) -> None:
    """Also prunes and defaults a custom resource."""
    faults = list(_metadata_faults(resource, obj["metadata"], old["metadata"] if old else {}))
    if resource.schema:
        faults += resource.schema.apply(obj, old)
    elif resource.kind == "Pod" and old is None:
        faults += _pod_faults(obj)
    elif resource.group == dra.GROUP:
        faults += dra.faults(resource.kind, obj, old)
    if faults:
        listed = ", ".join(f"{path.lstrip('.')}: {text}" if path else text for path, text in faults)
        raise api_error(
            422, "Invalid", f'{resource.kind} "{obj["metadata"].get("name")}" is invalid: {listed}'
        )


def _metadata_faults(resource: Resource, metadata: Json, old: Json) -> Iterator[Fault]:
    if not old:
        name = metadata.get("name", "")
        valid, limit = (_label_name, 63) if resource.kind == "Namespace" else (_subdomain_name, 253)
        if len(name) > limit:
            yield "metadata.name", f"Invalid value: must be no more than {limit} characters"
        elif not valid(name):
            rule = "use lower case letters, digits and '-', and start and end with a letter or digit"
            yield "metadata.name", f"Invalid value: {rule}"
    for field in ("labels", "annotations"):
        entries = metadata.get(field)
        if not entries:
            metadata.pop(field, None)
        elif entries != old.get(field):
            for key, value in entries.items():
                if not (_valid_key(key) and isinstance(value, str)):
                    yield f"metadata.{field}", f"Invalid value: {key!r}"
                elif field == "labels" and not _valid_value(value):
                    yield "metadata.labels", f"Invalid value: {value!r}"


def _containers(pod: Json) -> Iterator[tuple[str, Json]]:
    for field in ("initContainers", "containers"):
        for index, container in enumerate(pod["spec"].get(field) or ()):
            yield f"spec.{field}[{index}]", container


def _canonical(quantity: str | int | float) -> str:
    try:
        amount = parse_quantity(quantity)
    except ValueError as error:
        raise api_error(400, "BadRequest", str(error)) from error
    return str(amount) if amount.denominator == 1 and abs(amount) < 1000 else str(quantity)


def _pod_faults(pod: Json) -> Iterator[Fault]:
    if not pod["spec"].get("containers"):
        yield "spec.containers", "Required value"
    for path, container in _containers(pod):
        resources = container["resources"]
        for name, request in resources.get("requests", {}).items():
            amount, limit = parse_quantity(request), resources.get("limits", {}).get(name)
            if amount < 0 or ("/" in name and amount.denominator != 1):
                yield f"{path}.resources.requests[{name}]", f"Invalid value: {request!r}"
            elif "/" in name and (limit is None or parse_quantity(limit) != amount):
                yield f"{path}.resources.limits", f"Invalid value: must equal the request for {name}"
