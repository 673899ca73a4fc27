"""A process that cannot do its work is alive, unready, and says why."""

import pytest
import trustme
from aiohttp import web

from gpuplane.api import names
from simulator.live.installation import LocalPod
from simulator.live.programs import free_port
from testbed.waiting import eventually
from tests.e2e.observing import get, logged, metric, reaches, readiness, ready, stop, tracebacks

pytestmark = pytest.mark.real


def start_both(visit, kubeconfig):
    """Outside the chart, with a Lease of their own."""
    folder = visit.plane.folder / f"{visit.name}-certificates"
    folder.mkdir()
    leaf = trustme.CA().issue_cert("127.0.0.1")
    leaf.cert_chain_pems[0].write_to_path(folder / "tls.crt")
    leaf.private_key_pem.write_to_path(folder / "tls.key")
    variables = {
        "GPUPLANE_KUBECONFIG": str(kubeconfig),
        "GPUPLANE_NAMESPACE": visit.name,
        "GPUPLANE_LISTEN": f"127.0.0.1:{free_port()}",
        "GPUPLANE_CERT_DIR": str(folder),
    }
    pods = [LocalPod(visit.plane, f"{visit.name}-{c}", [c], variables) for c in ("controller", "webhook")]
    for pod in pods:
        visit.stack.callback(pod.program.kill)
    return pods


async def alive_and_stoppable(*pods):
    for pod in pods:
        assert await get(pod, "/healthz") == (200, "ok\n")
        assert await stop(pod) == 0
        assert tracebacks(pod) == []


async def test_with_no_api_server(visit, tmp_path):
    nowhere = f"https://127.0.0.1:{free_port()}"
    pods = start_both(visit, visit.plane.write_kubeconfig(tmp_path / "config", {}, server=nowhere))
    await readiness(pods[0], 503, f"no answer from {nowhere}")
    await readiness(pods[1], 503, "still listing pools and namespaces")
    for pod in pods:
        await reaches(pod, "gpuplane_api_requests_total", code="0")
    await alive_and_stoppable(*pods)


async def test_with_no_rights(visit, tmp_path):
    user = {"token": await visit.token("default", visit.name)}
    controller, webhook = start_both(visit, visit.plane.write_kubeconfig(tmp_path / "config", user))
    await readiness(controller, 503, 'cannot get resource "leases"')
    await readiness(webhook, 503, "still listing pools and namespaces")
    await eventually(lambda: logged(webhook, 'cannot list resource "gpupools"'))
    await reaches(webhook, "gpuplane_api_requests_total", resource="namespaces", code="403")
    await alive_and_stoppable(controller, webhook)


async def test_with_no_crds_until_they_arrive(visit):
    proxy = await visit.proxy()

    async def hide_the_crds(call):
        call.path = call.path.replace(f"/{names.VERSION}/", "/v0/")

    proxy.intercept = hide_the_crds
    leader = visit.start_controller(server=proxy.url)
    listen = "--listen", f"127.0.0.1:{free_port()}"
    webhook = visit.own(visit.installation.start_webhook(f"{visit.name}-webhook", *listen, server=proxy.url))
    await visit.hand_over_to(leader)
    await readiness(leader, 503, "still listing gpunodestates, gpudevices, gpupools, clustergpupools\n")
    await readiness(webhook, 503, "still listing pools")
    await eventually(lambda: logged(webhook, "watching gpupools") and logged(leader, "watching gpudevices"))
    assert await metric(leader, "gpuplane_cache_synced") == 0
    proxy.intercept = None
    await ready(leader)
    await ready(webhook)

    # Once it has listed, an outage leaves the webhook ready, as its cache still answers.
    async def outage(_):
        return web.Response(status=502, text="no upstream")

    proxy.intercept = outage
    for call in proxy.calls:
        call.task.cancel()
    await readiness(leader, 503, "no upstream")
    await eventually(lambda: logged(webhook, "no upstream"))
    assert (await get(webhook, "/readyz"))[0] == 200
    proxy.intercept = None
    await ready(leader)
