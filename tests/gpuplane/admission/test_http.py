"""The webhook's HTTP, apart from its handlers."""

import asyncio
import ssl

import pytest
import trustme
from hypothesis import given
from hypothesis import strategies as st

from gpuplane.admission.http_reader import MAX_FRAMING_BYTES, MAX_HEAD_BYTES, RequestReader
from gpuplane.admission.http_server import Limits, serving_https
from gpuplane.process.options import Address
from simulator.live.programs import free_port

CHUNKED = b"POST /p?timeout=10s HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n"


def post(body, chunked=False):
    if chunked:
        return CHUNKED + b"".join(b"1\r\n%c\r\n" % byte for byte in body) + b"0\r\n\r\n"
    return b"POST /p?timeout=10s HTTP/1.1\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body)


def read(data, step, limit=100):
    requests = []
    reader = RequestReader(requests.append, limit)
    for start in range(0, len(data), step):
        reader.feed(data[start : start + step])
    return [r.refusal.status if r.refusal else (r.path, b"".join(r.chunks)) for r in requests]


@given(st.lists(st.tuples(st.binary(max_size=12), st.booleans())), st.integers(1, 200))
def test_requests_are_the_same_however_they_are_cut_and_none_follows_a_refusal(sent, step):
    expected = [413 if len(body) > 10 else ("/p", body) for body, _ in sent]
    last = expected.index(413) + 1 if 413 in expected else None
    assert read(b"".join(post(*request) for request in sent), step, limit=10) == expected[:last]


@pytest.mark.parametrize(
    ("start", "limit"),
    [
        (b"POST /", MAX_HEAD_BYTES),
        (b"POST / HTTP/1.1\r\nX: ", MAX_HEAD_BYTES),
        (CHUNKED + b"1;", MAX_FRAMING_BYTES),
        (CHUNKED + b"0\r\nX: ", MAX_FRAMING_BYTES),
    ],
    ids=["path", "header", "extension", "trailer"],
)
def test_what_never_ends_is_refused(start, limit):
    assert read(start + b"x" * (limit + 8192), 4096) == [400]


@pytest.mark.sockets
async def test_answers_keep_the_order_of_their_requests_and_a_failure_spoils_only_its_own():
    async def handle(request):
        await asyncio.sleep(0)
        return 200, b"<%d>" % int(b"".join(request.chunks))

    authority, port, tls = trustme.CA(), free_port(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    trusting = ssl.create_default_context(cadata=authority.cert_pem.bytes().decode())
    async with serving_https(handle, Address("127.0.0.1", port), tls, Limits(100, 30)):
        reader, writer = await asyncio.open_connection("127.0.0.1", port, ssl=trusting)
        writer.write(post(b"no number") + b"".join(post(b"%d" % n) for n in range(2000)))
        assert (await reader.readline()).split()[1] == b"500"
        for number in range(2000):
            assert (await reader.readuntil(b">")).endswith(b"<%d>" % number)
    assert await reader.read() == b""
    writer.close()
