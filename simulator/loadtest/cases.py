"""A review with its right verdict, and the file that carries a suite of them to Locust."""

from pathlib import Path
from typing import Any

import msgspec

from gpuplane.text import decode_text

Json = dict[str, Any]

# A suite takes some 15 MiB, and several times that once an editor has indented it.
MAX_FILE_BYTES = 128 << 20


class Expected(msgspec.Struct, rename="camel", omit_defaults=True, forbid_unknown_fields=True):
    # Phrases that the message must hold. With no `denial`, the review is admitted.
    denial: tuple[str, ...] = ()
    warning: tuple[str, ...] = ()
    # What the patch must leave in the Pod's labels, and in fields of its spec. Nothing else may change.
    labels: dict[str, str] = {}
    spec: Json = {}


class Case(msgspec.Struct, forbid_unknown_fields=True):
    rule: str
    path: str
    # An AdmissionRequest without its uid, kept as JSON so that sending it costs no encoding.
    request: msgspec.Raw
    expected: Expected

    def body(self, uid: str) -> bytes:
        head = b'{"kind":"AdmissionReview","apiVersion":"admission.k8s.io/v1","request":{"uid":"'
        return b"".join((head, uid.encode(), b'",', memoryview(self.request)[1:], b"}"))


class Target(msgspec.Struct, rename="camel", forbid_unknown_fields=True):
    url: str
    # In PEM. No other authority is trusted.
    authority: str
    # What the certificate must be for, which through a port-forward is not the URL's host.
    server_name: str


class Suite(msgspec.Struct, forbid_unknown_fields=True):
    target: Target
    cases: list[Case]


def read_suite(path: Path) -> Suite:
    """Raises `ValueError`, which names the file and the cause."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ValueError(f"{path}: {error.strerror}") from None
    if len(data) > MAX_FILE_BYTES:
        raise ValueError(f"{path} is larger than the limit of {MAX_FILE_BYTES >> 20} MiB")
    text = decode_text(data, path)
    try:
        suite = msgspec.json.decode(text, type=Suite)
    except (msgspec.DecodeError, RecursionError) as error:
        raise ValueError(
            f"{path} is not a file of cases from `gpuplane loadtest --export`: {error}"
        ) from None
    if not suite.cases:
        raise ValueError(f"{path} has no cases")
    return suite
