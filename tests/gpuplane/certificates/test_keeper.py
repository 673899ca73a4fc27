import asyncio
import random
import ssl
from base64 import b64decode, b64encode
from contextlib import asynccontextmanager, suppress
from datetime import UTC, datetime, timedelta

import pytest
from cryptography import x509
from cryptography.x509.verification import PolicyBuilder, Store, VerificationError

from fakes.apiserver.admission import User
from fakes.apiserver.resources import Resource
from fakes.apiserver.server import ApiServer
from fakes.apiserver.table import Table
from gpuplane.admission.manifests import admission_manifests
from gpuplane.api.core import INSTALL_KINDS, NAMESPACE
from gpuplane.certificates.issuing import LIFETIME, MAX_AUTHORITIES, RENEW_BEFORE, authorities_in, issue
from gpuplane.certificates.keeper import (
    CHECK_SECONDS,
    CONFIGURATIONS,
    OVERLAP_SECONDS,
    SECRET,
    keep_certificate,
)
from gpuplane.clock import Clock
from gpuplane.kube.client import Client
from gpuplane.kube.errors import api_error
from gpuplane.tasks import TaskScope
from tests.support.opener import Opener

HOST = "gpuplane-webhook.gpus.svc"
# Virtual seconds: enough for a repair, and for an informer to come back.
A_WHILE = 60
# How far behind the stored configurations an API server may be.
LAG_SECONDS = 5


class Site:
    """An in-memory cluster with the webhook configurations, and replicas that keep the certificate."""

    def __init__(self, scope, folder):
        loop = asyncio.get_running_loop()
        self.skipped = timedelta()
        self.clock = Clock(
            now=lambda: 1.8e9 + loop.time() + self.skipped.total_seconds(), rng=random.Random(1)
        )
        self.server = ApiServer(clock=self.clock, rng=random.Random(1))
        self.server.storage.tables["secrets"] = Table(Resource("v1", "Secret", "secrets", namespaced=True))
        self.admin = Client(self.server.connect(User("admin")), clock=self.clock)
        self.scope, self.folder, self.links = scope, folder, {}

    async def install(self):
        for manifest in admission_manifests():
            if "webhooks" in manifest:
                await self.admin.create(INSTALL_KINDS[manifest["kind"]], manifest)

    def start(self, *names):
        for name in names:
            self.links[name] = self.server.connect(User(name))
            client = Client(self.links[name], clock=self.clock)
            self.scope.spawn(
                keep_certificate(client, namespace="gpus", secret="tls", cert_dir=self.folder / name)
            )

    def now(self):
        return datetime.fromtimestamp(self.clock.now(), UTC)

    def bundles(self):
        stored = [each for kind in CONFIGURATIONS for each in self.server.storage.objects(kind.plural)]
        return {b64decode(hook["clientConfig"].get("caBundle", "")) for c in stored for hook in c["webhooks"]}

    def served(self):
        files = [self.folder / name / "tls.crt" for name in self.links]
        return {x509.load_pem_x509_certificate(file.read_bytes()) for file in files if file.exists()}

    def trusted(self, bundles=None):
        """Whether every replica's certificate passes under every bundle."""
        with suppress(VerificationError, ValueError):
            for bundle in bundles or self.bundles():
                policy = PolicyBuilder().store(Store(authorities_in(bundle))).time(self.now())
                for certificate in self.served():
                    policy.build_server_verifier(x509.DNSName(HOST)).verify(certificate, [])
            return bool(self.served())
        return False

    async def stays_trusted(self, seconds=A_WHILE):
        recent = [self.bundles()] * (LAG_SECONDS * 4)
        for _ in range(seconds * 4):
            recent = [*recent[1:], self.bundles()]
            assert self.trusted(set().union(*recent))
            await asyncio.sleep(0.25)

    async def set_secret(self, data):
        encoded = {name: content and b64encode(content).decode() for name, content in data.items()}
        await self.admin.patch(SECRET, "tls", {"data": encoded}, namespace="gpus")


@pytest.fixture
def site(tmp_path):
    @asynccontextmanager
    async def running():
        async with TaskScope() as scope:
            site = Site(scope, tmp_path)
            await site.admin.create(NAMESPACE, NAMESPACE.manifest("gpus"))
            await site.install()
            site.start("a", "b")
            await asyncio.sleep(A_WHILE)
            yield site

    return Opener(running)


async def test_replicas_that_start_together_serve_one_trusted_certificate(site):
    assert site.trusted()
    assert len(site.served()) == len(site.bundles()) == 1
    for name in "ab":
        folder = site.folder / name
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(folder / "tls.crt", folder / "tls.key")
        assert (folder / "tls.key").stat().st_mode & 0o077 == 0


