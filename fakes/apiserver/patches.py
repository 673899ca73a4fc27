"""Merge patches (RFC 7386) and JSON patches (RFC 6902)."""

from typing import Any

import jsonpatch
import jsonpointer
import msgspec

from fakes.apiserver.record import decode, encode
from fakes.apiserver.resources import Json
from gpuplane.kube.errors import api_error
from gpuplane.kube.transport import JSON_PATCH, MERGE_PATCH

_decode_keys = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_OBJECT, _NULL = b"{n"


def apply_patch(target: Json, body: bytes, content_type: str) -> Json:
    """`target` is left as it is. After a merge patch, the result shares its unchanged parts."""
    patch = msgspec.json.decode(body)
    if content_type == MERGE_PATCH:
        patched = _merge(target, patch)
    elif content_type == JSON_PATCH:
        try:
            patched = jsonpatch.apply_patch(decode(encode(target)), patch, in_place=True)
        except (jsonpatch.JsonPatchException, jsonpointer.JsonPointerException) as error:
            raise api_error(422, "Invalid", f"the patch cannot be applied: {error}") from error
    else:
        raise api_error(415, "UnsupportedMediaType", f"patches of type {content_type} are not supported")
    if not isinstance(patched, dict):
        raise api_error(400, "BadRequest", "the patch does not result in an object")
    return patched


def merge_unparsed(target: bytes | msgspec.Raw | None, patch: msgspec.Raw) -> Any:
    """A merge patch that parses only the objects on its way, and gives something to encode."""
    if memoryview(patch)[0] != _OBJECT:
        return patch
    merged: Json = _decode_keys(target) if target and memoryview(target)[0] == _OBJECT else {}
    for key, value in _decode_keys(patch).items():
        if memoryview(value)[0] == _NULL:
            merged.pop(key, None)
        else:
            merged[key] = merge_unparsed(merged.get(key), value)
    return merged


def _merge(target: Any, patch: Any) -> Any:
    if type(patch) is not dict:
        return patch
    merged = target.copy() if type(target) is dict else {}
    for key, value in patch.items():
        if value is None:
            merged.pop(key, None)
        else:
            merged[key] = _merge(merged.get(key), value) if type(value) is dict else value
    return merged
