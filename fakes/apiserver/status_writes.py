"""The commonest write, a valid new status for a custom resource, worked out without parsing the rest."""

from typing import Any

import msgspec

from fakes.apiserver.patches import merge_unparsed
from fakes.apiserver.record import Parts, Record, decode, encode
from fakes.apiserver.resources import Resource
from gpuplane.kube.transport import MERGE_PATCH, Request

_ABSENT = msgspec.Raw(b"null")


class _Metadata(msgspec.Struct, rename="camel", forbid_unknown_fields=True, gc=False):
    name: str = ""
    namespace: str = ""
    resource_version: str = ""


class _Sent(msgspec.Struct, rename="camel", gc=False):
    status: msgspec.Raw = _ABSENT
    api_version: str = ""
    kind: str = ""
    metadata: _Metadata | msgspec.UnsetType = msgspec.UNSET


_decode_sent = msgspec.json.Decoder(_Sent).decode


def plain_status_write(resource: Resource, record: Record, request: Request) -> tuple[Parts, Any] | None:
    """The object after the write, and its status as a struct. None leaves the write to the general way."""
    if resource.decode_status is None:
        return None
    try:
        sent = _decode_sent(request.body)
        metadata, old = sent.metadata or _Metadata(), record.parts()
        current = metadata.resource_version == str(record.version)
        if request.verb == "update":
            named = (sent.api_version, sent.kind, metadata.name)
            if not current or named != (resource.api_version, resource.kind, request.name):
                return None
            status = resource.decode_status(sent.status)
        elif request.content_type != MERGE_PATCH or sent.api_version or sent.kind or metadata.name:
            return None
        elif current or not metadata.resource_version:
            status = resource.decode_status(encode(merge_unparsed(old.status, sent.status)))
        else:
            return None
    except msgspec.DecodeError:
        return None
    raw = encode(status)
    # The general way keeps the sender's order of keys, so an equal status may have other bytes.
    if len(raw) == len(old.status) and (raw == old.status or decode(raw) == decode(old.status)):
        raw = old.status
    return Parts(old.body, raw), status
