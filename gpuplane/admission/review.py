"""AdmissionReview on the wire. Only the fields that a handler reads are decoded."""

from typing import Any, Generic, NamedTuple, TypeVar

import msgspec

T = TypeVar("T")


class Subject(msgspec.Struct, Generic[T], rename="camel", gc=False):
    uid: str
    operation: str = ""
    namespace: str = ""
    object: T | None = None
    old_object: T | None = None


class Review(msgspec.Struct, Generic[T], gc=False):
    request: Subject[T]


class Verdict(NamedTuple):
    denial: str = ""
    warning: str = ""
    patch: list[dict[str, Any]] | None = None


ALLOW = Verdict()


class _Response(msgspec.Struct, rename="camel", omit_defaults=True, gc=False):
    uid: str
    allowed: bool
    status: dict[str, Any] | None = None
    warnings: list[str] | None = None
    patch_type: str | None = None
    # Bytes are encoded as base64, which is how the API server wants the patch.
    patch: bytes | None = None


_encode = msgspec.json.Encoder().encode


def encode_response(uid: str, verdict: Verdict) -> bytes:
    denial, warning, patch = verdict
    response = _Response(uid, not denial)
    if denial:
        response.status = {"code": 403, "reason": "Forbidden", "message": denial}
    if warning:
        response.warnings = [warning]
    if patch:
        response.patch_type, response.patch = "JSONPatch", _encode(patch)
    return b'{"apiVersion":"admission.k8s.io/v1","kind":"AdmissionReview","response":%b}' % _encode(response)
