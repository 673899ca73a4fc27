"""Cuts the bytes of one connection into HTTP/1.1 requests, within limits. llhttp does the parsing."""

import time
from collections.abc import Callable
from functools import lru_cache
from urllib.parse import unquote

import httptools

MAX_HEAD_BYTES = 16 << 10
# Chunk sizes, chunk extensions and trailers, which the limit on the body does not count.
MAX_FRAMING_BYTES = 1 << 20


class Refusal(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class Request:
    __slots__ = ("began", "chunks", "keep_alive", "method", "path", "refusal", "waits_for_leave")

    def __init__(self) -> None:
        self.began = time.perf_counter()
        # Both are empty until the head is complete.
        self.method = b""
        self.path = ""
        self.chunks: list[bytes] = []
        self.keep_alive = False
        # It said `Expect: 100-continue`, and has yet to be told to.
        self.waits_for_leave = False
        # Why it could not be read. Nothing after it on the connection can be, either.
        self.refusal: Refusal | None = None


@lru_cache(maxsize=16)
def _path_of(url: bytes) -> str:
    try:
        return unquote(httptools.parse_url(url).path or b"/")
    except httptools.HttpParserInvalidURLError:
        return ""


class RequestReader:
    """Hands each request to `deliver`, once it is whole or refused. The `on_` methods are the parser's."""

    def __init__(self, deliver: Callable[[Request], None], max_body_bytes: int) -> None:
        # The request that is partly here.
        self.partial: Request | None = None
        # No more requests will come.
        self.ended = False
        self._deliver = deliver
        self._max_body_bytes = max_body_bytes
        self._parser = httptools.HttpRequestParser(self)
        self._request = Request()
        self._url = b""
        self._head_bytes = self._announced = self._body_bytes = self._other_bytes = 0

    def feed(self, data: bytes | memoryview) -> None:
        if self.ended:
            return
        partial, body_bytes = self.partial, self._body_bytes
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserUpgrade:
            self.ended = True
        except httptools.HttpParserError as error:
            # The parser wraps what a callback raises.
            cause = error.__context__
            self.refuse(cause if isinstance(cause, Refusal) else Refusal(400, f"not valid HTTP: {error}"))
        if partial and partial is self.partial:
            # The parser holds a header back until it ends, so an endless one shows only here.
            self._other_bytes += len(data) - (self._body_bytes - body_bytes)
            if self._other_bytes > (MAX_FRAMING_BYTES if partial.method else MAX_HEAD_BYTES):
                self.refuse(Refusal(400, "the headers or the chunks' framing are too long"))

    def refuse(self, refusal: Refusal) -> None:
        if not self.ended:
            request = self.partial or Request()
            request.refusal, request.keep_alive, request.chunks = refusal, False, []
            self.partial, self.ended = None, True
            self._deliver(request)

    def on_message_begin(self) -> None:
        self.partial = self._request = Request()
        self._url = b""
        self._head_bytes = self._announced = self._body_bytes = self._other_bytes = 0

    def on_url(self, url: bytes) -> None:
        self._url += url

    def on_header(self, name: bytes, value: bytes) -> None:
        self._head_bytes += len(name) + len(value)
        name = name.lower()
        if name == b"content-length":
            # The parser has checked that it is a number that fits 64 bits. It may have any number of zeros.
            self._announced = int(value.strip()[-20:])
        elif name == b"expect":
            self._request.waits_for_leave = value.strip().lower() == b"100-continue"

    def on_headers_complete(self) -> None:
        if self._head_bytes + len(self._url) > MAX_HEAD_BYTES:
            raise Refusal(400, f"the headers are longer than the limit of {MAX_HEAD_BYTES >> 10} KiB")
        request, parser = self._request, self._parser
        request.method, request.path = parser.get_method(), _path_of(self._url)
        request.keep_alive = parser.should_keep_alive() and not parser.should_upgrade()
        if self._announced > self._max_body_bytes:
            raise self._too_large()

    def on_body(self, chunk: bytes) -> None:
        self._body_bytes += len(chunk)
        if self._body_bytes > self._max_body_bytes:
            raise self._too_large()
        self._request.chunks.append(chunk)

    def on_message_complete(self) -> None:
        self.partial = None
        self.ended = not self._request.keep_alive
        self._deliver(self._request)

    def _too_large(self) -> Refusal:
        return Refusal(413, f"the body is larger than the limit of {self._max_body_bytes >> 20} MiB")
