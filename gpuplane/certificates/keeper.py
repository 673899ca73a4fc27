"""Keeps the webhook's Secret, both webhook configurations and this replica's files in step.

Every replica runs it, and none leads. A renewal or a repair takes four steps, so that no request fails:
the Secret gets a new certificate, with its authority beside the old ones; the configurations get that
bundle; each replica serves the new certificate; and the old authorities are dropped.
"""

import asyncio
import logging
from base64 import b64decode, b64encode
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from cryptography import x509

from gpuplane.admission.manifests import WEBHOOK_CONFIGURATION, WEBHOOK_SERVICE
from gpuplane.api.core import INSTALL_KINDS
from gpuplane.api.meta import Kind, Object
from gpuplane.certificates.folder import write_pair
from gpuplane.certificates.issuing import Credential, Unusable, authorities_in, issue
from gpuplane.kube.client import Client, Scope
from gpuplane.kube.errors import AlreadyExists, ApiError, Conflict
from gpuplane.kube.informer import Informer
from gpuplane.kube.pacing import backoff
from gpuplane.tasks import TaskScope

log = logging.getLogger(__name__)

Json = dict[str, Any]

SECRET: Kind[Json] = Kind("v1", "Secret", "secrets", dict, namespaced=True)
CONFIGURATIONS = [INSTALL_KINDS[f"{kind}WebhookConfiguration"] for kind in ("Validating", "Mutating")]

# For a new bundle to reach every API server.
SETTLE_SECONDS = 10.0
# For every replica to take up a new certificate.
OVERLAP_SECONDS = 3600.0
# Changes are watched. This is for the calendar.
CHECK_SECONDS = 600.0
# The least time between passes, should something undo each of our writes.
PAUSE_SECONDS = 0.1


async def keep_certificate(client: Client, *, namespace: str, secret: str, cert_dir: Path) -> None:
    """Runs until cancelled."""
    keeper = _Keeper(client, namespace, secret, cert_dir)
    changed = asyncio.Event()
    watched = [(SECRET, namespace, secret), *((kind, "", WEBHOOK_CONFIGURATION) for kind in CONFIGURATIONS)]
    async with TaskScope() as scope:
        for kind, where, name in watched:
            informer = Informer(client, kind.view(Object), Scope(where, fields=f"metadata.name={name}"))
            informer.on_change(lambda old, new: changed.set())
            scope.spawn(informer.run())
        failures = 0
        while True:
            changed.clear()
            try:
                again_in, failures = await keeper.reconcile(), 0
            except (ApiError, OSError) as error:
                # Losing a race to another replica is the usual way of things.
                level = logging.DEBUG if isinstance(error, Conflict | AlreadyExists) else logging.WARNING
                log.log(level, "keeping the certificate in %s/%s: %s", namespace, secret, error)
                failures += 1
                again_in = client.clock.jitter(backoff(failures, first=0.1, most=15))
            await asyncio.sleep(PAUSE_SECONDS)
            with suppress(TimeoutError):
                async with asyncio.timeout(again_in):
                    await changed.wait()


