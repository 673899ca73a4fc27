"""The means of proving who we are: token files, exec plugins and client certificates."""

import ssl
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

from gpuplane.kube.errors import Unreachable

# A plugin's token is replaced this long before it expires, so that none expires in flight.
RENEW_EARLY_SECONDS = 10.0


class CredentialsError(Exception):
    """The message names the file and the cause."""


class ClientCertificate(NamedTuple):
    certificate: bytes
    key: bytes


def bearer(token: str) -> dict[str, str]:
    if not (token and token.isascii() and token.isprintable()):
        raise CredentialsError("a token must be one line of ASCII")
    return {"Authorization": f"Bearer {token}"}


class TokenFile:
    """Read again whenever it changes. While it is unreadable or empty, the last token stands."""

    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            self._stamp = self._current_stamp()
            self._headers = self._read()
        except (OSError, ValueError, CredentialsError) as error:
            raise CredentialsError(f"the token file {path}: {getattr(error, 'strerror', error)}") from None

    def headers(self) -> dict[str, str]:
        with suppress(OSError, CredentialsError):
            if (stamp := self._current_stamp()) != self._stamp:
                self._headers, self._stamp = self._read(), stamp
        return self._headers

    def _current_stamp(self) -> tuple[int, int, int]:
        status = self._path.stat()
        return status.st_ino, status.st_mtime_ns, status.st_size

    def _read(self) -> dict[str, str]:
        return bearer(self._path.read_text(encoding="utf-8-sig", errors="replace").strip())


class ExecPlugin:
    """Runs the plugin at the start, and again as its token expires. A certificate is taken only once."""

    def __init__(self, config: dict[str, Any], cluster: dict[str, Any], folder: Path) -> None:
        # Here, because the import costs an agent half of its memory budget.
        from kubernetes.config.exec_provider import ExecProvider
        from kubernetes.config.kube_config import ConfigNode

        self._command = config.get("command")
        self._start: Callable[[], Any] = lambda: ExecProvider(
            ConfigNode("exec", config), str(folder), ConfigNode("cluster", cluster)
        ).run()
        self._headers: dict[str, str] = {}
        self._expires = 0.0
        self.certificate: ClientCertificate | None = None
        self._run()

    def headers(self) -> dict[str, str]:
        if time.time() > self._expires - RENEW_EARLY_SECONDS:
            try:
                self._run()
            except CredentialsError as error:
                raise Unreachable(str(error)) from None
        return self._headers

    def _run(self) -> None:
        try:
            status = self._start()
            if "clientCertificateData" in status:
                self.certificate = ClientCertificate(
                    status["clientCertificateData"].encode(), status["clientKeyData"].encode()
                )
            if "token" in status or not self.certificate:
                self._headers = bearer(status["token"])
            expiry = status.get("expirationTimestamp")
            self._expires = datetime.fromisoformat(expiry).timestamp() if expiry else float("inf")
        except Exception as error:  # Its output is anyone's, and the library checks little of it.
            raise CredentialsError(
                f"the credential plugin {self._command} failed: {_described(error)}"
            ) from None


def _described(error: Exception) -> str:
    return f"its answer has no {error}" if isinstance(error, KeyError) else str(error)


def tls_context(
    authority: Path | bytes | None, client: ClientCertificate | None = None, *, verify: bool = True
) -> ssl.SSLContext:
    """With no authority, the system's are trusted."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    try:
        if not verify:
            context.check_hostname = False
            context.verify_mode = ssl.CERT_NONE
        elif isinstance(authority, Path):
            context.load_verify_locations(authority)
        elif authority:
            context.load_verify_locations(cadata=authority.decode("ascii", errors="ignore"))
        else:
            context.load_default_certs()
    except (OSError, ValueError) as error:
        source = f" in {authority}" if isinstance(authority, Path) else ""
        raise CredentialsError(f"the certificate authority{source} is unusable: {error}") from None
    if client:
        # OpenSSL takes a key only from a file. This one is private, and gone at once.
        try:
            with tempfile.NamedTemporaryFile() as file:
                file.write(client.certificate + b"\n" + client.key)
                file.flush()
                context.load_cert_chain(file.name, password="")
        except OSError as error:
            raise CredentialsError(f"the client certificate or its key is unusable: {error}") from None
    return context
