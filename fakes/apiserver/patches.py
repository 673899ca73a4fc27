"""Merge patches (RFC 7386) and JSON patches (RFC 6902)."""

from typing import Any

import jsonpatch
import jsonpointer
import msgspec

from fakes.apiserver.resources import Json
from gpuplane.kube.errors import api_error
from gpuplane.kube.transport import JSON_PATCH, MERGE_PATCH


def apply_patch(target: Json, body: bytes, content_type: str) -> Json:
    """`target` is used up: pass a copy that nothing else holds."""
    patch = msgspec.json.decode(body)
    if content_type == MERGE_PATCH:
        patched = _merge(target, patch)
    elif content_type == JSON_PATCH:
        try:
            patched = jsonpatch.apply_patch(target, patch, in_place=True)
        except (jsonpatch.JsonPatchException, jsonpointer.JsonPointerException) as error:
            raise api_error(422, "Invalid", f"the patch cannot be applied: {error}") from error
    else:
        raise api_error(415, "UnsupportedMediaType", f"patches of type {content_type} are not supported")
    if not isinstance(patched, dict):
        raise api_error(400, "BadRequest", "the patch does not result in an object")
    return patched


def _merge(target: Any, patch: Any) -> Any:
    if not isinstance(patch, dict):
        return patch
    merged = target if isinstance(target, dict) else {}
    for key, value in patch.items():
        if value is None:
            merged.pop(key, None)
        else:
            merged[key] = _merge(merged.get(key), value)
    return merged
