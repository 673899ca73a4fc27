"""The transport to a real API server."""

import ssl
from collections.abc import AsyncGenerator, Callable, Mapping
from contextlib import suppress
from urllib.parse import quote

import aiohttp
import msgspec
from yarl import URL

from gpuplane.kube.errors import ApiError, Unreachable, api_error
from gpuplane.kube.transport import JSON, RawEvent, Request

# The API server gives up on a request after 60 s; wait for its answer rather than race it.
REQUEST_SECONDS = 70.0
# A watch that is silent this long may be on a dead connection, so it is ended and the caller opens
# another. That is no error: bookmarks usually come each minute, but none do on a kind that never changes.
WATCH_IDLE_SECONDS = 150.0
CONNECT_SECONDS = 10.0

# Told of each request's HTTP status, or of 0 when there was no answer.
Observer = Callable[[Request, int], None]

_METHODS = {"create": "POST", "update": "PUT", "patch": "PATCH", "delete": "DELETE"}


class _Status(msgspec.Struct):
    code: int = 500
    reason: str = ""
    message: str = ""


class _Event(msgspec.Struct, gc=False):
    type: str
    object: msgspec.Raw


_decode_events = msgspec.json.Decoder(_Event).decode_lines


class HttpTransport:
    """`headers` is called for each request, so that a rotated token takes effect at once."""

    def __init__(
        self,
        server: str,
        *,
        headers: Callable[[], Mapping[str, str]] = dict,
        tls: ssl.SSLContext | None = None,
        server_name: str = "",
        proxy: str = "",
        observer: Observer | None = None,
        watch_idle_seconds: float = WATCH_IDLE_SECONDS,
    ) -> None:
        self._server = server.rstrip("/")
        self._headers = headers
        self._server_name = server_name or None
        self._proxy = proxy or None
        self._observer = observer
        self._request_timeout = aiohttp.ClientTimeout(total=REQUEST_SECONDS, connect=CONNECT_SECONDS)
        self._stream_timeout = aiohttp.ClientTimeout(connect=CONNECT_SECONDS, sock_read=REQUEST_SECONDS)
        self._watch_timeout = aiohttp.ClientTimeout(connect=CONNECT_SECONDS, sock_read=watch_idle_seconds)
        # No limit: each watch keeps a connection, and callers bound their own concurrency.
        self._session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(ssl=tls or True, limit=0))

    async def close(self) -> None:
        await self._session.close()

    async def send(self, request: Request) -> bytes:
        try:
            async with await self._open(request, self._request_timeout) as response:
                return await response.read()
        except (aiohttp.ClientError, TimeoutError) as error:
            raise self._unreachable(error) from error

    async def stream(self, request: Request) -> AsyncGenerator[bytes, None]:
        try:
            async with await self._open(request, self._stream_timeout) as response:
                async for chunk in response.content.iter_any():
                    yield chunk
        except (aiohttp.ClientError, TimeoutError) as error:
            raise self._unreachable(error) from error

    async def watch(self, request: Request) -> AsyncGenerator[list[RawEvent], None]:
        try:
            async with await self._open(request, self._watch_timeout) as response:
                partial = b""
                async for chunk in response.content.iter_any():
                    lines, _, partial = (partial + chunk).rpartition(b"\n")
                    events: list[RawEvent] = [(event.type, event.object) for event in _decode_events(lines)]
                    # The server sends nothing after an ERROR, so it can only be the last.
                    failure = events.pop() if events and events[-1][0] == "ERROR" else None
                    if events:
                        yield events
                    if failure:
                        status = msgspec.json.decode(failure[1], type=_Status)
                        raise api_error(status.code, status.reason, status.message)
        except aiohttp.SocketTimeoutError:
            return
        except (aiohttp.ClientError, TimeoutError, msgspec.DecodeError) as error:
            raise self._unreachable(error) from error

    async def _open(self, request: Request, timeout: aiohttp.ClientTimeout) -> aiohttp.ClientResponse:
        try:
            response = await self._request(request, timeout)
        except (aiohttp.ClientError, TimeoutError):
            if self._observer:
                self._observer(request, 0)
            raise
        if self._observer:
            self._observer(request, response.status)
        if response.status >= 300:
            async with response:
                raise _refusal(response, await response.read())
        return response

    async def _request(self, request: Request, timeout: aiohttp.ClientTimeout) -> aiohttp.ClientResponse:
        return await self._session.request(
            _METHODS.get(request.verb, "GET"),
            URL(self._server + _path(request), encoded=True),
            params={**request.query, "watch": "true"} if request.verb == "watch" else request.query,
            data=request.body or None,
            headers={
                "Accept": JSON,
                "Content-Type": request.content_type,
                "User-Agent": "gpuplane",
                **self._headers(),
            },
            timeout=timeout,
            allow_redirects=False,
            server_hostname=self._server_name,
            proxy=self._proxy,
        )

    def _unreachable(self, error: Exception) -> Unreachable:
        return Unreachable(f"no answer from {self._server}: {str(error) or type(error).__name__}")


def _path(request: Request) -> str:
    kind = request.kind
    parts = ["namespaces", request.namespace] if request.namespace else []
    parts.append(kind.plural)
    if request.subresource or request.verb not in ("create", "list", "watch"):
        parts.append(request.name)
    if request.subresource:
        parts.append(request.subresource)
    root = "apis" if "/" in kind.api_version else "api"
    return f"/{root}/{kind.api_version}/" + "/".join(quote(part, safe="") for part in parts)


def _refusal(response: aiohttp.ClientResponse, body: bytes) -> ApiError:
    status = _Status()
    with suppress(msgspec.DecodeError):  # A proxy in front of the server answers in its own way.
        status = msgspec.json.decode(body, type=_Status)
    wait = response.headers.get("Retry-After", "")
    return api_error(
        response.status,
        status.reason or response.reason or "",
        status.message or f"HTTP {response.status}: {body[:200].decode(errors='replace')}",
        retry_after=float(wait) if wait.isdecimal() else None,
    )