class _Keeper:
    def __init__(self, client: Client, namespace: str, secret: str, cert_dir: Path) -> None:
        self._client = client
        self._namespace = namespace
        self._secret = secret
        self._cert_dir = cert_dir
        service = f"{WEBHOOK_SERVICE}.{namespace}"
        self._dns_names = [WEBHOOK_SERVICE, service, f"{service}.svc", f"{service}.svc.cluster.local"]
        self._served: Credential | None = None
        # The authority that both configurations were last seen to trust, and since when.
        self._trusted: x509.Certificate | None = None
        self._trusted_since = 0.0

    async def reconcile(self) -> float:
        """One pass. Returns the seconds until the next is due."""
        # No cache, and the Secret last: a bundle is then never replaced by one from an older Secret.
        configurations = [
            found
            for kind in CONFIGURATIONS
            if (found := await self._client.find(kind, WEBHOOK_CONFIGURATION))
        ]
        if self._served and not configurations:
            return CHECK_SECONDS  # gpuplane is being removed, and a new Secret would be left behind.
        secret = await self._client.find(SECRET, self._secret, self._namespace)
        credential = self._wanted(secret, configurations)
        await self._store(credential, secret, configurations)
        for configuration in configurations:
            await self._inject(credential, configuration)
        return self._serve(credential)

    def _wanted(self, secret: Json | None, configurations: list[Json]) -> Credential:
        now = datetime.fromtimestamp(self._client.clock.now(), UTC)
        data = _data(secret)
        try:
            stored = Credential.read(data, self._dns_names)
        except Unusable as error:
            cause = str(error) if secret else "it does not exist"
        else:
            if stored.is_fresh(now):
                settled = self._trusted_for(stored) >= OVERLAP_SECONDS and self._serves(stored)
                return stored._replace(authorities=(stored.issuer,)) if settled else stored
            cause = "it is due for renewal"
        log.info("issuing a certificate for the Secret %s/%s, as %s", self._namespace, self._secret, cause)
        # With the Secret lost, only the configurations still say what other replicas serve.
        bundles = [data.get("ca.crt", b""), *(b for each in configurations for b in _bundles(each))]
        trusted = [authority for bundle in bundles for authority in authorities_in(bundle)]
        own = [self._served.issuer] if self._served else []
        return issue(self._dns_names, now, still_trusted=[*own, *trusted])

    async def _store(self, credential: Credential, secret: Json | None, configurations: list[Json]) -> None:
        # The Secret is no part of the release. With these owners it is deleted with it all the same.
        owners = [
            {key: each[key] for key in ("apiVersion", "kind")}
            | {key: each["metadata"][key] for key in ("name", "uid")}
            for each in configurations
        ]
        data = {name: b64encode(content).decode() for name, content in credential.data().items()}
        if secret is None:
            metadata = {"ownerReferences": owners, "labels": {"app.kubernetes.io/name": "gpuplane"}}
            manifest = SECRET.manifest(
                self._secret,
                namespace=self._namespace,
                metadata=metadata,
                type="kubernetes.io/tls",
                data=data,
            )
            await self._client.create(SECRET, manifest)
            return
        owned = owners == secret["metadata"].get("ownerReferences", [])
        if not (owned and credential.data().items() <= _data(secret).items()):
            version = secret["metadata"]["resourceVersion"]
            patch = {"metadata": {"resourceVersion": version, "ownerReferences": owners}, "data": data}
            await self._client.patch(SECRET, self._secret, patch, namespace=self._namespace)

    async def _inject(self, credential: Credential, configuration: Json) -> None:
        bundle = b64encode(credential.bundle).decode()
        changes = []
        for index, present in enumerate(_bundles(configuration)):
            if present != credential.bundle:
                changes.append(
                    {"op": "add", "path": f"/webhooks/{index}/clientConfig/caBundle", "value": bundle}
                )
                if credential.issuer not in authorities_in(present):
                    self._trusted = None
        if changes:
            version = configuration["metadata"]["resourceVersion"]
            unchanged = {"op": "replace", "path": "/metadata/resourceVersion", "value": version}
            kind = INSTALL_KINDS[configuration["kind"]]
            await self._client.patch(kind, WEBHOOK_CONFIGURATION, [unchanged, *changes])
            log.info("set the caBundle of the %s %s", kind.name, WEBHOOK_CONFIGURATION)

    def _serve(self, credential: Credential) -> float:
        """Both configurations now trust `credential`."""
        if self._trusted != credential.issuer:
            self._trusted, self._trusted_since = credential.issuer, asyncio.get_running_loop().time()
        if not self._serves(credential):
            wait = SETTLE_SECONDS - self._trusted_for(credential)
            # To wait is pointless with nothing better to serve. A new replica gets no request until it is
            # ready, and that news reaches an API server after the bundle.
            if wait > 0 and self._served and self._served.issuer in credential.authorities:
                return wait
            write_pair(self._cert_dir, certificate=credential.certificate_pem, key=credential.key_pem)
            self._served = credential
            log.info("serving a certificate that expires on %s", credential.certificate.not_valid_after_utc)
        return CHECK_SECONDS

    def _serves(self, credential: Credential) -> bool:
        return self._served is not None and self._served.certificate == credential.certificate

    def _trusted_for(self, credential: Credential) -> float:
        if self._trusted != credential.issuer:
            return 0.0
        return asyncio.get_running_loop().time() - self._trusted_since


def _data(secret: Json | None) -> dict[str, bytes]:
    return {name: b64decode(text or "") for name, text in ((secret or {}).get("data") or {}).items()}


def _bundles(configuration: Json) -> Iterator[bytes]:
    for webhook in configuration.get("webhooks") or ():
        yield b64decode(webhook["clientConfig"].get("caBundle") or "")
