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


def encode_response(uid: str, verdict: Verdict) -> bytes:
    response: dict[str, Any] = {"uid": uid, "allowed": not verdict.denial}
    if verdict.denial:
        response["status"] = {"code": 403, "reason": "Forbidden", "message": verdict.denial}
    if verdict.warning:
        response["warnings"] = [verdict.warning]
    if verdict.patch:
        # Bytes are encoded as base64, which is how the API server wants the patch.
        response |= {"patchType": "JSONPatch", "patch": msgspec.json.encode(verdict.patch)}
    return msgspec.json.encode(
        {"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response}
    )
