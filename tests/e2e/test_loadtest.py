"""`gpuplane loadtest --url` against the chart's webhook, whose certificate names only its Service."""

import asyncio
import json
import sys
from subprocess import PIPE

import pytest

from gpuplane.api.pool import CLUSTER_GPU_POOL, GPU_POOL
from testbed.waiting import eventually
from tests.e2e.visit import SERVICE_ACCOUNT

pytestmark = pytest.mark.real


async def no_pool_has_gpus(client):
    """Earlier tests' nodes are gone, and a pool that changed during the test would give wrong verdicts."""
    pools = [pool for kind in (GPU_POOL, CLUSTER_GPU_POOL) for pool in await client.list(kind)]
    return not any(pool.status.capacity.total for pool in pools)


async def test_an_account_that_can_only_read_tests_the_pools_that_exist(visit, tmp_path):
    plane, name = visit.plane, visit.name
    await visit.add_pool(name, name, scheduling={"strategy": "Spread"})
    await visit.client.create(SERVICE_ACCOUNT, SERVICE_ACCOUNT.manifest("reader", namespace=name))
    resources = "namespaces,gpupools,clustergpupools,validatingwebhookconfigurations"
    plane.run("kubectl", "create", "clusterrole", name, "--verb=get,list", f"--resource={resources}")
    binding = f"--clusterrole={name}", f"--serviceaccount={name}:reader"
    plane.run("kubectl", "create", "clusterrolebinding", name, *binding)
    kubeconfig = plane.write_kubeconfig(tmp_path / "kubeconfig", {"token": await visit.token("reader", name)})
    await eventually(lambda: no_pool_has_gpus(visit.client))
    url = f"https://127.0.0.1:{visit.installation.webhook_port}"
    flags = "--url", url, "--kubeconfig", kubeconfig, "--rate", "100", "--duration", "2s", "-o", "json"
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-m", "gpuplane", "loadtest", *flags, stdout=PIPE, stderr=PIPE
    )
    output, notes = await process.communicate()
    assert process.returncode == 0, (output + notes).decode()
    assert json.loads(output)["rules"]["new Pod"]
    assert f"verified as that of gpuplane-webhook.{visit.installation.namespace}.svc" in notes.decode()
