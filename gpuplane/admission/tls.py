"""The serving certificate, which follows its files."""

import asyncio
import logging
import ssl
import time
from pathlib import Path
from typing import Any

from cryptography import x509

log = logging.getLogger(__name__)

# Polled, because a Secret's volume changes by swapping a link, which a watch on the files would miss.
POLL_SECONDS = 1.0


def _server_context() -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    return context


class ServingCertificate:
    """Open connections keep the certificate that they began with, and new ones get the latest good pair."""

    def __init__(self, folder: Path) -> None:
        # To listen with. Each handshake is handed over to the current context.
        self.context = _server_context()
        self.context.sni_callback = self._hand_over
        self.expires_at: float | None = None
        self._files = folder / "tls.crt", folder / "tls.key"
        self._current: ssl.SSLContext | None = None
        self._loaded: list[bytes] = []

    def trouble(self) -> str | None:
        if self.expires_at is None:
            return f"there is no certificate in {self._files[0].parent} yet"
        return f"{self._files[0]} has expired" if self.expires_at < time.time() else None

    def reload(self) -> str | None:
        """Says why the files are unusable, if they are. The pair from before then stays in use."""
        certificate, key = self._files
        try:
            contents = [certificate.read_bytes(), key.read_bytes()]
        except OSError as error:
            return f"{error.filename}: {error.strerror}"
        if contents == self._loaded:
            return None
        # A new context: a failed load would leave the one in use with a certificate and no key.
        context = _server_context()
        try:
            context.load_cert_chain(certificate, key, password="")
            expiry = x509.load_pem_x509_certificate(contents[0]).not_valid_after_utc
        except (OSError, ValueError) as error:
            return f"{certificate} and {key} are not a PEM certificate and its unencrypted key: {error}"
        if self._current and expiry.timestamp() < time.time():
            return f"{certificate} expired at {expiry.isoformat()}"
        self._current, self._loaded, self.expires_at = context, contents, expiry.timestamp()
        log.info("serving a certificate that expires at %s", expiry.isoformat())
        return None

    async def follow(self) -> None:
        said = None
        while True:
            problem = self.reload()
            if problem and problem != said and self._current:
                log.warning("keeping the last certificate: %s", problem)
            said = problem
            await asyncio.sleep(POLL_SECONDS if self._current else POLL_SECONDS / 10)

    def _hand_over(self, connection: Any, _name: str | None, _context: Any) -> None:
        if self._current:
            connection.context = self._current
