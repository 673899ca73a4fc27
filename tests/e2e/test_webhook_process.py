"""The webhook's process, spoken to directly: bad requests, its certificate's files, and its end."""

import http.client
import json
import signal
import socket
import ssl
from contextlib import closing, suppress
from datetime import UTC, datetime

import pytest
import trustme

from gpuplane.admission.server import MAX_BODY_BYTES
from simulator.live.programs import free_port
from testbed.waiting import eventually
from tests.e2e.observing import (
    exit_status,
    get,
    logged,
    metric,
    reaches,
    readiness,
    ready,
    running,
    samples,
    tracebacks,
)
from tests.support.manifests import pod

pytestmark = pytest.mark.real

PATHS = "/mutate/pod", "/validate/pod", "/validate/pool", "/validate/device"
LONG_AGO = datetime(2020, 1, 1, tzinfo=UTC)


def review(subject):
    return json.dumps({"request": {"uid": "u", "namespace": "default", "object": subject}}).encode()


GOOD = review(pod("job", "default"))


def head(*headers, line="POST /validate/pod HTTP/1.1"):
    return "\r\n".join([line, "Host: webhook", *headers, "", ""]).encode()


def post(body, path="/validate/pod"):
    return head(f"Content-Length: {len(body)}", line=f"POST {path} HTTP/1.1") + body


def answer(connection):
    with closing(http.client.HTTPResponse(connection)) as response:
        response.begin()
        response.text = response.read().decode()
    return response


class Replica:
    """One that the API server does not call, with a certificate in files as from cert-manager."""

    def __init__(self, installation, *flags, **validity):
        self.port, self.authority = free_port(), trustme.CA()
        name = f"webhook-{self.port}"
        self.folder = installation.plane.folder / f"{name}-certificates"
        self.folder.mkdir()
        self.write(*self.issue(**validity))
        listen = "--listen", f"127.0.0.1:{self.port}"
        self.pod = installation.start_webhook(name, *listen, "--certificate-secret=", *flags)

    def issue(self, **validity):
        leaf = self.authority.issue_cert("127.0.0.1", **validity)
        return leaf.cert_chain_pems[0].bytes(), leaf.private_key_pem.bytes()

    def write(self, certificate, key):
        # The key first, or on the way between two bad pairs the new certificate could meet its own key.
        (self.folder / "tls.key").write_bytes(key)
        (self.folder / "tls.crt").write_bytes(certificate)

    def connect(self):
        tls = ssl.create_default_context(cadata=self.authority.cert_pem.bytes().decode())
        plain = socket.create_connection(("127.0.0.1", self.port), timeout=20)
        return tls.wrap_socket(plain, server_hostname="127.0.0.1")

    def ask(self, request):
        with self.connect() as connection:
            connection.sendall(request)
            return answer(connection)

    def served(self):
        """The certificate that a review is answered with."""
        with self.connect() as connection:
            connection.sendall(post(GOOD))
            assert json.loads(answer(connection).text)["response"] == {"uid": "u", "allowed": True}
            return ssl.DER_cert_to_PEM_cert(connection.getpeercert(binary_form=True)).encode()

    def begin_request(self):
        """Returns once the handler waits for the body."""
        connection = self.connect()
        connection.sendall(head(f"Content-Length: {len(GOOD)}", "Expect: 100-continue"))
        assert connection.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
        return connection


@pytest.fixture(scope="module")
def long_lived(site):
    replica = Replica(site.installation)
    replica.pod.wait_ready()
    yield replica
    replica.pod.program.kill()


@pytest.fixture
def replica(long_lived):
    """Whatever the test sends, it serves on, and logs no traceback."""
    earlier = len(tracebacks(long_lived.pod))
    yield long_lived
    assert long_lived.served()
    assert tracebacks(long_lived.pod)[earlier:] == []


@pytest.fixture
def start(site):
    started = []

    def start(*flags, **validity):
        started.append(Replica(site.installation, *flags, **validity))
        return started[-1]

    yield start
    for replica in started:
        replica.pod.program.kill()
        assert tracebacks(replica.pod) == []


BAD_BODIES = {
    "empty": b"",
    "not JSON": b"<review/>",
    "cut short": GOOD[:-9],
    "no request": b"{}",
    "null": b'{"request": null}',
    "a list": b"[]",
    "wrong types": review({"metadata": 7, "spec": []}),
    "not UTF-8": b'{"request": {"uid": "\xff"}}',
    "half a surrogate pair": b'{"request": {"uid": "\\ud800"}}',
    "deeply nested": b'{"x":' + b"[" * 200_000 + b"]" * 200_000 + b"}",
}


@pytest.mark.parametrize("case", BAD_BODIES)
def test_a_body_that_is_no_review_is_a_bad_request(replica, case):
    for path in PATHS:
        response = replica.ask(post(BAD_BODIES[case], path))
        assert response.status == 400 and f"not a valid AdmissionReview for {path}" in response.text


