"""The base of all API types, and the annotations from which their CRD schemas are generated."""

from typing import Any

import msgspec


class Model(msgspec.Struct, frozen=True, rename="camel", omit_defaults=True, gc=False):
    """Immutable, so that caches can hand out their own copy. Unknown fields are dropped on decoding."""


def doc(description: str, *rules: dict[str, str], **schema: Any) -> msgspec.Meta:
    """A field's description, CEL rules and OpenAPI keywords.

    They go into the CRD and only the API server enforces them: a decoder that did so too would
    refuse objects stored under an earlier, looser schema.
    """
    if rules:
        schema["x-kubernetes-validations"] = list(rules)
    return msgspec.Meta(description=description, extra_json_schema=schema)


def rule(expression: str, message: str) -> dict[str, str]:
    return {"rule": expression, "message": message}