async def test_nothing_is_written_while_all_is_well(site):
    version = site.server.storage.version
    site.start("c")
    await asyncio.sleep(2 * OVERLAP_SECONDS)
    assert site.server.storage.version == version
    assert len(site.served()) == 1 and (site.folder / "c/tls.crt").exists()


async def test_a_renewal_is_trusted_throughout_and_the_old_authority_is_then_dropped(site):
    [old] = site.served()
    site.skipped = LIFETIME - RENEW_BEFORE
    await site.stays_trusted(int(CHECK_SECONDS) + A_WHILE)
    [new] = site.served()
    assert new.issuer != old.issuer
    assert [len(authorities_in(bundle)) for bundle in site.bundles()] == [2]
    await asyncio.sleep(OVERLAP_SECONDS + CHECK_SECONDS)
    assert [len(authorities_in(bundle)) for bundle in site.bundles()] == [1]
    assert site.trusted() and site.served() == {new}
    assert len([path for path in (site.folder / "a").iterdir() if not path.is_symlink()]) == 1


async def test_a_certificate_that_expired_while_nothing_ran_is_replaced(site):
    site.skipped = 2 * LIFETIME
    assert not site.trusted()
    await asyncio.sleep(CHECK_SECONDS)
    assert site.trusted()


@pytest.mark.parametrize("damage", ["deleted", "no key", "garbage", "other key", "other ca", "other service"])
async def test_a_lost_or_damaged_secret_is_repaired_with_no_gap_in_trust(site, damage):
    before = site.served()
    other = issue(["elsewhere"], site.now(), still_trusted=()).data()
    changes = {
        "no key": {"tls.key": None},
        "garbage": {"tls.crt": b"\xff", "ca.crt": b"-----BEGIN CERTIFICATE-----"},
        "other key": {"tls.key": other["tls.key"]},
        "other ca": {"ca.crt": other["ca.crt"]},
        "other service": other,
    }
    await (
        site.set_secret(changes[damage]) if damage in changes else site.admin.delete(SECRET, "tls", "gpus")
    )
    await site.stays_trusted()
    assert len(site.served()) == 1 and site.served() != before


async def test_a_new_replica_that_finds_no_secret_keeps_the_others_trusted(site):
    for link in site.links.values():
        link.disconnect()
    await site.admin.delete(SECRET, "tls", "gpus")
    site.start("c")
    await asyncio.sleep(A_WHILE)
    assert len(site.served()) == 2 and site.trusted()
    for link in site.links.values():
        link.reconnect()
    await site.stays_trusted()
    assert len(site.served()) == 1


async def test_a_bundle_that_a_sync_has_reset_is_put_back(site):
    bundles, served = site.bundles(), site.served()
    for kind in CONFIGURATIONS:
        await site.admin.patch(
            kind, "gpuplane", [{"op": "remove", "path": "/webhooks/0/clientConfig/caBundle"}]
        )
    await asyncio.sleep(1)
    assert (site.bundles(), site.served()) == (bundles, served)


async def test_the_secret_goes_with_the_configurations_and_returns_with_them(site):
    for kind in CONFIGURATIONS:
        await site.admin.delete(kind, "gpuplane")
    await asyncio.sleep(A_WHILE)
    assert await site.admin.find(SECRET, "tls", "gpus") is None
    await site.install()
    await asyncio.sleep(1)
    await site.stays_trusted()


async def test_refusals_are_outlasted(site):
    for link in site.links.values():
        for code in (500, 403, 503, 404, 409):
            link.fail_next(api_error(code, "", "not now"))
    await site.admin.delete(SECRET, "tls", "gpus")
    await site.stays_trusted()
    assert await site.admin.find(SECRET, "tls", "gpus")


async def test_a_folder_that_cannot_be_written_is_tried_again(site, caplog):
    (site.folder / "c").touch()
    site.start("c")
    await asyncio.sleep(A_WHILE)
    assert "File exists" in caplog.text
    (site.folder / "c").unlink()
    await asyncio.sleep(A_WHILE)
    assert (site.folder / "c/tls.crt").exists()


async def test_the_bundle_stays_small_however_often_the_secret_is_deleted(site):
    for _ in range(2 * MAX_AUTHORITIES):
        await site.admin.delete(SECRET, "tls", "gpus")
        await site.stays_trusted(2)
    assert [len(authorities_in(bundle)) for bundle in site.bundles()] == [MAX_AUTHORITIES]