TOO_LONG = f"Content-Length: {MAX_BODY_BYTES + 1}"
CHUNKED = "Transfer-Encoding: chunked"
MEBIBYTE = b"100000\r\n" + b" " * (1 << 20) + b"\r\n"
BAD_REQUESTS = {
    "wrong method": (head(line="GET /validate/pod HTTP/1.1"), 405, "POST an AdmissionReview"),
    "wrong path": (post(GOOD, "/validate"), 404, "/validate/pod"),
    "odd path": (post(GOOD, "/%ff%00"), 404, "/validate/pod"),
    "announced as too long": (head(TOO_LONG), 413, "7 MiB"),
    "too long, and asks first": (head(TOO_LONG, "Expect: 100-continue"), 413, "7 MiB"),
    "too long": (post(b" " * (MAX_BODY_BYTES + 1)), 413, "7 MiB"),
    "too long, with no length": (head(CHUNKED) + MEBIBYTE * 8 + b"0\r\n\r\n", 413, "7 MiB"),
    "compressed": (head("Content-Encoding: gzip", "Content-Length: 2") + b"\x1f\x8b", 400, "not a valid"),
    "not HTTP": (b"hello\r\n\r\n", 400, ""),
    "a length that is no number": (head("Content-Length: many"), 400, "Content-Length"),
    "two lengths": (head(CHUNKED, "Content-Length: 2"), 400, ""),
    "a broken chunk": (head(CHUNKED) + b"zz\r\n", 400, ""),
    "an endless header": (head("X: " + "x" * 20_000), 400, ""),
}


@pytest.mark.parametrize("case", BAD_REQUESTS)
def test_a_bad_request_is_told_why(replica, case):
    request, status, text = BAD_REQUESTS[case]
    response = replica.ask(request)
    assert response.status == status and text in response.text
    assert response.getheader("Allow") == ("POST" if status == 405 else None)


def test_a_review_as_long_as_the_limit_is_answered(replica):
    assert replica.ask(post(GOOD.ljust(MAX_BODY_BYTES))).status == 200


def test_a_client_that_asks_first_is_told_to_go_on(replica):
    with replica.begin_request() as connection:
        connection.sendall(GOOD)
        assert answer(connection).status == 200


async def test_a_client_that_leaves_in_mid_body_is_counted(replica):
    before = await metric(replica.pod, "gpuplane_admission_reviews_total", verdict="bad_request")
    with replica.begin_request() as connection:
        connection.sendall(GOOD[:9])
    await reaches(replica.pod, "gpuplane_admission_reviews_total", before + 1, verdict="bad_request")


def test_plain_http_on_the_tls_port_is_hung_up_on(replica):
    with socket.create_connection(("127.0.0.1", replica.port), timeout=20) as connection:
        connection.sendall(post(GOOD))
        with suppress(ConnectionResetError):
            assert not connection.recv(100).startswith(b"HTTP")


async def test_the_metrics_count_each_verdict_and_no_unknown_path(replica):
    async def counts():
        verdicts = "allowed", "denied", "bad_request"
        return [await metric(replica.pod, "gpuplane_admission_reviews_total", verdict=v) for v in verdicts]

    before = await counts()
    for body in (GOOD, review(pod("job", "default", {"gpu.deckhouse.io/p": "1"})), b""):
        replica.ask(post(body))
    replica.ask(post(GOOD, "/elsewhere"))
    assert await counts() == [count + 1 for count in before]
    seen = [sample for sample in await samples(replica.pod) if sample.name.startswith("gpuplane_")]
    assert {sample.name for sample in seen} == {
        "gpuplane_api_requests_total",
        "gpuplane_admission_reviews_total",
        *(f"gpuplane_admission_review_seconds_{part}" for part in ("bucket", "count", "sum")),
        "gpuplane_webhook_certificate_expiry_timestamp_seconds",
    }
    assert {sample.labels["path"] for sample in seen if "path" in sample.labels} == {*PATHS}
    assert (await get(replica.pod, "/other"))[0] == 404


async def test_the_last_good_pair_serves_until_there_is_another(replica):
    old, (certificate, key) = replica.served(), replica.issue()
    expired = replica.issue(not_after=LONG_AGO)
    for pair in ((certificate[:300], key), (certificate, replica.issue()[1]), expired):
        warnings = len(logged(replica.pod, "keeping the last certificate"))
        replica.write(*pair)
        await eventually(
            lambda warnings=warnings: (
                replica.served() == old and len(logged(replica.pod, "keeping the last")) > warnings
            ),
            within=20,
        )
    await ready(replica.pod)
    with replica.connect() as opened_before:
        replica.write(certificate, key)
        await eventually(lambda: replica.served() == certificate)
        opened_before.sendall(post(GOOD))
        assert answer(opened_before).status == 200


async def test_a_replica_whose_only_certificate_has_expired_is_unready_until_it_is_renewed(start):
    replica = start(not_after=LONG_AGO)
    await readiness(replica.pod, 503, "has expired")
    assert (await get(replica.pod, "/healthz"))[0] == 200
    replica.write(*replica.issue())
    await ready(replica.pod)


async def test_a_draining_replica_is_unready_and_serves_on_until_a_second_signal(start):
    replica = start("--drain-seconds", "600")
    await ready(replica.pod)
    replica.pod.program.process.terminate()
    await readiness(replica.pod, 503, "stopping")
    response = replica.ask(post(GOOD))
    assert (response.status, response.getheader("Connection")) == (200, "close")
    replica.pod.program.process.send_signal(signal.SIGINT)
    assert await exit_status(replica.pod) == 1


async def test_a_request_in_flight_is_answered_after_the_drain(start):
    replica = start("--drain-seconds", "0")
    await ready(replica.pod)

    def refuses_connections():
        try:
            replica.connect().close()
        except OSError:
            return True

    with replica.connect(), replica.begin_request() as connection:
        replica.pod.program.process.terminate()
        await eventually(refuses_connections)
        assert running(replica.pod)
        connection.sendall(GOOD)
        assert answer(connection).status == 200
        assert await exit_status(replica.pod) == 0
