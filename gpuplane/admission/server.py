"""The webhooks over HTTPS."""

import asyncio
import logging
import time
from collections.abc import Iterator

from prometheus_client import Counter, Histogram
from prometheus_client.core import GaugeMetricFamily, Metric

from gpuplane.admission.http_reader import Refusal, Request
from gpuplane.admission.http_server import Limits, serving_https
from gpuplane.admission.review import encode_response
from gpuplane.admission.tls import ServingCertificate
from gpuplane.admission.webhook import BadReview, Webhook
from gpuplane.process.options import Address
from gpuplane.process.status import Status
from gpuplane.tasks import TaskScope, forever

log = logging.getLogger(__name__)

# The API server takes objects of up to 3 MiB, and a review holds the old one beside the new.
MAX_BODY_BYTES = 7 << 20
# The longest that the API server can be told to wait for a webhook.
BODY_SECONDS = 30.0

_BUCKETS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10)


class WebhookServer:
    def __init__(self, webhook: Webhook, certificate: ServingCertificate, status: Status) -> None:
        self._webhook = webhook
        self._certificate = certificate
        self._not_serving: str | None = "starting"
        self._synced = False
        reviews = Counter(
            "gpuplane_admission_reviews",
            "Reviews, by verdict.",
            ["path", "verdict"],
            registry=status.registry,
        )
        seconds = Histogram(
            "gpuplane_admission_review_seconds",
            "Time to answer a review.",
            ["path"],
            buckets=_BUCKETS,
            registry=status.registry,
        )
        # Looked up once: finding a series by its labels costs more than counting in it.
        self._counts = {
            (path, verdict): reviews.labels(path, verdict)
            for path in webhook.paths
            for verdict in ("allowed", "denied", "bad_request")
        }
        self._seconds = {path: seconds.labels(path) for path in webhook.paths}
        status.collect(self._expiry)
        # Not when the API server is away: the cache still answers, and no other replica could do better.
        status.ready_unless(lambda: None if self._synced else "still listing pools and namespaces")
        status.ready_unless(certificate.trouble)
        status.ready_unless(lambda: self._not_serving)

    async def run(self, address: Address, drain_seconds: float) -> None:
        """Once cancelled, it serves on for `drain_seconds`, while the Service forgets this replica."""
        tls, limits = self._certificate.context, Limits(MAX_BODY_BYTES, BODY_SECONDS)
        async with TaskScope() as scope, serving_https(self._handle, address, tls, limits):
            scope.spawn(self._webhook.run())
            scope.spawn(self._certificate.follow())
            self._not_serving = None
            await self._webhook.wait_ready()
            self._synced = True
            try:
                await forever()
            finally:
                self._not_serving = "stopping"
                await asyncio.sleep(drain_seconds)

    async def _handle(self, request: Request) -> tuple[int, bytes]:
        path = request.path
        try:
            uid, verdict = await self._webhook.judge(path, self._body_of(request))
        except (Refusal, BadReview) as error:
            status = error.status if isinstance(error, Refusal) else 400
            if path in self._seconds and status != 503:
                self._counts[path, "bad_request"].inc()
            log.warning("refused a request: %s", error, extra={"status": status})
            return status, f"{error}\n".encode(errors="backslashreplace")
        self._counts[path, "denied" if verdict.denial else "allowed"].inc()
        self._seconds[path].observe(time.perf_counter() - request.began)
        if verdict.denial:
            log.debug("denied: %s", verdict.denial, extra={"path": path})
        if self._not_serving:
            # The API server would keep using this connection until we closed it under a request.
            request.keep_alive = False
        return 200, encode_response(uid, verdict)

    def _body_of(self, request: Request) -> bytes:
        if request.refusal:
            raise request.refusal
        if request.path not in self._seconds:
            raise Refusal(404, f"no such webhook; the paths are {', '.join(self._seconds)}")
        if request.method != b"POST":
            raise Refusal(405, "POST an AdmissionReview, as JSON")
        if not self._synced:
            raise Refusal(503, "this replica is still listing pools and namespaces")
        return b"".join(request.chunks)

    def _expiry(self) -> Iterator[Metric]:
        if self._certificate.expires_at:
            yield GaugeMetricFamily(
                "gpuplane_webhook_certificate_expiry_timestamp_seconds",
                "When the certificate in use expires.",
                self._certificate.expires_at,
            )
