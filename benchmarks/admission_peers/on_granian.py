"""For RSGI, granian's own and fastest interface. It takes in the body, and does not even decode it."""

from typing import Any

_HEADERS = [("content-type", "application/json")]
_ANSWER = (
    b'{"apiVersion":"admission.k8s.io/v1","kind":"AdmissionReview","response":{"uid":"","allowed":true}}'
)


async def app(_scope: Any, protocol: Any) -> None:
    await protocol()
    protocol.response_bytes(200, _HEADERS, _ANSWER)
