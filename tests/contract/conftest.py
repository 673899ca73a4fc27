"""Each test here runs twice: against the in-memory API server, and against a real one with etcd."""

import random
import ssl
import uuid
from base64 import b64encode
from contextlib import AsyncExitStack, asynccontextmanager
from urllib.parse import quote

import pytest
from aiohttp import web

from fakes.apiserver.admission import User
from fakes.apiserver.server import ApiServer
from gpuplane.admission.manifests import WEBHOOK_SERVICE, admission_manifests
from gpuplane.admission.webhook import Webhook
from gpuplane.api import names
from gpuplane.api.core import INSTALL_KINDS, NAMESPACE, POD
from gpuplane.api.pool import CLUSTER_GPU_POOL
from gpuplane.clock import Clock
from gpuplane.kube.client import Client
from gpuplane.kube.errors import ApiError
from gpuplane.tasks import TaskScope
from simulator.install import create_all
from simulator.live.programs import free_port
from testbed.waiting import eventually, install_crds
from tests.support import manifests
from tests.support.bare_plane import bare_plane
from tests.support.opener import Opener

SIDES = ["fake", pytest.param("real", marks=pytest.mark.real)]


class Api:
    """A client, and a namespace of the test's own. Its name also serves as a cluster-wide unique name."""

    def __init__(self, stack):
        self.stack = stack
        self.name = f"t{uuid.uuid4().hex[:12]}"

    async def start(self):
        self.client = self.connect()
        await self.client.create(NAMESPACE, manifests.namespace(self.name))

    async def enable_admission(self):
        self.webhook = Webhook(client=self.client)
        self.scope = await self.stack.enter_async_context(TaskScope())
        self.scope.spawn(self.webhook.run())
        await self.webhook.wait_ready()
        await self.route_webhooks()


class FakeApi(Api):
    async def start(self):
        self.server = ApiServer(clock=Clock(), rng=random.Random(1))
        await install_crds(self.connect())
        await super().start()

    def connect(self, user="admin", extra=None):
        return Client(
            self.server.connect(User(user, extra and {k: [v] for k, v in extra.items()})), clock=Clock()
        )

    async def route_webhooks(self):
        self.server.admission.services[names.SYSTEM_NAMESPACE, WEBHOOK_SERVICE] = self.webhook.review
        await create_all(self.client, admission_manifests())

    async def stop_webhooks(self):
        self.server.admission.services.clear()

    def expire_history(self):
        self.server.compact()


class RealApi(Api):
    def __init__(self, stack, plane):
        super().__init__(stack)
        self.plane = plane

    def connect(self, user=None, extra=None):
        # These tests are about admission. The chart's RBAC has its own.
        headers = {"Impersonate-User": user, "Impersonate-Group": "system:masters"} if user else {}
        headers |= {f"Impersonate-Extra-{quote(key, safe='')}": value for key, value in (extra or {}).items()}
        transport = self.plane.transport(headers)
        self.stack.push_async_callback(transport.close)
        return Client(transport, clock=Clock())

    async def route_webhooks(self):
        async def handle(request):
            return web.Response(
                body=await self.webhook.review(request.path, await request.read()),
                content_type="application/json",
            )

        tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        self.plane.authority.issue_cert("127.0.0.1").configure_cert(tls)
        self.runner = web.ServerRunner(web.Server(handle))
        await self.runner.setup()
        self.stack.push_async_callback(self.runner.cleanup)
        await web.TCPSite(self.runner, "127.0.0.1", self.plane.webhook_port, ssl_context=tls).start()
        if not self.plane.admission_installed:
            await self._install_admission()

    async def _install_admission(self):
        items = admission_manifests()
        for webhook in (webhook for item in items for webhook in item.get("webhooks", ())):
            webhook["clientConfig"] = {
                "url": f"https://127.0.0.1:{self.plane.webhook_port}{webhook['clientConfig']['service']['path']}",
                "caBundle": b64encode(self.plane.authority.cert_pem.bytes()).decode(),
            }
        # The probe's binding goes last, as a load may come between any two of them.
        probed = "ValidatingAdmissionPolicyBinding", "gpuplane-enabled-namespaces"
        await create_all(
            self.client, sorted(items, key=lambda i: (i["kind"], i["metadata"]["name"]) == probed)
        )
        self.plane.admission_installed = items
        # Policies are loaded once a second, all together, and after webhooks.
        await eventually(self._policies_in_force)

    async def _policies_in_force(self):
        pod = manifests.pod("probe", "default", {"gpu.deckhouse.io/probe": "1"})
        return await self._refused(POD, pod) and await self._refused(
            CLUSTER_GPU_POOL, manifests.pool("probe", nodeSelector={"matchLabels": {"not a key": "x"}})
        )

    async def _refused(self, kind, manifest):
        try:
            await self.client.create(kind, manifest, dry_run=True)
        except ApiError as error:
            return error.code == 403
        return False

    async def remove_admission(self):
        for item in self.plane.admission_installed:
            await self.client.delete(INSTALL_KINDS[item["kind"]], item["metadata"]["name"])
        self.plane.admission_installed = None

        async def gone():
            try:
                await self.client.create(CLUSTER_GPU_POOL, manifests.pool("probe"), dry_run=True)
            except ApiError:
                return False
            return not await self._refused(
                POD, manifests.pod("probe", "default", {"gpu.deckhouse.io/probe": "1"})
            )

        await eventually(gone)

    async def stop_webhooks(self):
        await self.runner.cleanup()

    def expire_history(self):
        """Nothing to do: its watch cache starts later than the first resource version."""


@pytest.fixture(scope="session")
def plane():
    with bare_plane() as plane:
        plane.start_controller_manager("garbage-collector-controller,resourceclaim-controller")
        plane.webhook_port, plane.admission_installed = free_port(), None
        yield plane


def _opener(request, *, admission):
    plane = request.getfixturevalue("plane") if request.param == "real" else None

    @asynccontextmanager
    async def open_api():
        async with AsyncExitStack() as stack:
            api = RealApi(stack, plane) if plane else FakeApi(stack)
            await api.start()
            if admission:
                await api.enable_admission()
            elif plane and plane.admission_installed:
                await api.remove_admission()
            yield api

    return Opener(open_api)


@pytest.fixture(params=SIDES)
def api(request):
    """With the CRDs."""
    return _opener(request, admission=False)


@pytest.fixture(params=SIDES)
def guarded(request):
    """With the CRDs, the policies and the webhooks."""
    return _opener(request, admission=True)
