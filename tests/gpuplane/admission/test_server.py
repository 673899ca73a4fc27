"""Answers that the webhook's process would take too long to give. tests/e2e has the rest."""

import asyncio
import ssl

import pytest
import trustme

from gpuplane.admission import server
from gpuplane.admission.tls import ServingCertificate
from gpuplane.admission.webhook import Webhook
from gpuplane.certificates.folder import write_pair
from gpuplane.clock import Clock
from gpuplane.kube.client import Client
from gpuplane.kube.http import HttpTransport
from gpuplane.process.options import Address
from gpuplane.process.status import Status
from gpuplane.tasks import TaskScope
from simulator.live.programs import free_port
from testbed.waiting import eventually

pytestmark = pytest.mark.sockets


@pytest.mark.parametrize(("length", "status"), [(3, b"408"), (2, b"503")], ids=["stalled", "not yet listed"])
async def test_a_stalled_body_times_out_and_a_whole_one_needs_the_cache(
    tmp_path, monkeypatch, length, status
):
    monkeypatch.setattr(server, "BODY_SECONDS", 0.1)
    authority, port = trustme.CA(), free_port()
    leaf = authority.issue_cert("127.0.0.1")
    write_pair(tmp_path, certificate=leaf.cert_chain_pems[0].bytes(), key=leaf.private_key_pem.bytes())
    tls = ssl.create_default_context(cadata=authority.cert_pem.bytes().decode())
    nowhere = HttpTransport(f"http://127.0.0.1:{free_port()}")
    webhook = Webhook(client=Client(nowhere, clock=Clock()))

    async def connection():
        try:
            return await asyncio.open_connection("127.0.0.1", port, ssl=tls)
        except OSError:
            return None

    async with TaskScope() as scope:
        serving = server.WebhookServer(webhook, ServingCertificate(tmp_path), Status())
        scope.spawn(serving.run(Address("127.0.0.1", port), 0))
        reader, writer = await eventually(connection)
        writer.write(b"POST /validate/pod HTTP/1.1\r\nHost: a\r\nContent-Length: %d\r\n\r\n{}" % length)
        assert (await reader.readline()).split()[1] == status
        writer.close()
        await writer.wait_closed()
    await nowhere.close()
