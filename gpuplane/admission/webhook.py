"""The four handlers behind their paths, apart from any HTTP server."""

from collections.abc import Awaitable, Callable, Collection
from typing import Any

import msgspec

from gpuplane.admission.lookup import Lookup
from gpuplane.admission.mutate_pod import mutate_pod
from gpuplane.admission.pod_types import NewPod
from gpuplane.admission.review import ALLOW, Review, Subject, Verdict, encode_response
from gpuplane.admission.validate_device import validate_device
from gpuplane.admission.validate_pod import validate_pod
from gpuplane.admission.validate_pool import validate_pool
from gpuplane.api import names
from gpuplane.api.device import Device
from gpuplane.api.pool import Pool
from gpuplane.kube.client import Client
from gpuplane.tasks import run_together

Route = tuple[Callable[[bytes], Review[Any]], Callable[[Subject[Any], Any], Awaitable[Verdict]]]


class BadReview(Exception):
    """The request is not a review that any handler can judge."""


class Webhook:
    def __init__(self, *, client: Client, taint_key: str = names.DEFAULT_TAINT_KEY) -> None:
        self._lookup = lookup = Lookup(client)
        pod = msgspec.json.Decoder(Review[NewPod]).decode
        self._routes: dict[str, Route] = {
            "/mutate/pod": (
                pod,
                lambda s, new: mutate_pod(new, s.namespace, lookup=lookup, taint_key=taint_key),
            ),
            "/validate/pod": (pod, lambda s, new: validate_pod(new, s.namespace, lookup=lookup)),
            "/validate/pool": (
                msgspec.json.Decoder(Review[Pool]).decode,
                lambda s, new: validate_pool(new, s.old_object, lookup=lookup),
            ),
            "/validate/device": (
                msgspec.json.Decoder(Review[Device]).decode,
                lambda s, new: validate_device(new, s.old_object, lookup=lookup),
            ),
        }

    async def run(self) -> None:
        await run_together(*(informer.run() for informer in self._lookup.informers))

    async def wait_ready(self) -> None:
        for informer in self._lookup.informers:
            await informer.wait_synced()

    @property
    def paths(self) -> Collection[str]:
        return self._routes.keys()

    async def review(self, path: str, body: bytes) -> bytes:
        return encode_response(*await self.judge(path, body))

    async def judge(self, path: str, body: bytes) -> tuple[str, Verdict]:
        """The review's uid, and the answer to it."""
        if path not in self._routes:
            raise BadReview(f"no handler at {path}; the paths are {', '.join(self._routes)}")
        decode, handle = self._routes[path]
        try:
            subject = decode(body).request
            verdict = ALLOW if subject.object is None else await handle(subject, subject.object)
        except (ValueError, msgspec.DecodeError, RecursionError) as error:
            raise BadReview(f"not a valid AdmissionReview for {path}: {error}") from error
        return subject.uid, verdict
