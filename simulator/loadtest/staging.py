"""A webhook that runs elsewhere: its address, whom to trust for it, and its cluster. Nothing here writes."""

import base64
import socket
import ssl
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding

from gpuplane.admission.manifests import WEBHOOK_CONFIGURATION, WEBHOOK_SERVICE
from gpuplane.api import names
from gpuplane.api.core import INSTALL_KINDS
from gpuplane.kube.client import Client
from gpuplane.kube.errors import ApiError
from gpuplane.operate.errors import BadInput, Refused, quoted
from gpuplane.text import decode_text
from simulator.loadtest.cases import Json, Target
from simulator.loadtest.cluster import Snapshot, read_snapshot

CONNECT_SECONDS = 10.0
MAX_AUTHORITY_BYTES = 4 << 20
# OpenSSL's codes for a certificate that is good, but for another host name or address.
_OTHER_NAME = 62, 64


class Endpoint(NamedTuple):
    host: str
    port: int

    @property
    def url(self) -> str:
        return (
            f"https://[{self.host}]:{self.port}" if ":" in self.host else f"https://{self.host}:{self.port}"
        )


class Registration(NamedTuple):
    """How the API server itself trusts the webhook."""

    authority: str = ""
    server_name: str = f"{WEBHOOK_SERVICE}.{names.SYSTEM_NAMESPACE}.svc"


def parse_url(text: str) -> Endpoint:
    try:
        url = urlsplit(text.strip())
        plain = url.path in ("", "/") and not (url.query or url.fragment or "@" in url.netloc)
        if url.scheme == "https" and url.hostname and url.port != 0 and plain:
            return Endpoint(url.hostname.encode("idna").decode(), url.port or 443)
    except ValueError:
        pass
    raise BadInput(
        f"--url {quoted(text)} is not https://HOST:PORT with no path, as in https://127.0.0.1:9443"
    )


def read_authority(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_AUTHORITY_BYTES + 1)
    except OSError as error:
        raise BadInput(f"--ca-file {path}: {error.strerror}") from None
    if len(data) > MAX_AUTHORITY_BYTES:
        raise BadInput(f"--ca-file {path} is larger than the limit of {MAX_AUTHORITY_BYTES >> 20} MiB")
    try:
        return _certificates(decode_text(data, path))
    except ValueError:
        raise BadInput(f"--ca-file {path} holds no certificate in PEM") from None


def _certificates(text: str) -> str:
    """Them alone: a key in the same file must not reach the file of cases. Raises `ValueError`."""
    found = x509.load_pem_x509_certificates(text.encode())
    return "".join(certificate.public_bytes(Encoding.PEM).decode() for certificate in found)


async def survey(client: Client) -> tuple[Snapshot, Registration]:
    snapshot = await read_snapshot(client)
    if not snapshot.pools:
        raise BadInput("the cluster has no pools to build reviews from; create one, or leave out --url")
    try:
        configuration = await client.get(
            INSTALL_KINDS["ValidatingWebhookConfiguration"], WEBHOOK_CONFIGURATION
        )
    except ApiError as error:
        # It only spares the user two flags.
        if error.code not in (403, 404):
            raise
        return snapshot, Registration()
    webhooks = configuration.get("webhooks")
    return snapshot, _registration(webhooks[0]["clientConfig"]) if webhooks else Registration()


def _registration(config: Json) -> Registration:
    try:
        found = Registration(_certificates(base64.b64decode(config.get("caBundle", "")).decode()))
    except ValueError:
        found = Registration()
    service = config.get("service")
    return found._replace(server_name=f"{service['name']}.{service['namespace']}.svc") if service else found


def verified_target(
    endpoint: Endpoint, registration: Registration, *, authority: str, server_name: str
) -> Target:
    """Shakes hands before the load begins. Given no name, it takes the URL's host or the Service's name."""
    authority = authority or registration.authority
    if not authority:
        raise BadInput(
            "give --ca-file, as no caBundle can be read from the "
            f"ValidatingWebhookConfiguration {WEBHOOK_CONFIGURATION}"
        )
    tls = ssl.create_default_context(cadata=authority)
    candidates = (
        [server_name] if server_name else list(dict.fromkeys([endpoint.host, registration.server_name]))
    )
    for name in candidates:
        try:
            with socket.create_connection(endpoint, CONNECT_SECONDS) as plain:
                tls.wrap_socket(plain, server_hostname=name).close()
        except ssl.SSLCertVerificationError as error:
            if error.verify_code not in _OTHER_NAME:
                raise Refused(
                    f"the certificate of {endpoint.url} is not trusted ({error.verify_message}); "
                    "check --ca-file"
                ) from None
        except OSError as error:
            raise Refused(f"cannot reach the webhook at {endpoint.url}: {error.strerror or error}") from None
        except (ValueError, TypeError):
            raise BadInput(f"{quoted(name)} is not a host name") from None
        else:
            return Target(endpoint.url, authority, name)
    raise Refused(
        f"the certificate of {endpoint.url} is not for {' or '.join(candidates)}; "
        f"give the name that it is for, such as --server-name {WEBHOOK_SERVICE}.NAMESPACE.svc"
    )
