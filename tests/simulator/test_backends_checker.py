"""The checker can fail under DRA and HAMi too: each test plants one bug, and expects it to be named."""

import pytest
from msgspec.structs import replace

from agent.engines.dra import claims, engine, units
from agent.engines.hami import contract
from agent.engines.hami.sweeper import Sweeper
from agent.holding import Holding
from gpuplane.api import backends, names
from gpuplane.controllers.dra import device_class
from tests.support.manifests import container


def seen(cluster):
    cluster.check_at_end = False
    return "\n".join(cluster.world.checker.violations())


async def nothing(*_, **__):
    pass


async def test_two_claims_that_are_given_one_gpu(cluster, monkeypatch):
    node = await cluster.serve(0, 1, backend="DRA")
    grant = claims.Claims._grant
    monkeypatch.setattr(
        claims.Claims, "_grant", lambda *a: replace(grant(*a), cdi_device=node.machine.gpus[0].uuid)
    )
    await cluster.run_pod("p")
    await cluster.run_pod("p")
    assert "a unit is held twice" in seen(cluster) and "runs on other devices" in seen(cluster)


async def test_a_gpu_that_is_published_anew_while_a_claim_holds_it(cluster, monkeypatch):
    monkeypatch.setattr(Holding, "require_free", nothing)
    await cluster.serve(0, backend="DRA")
    await cluster.add_pool("next", backend="DRA")
    pod = await cluster.run_pod("p")
    await cluster.assign("next", 0)
    await cluster.finish(pod)
    assert "GPU 0000:1a:00.0 of n1 is in two pools" in seen(cluster)


@pytest.mark.parametrize(("old", "new"), [("DRA", "HAMi"), ("HAMi", "DevicePlugin"), ("DevicePlugin", "DRA")])
async def test_a_second_backend_beside_a_pod_of_the_first(cluster, monkeypatch, old, new):
    monkeypatch.setattr(Holding, "take_node", nothing)
    await cluster.serve(0, backend=old)
    await cluster.add_pool("next", backend=new)
    pod = await cluster.run_pod("p")
    await cluster.assign(None, 0)
    await cluster.assign("next", 1)
    await cluster.finish(pod)
    assert "n1 offers or runs more than one backend" in seen(cluster)


async def test_a_used_that_counts_a_dra_pod_like_any_other(cluster, monkeypatch):
    monkeypatch.setattr(backends, "summed_requests", backends.pool_requests)
    await cluster.serve(0, 1, backend="DRA")
    await cluster.run_pod("p", initContainers=[container({cluster.resource("p"): "1"}, "init")])
    assert "its hardware and Pods give {'total': 2, 'used': 2, 'available': 0}" in seen(cluster)


async def test_a_cordoned_gpu_that_stays_in_its_slice(cluster, monkeypatch):
    monkeypatch.setattr(units.Unit, "offered", True)
    await cluster.serve(0, backend="DRA", slices=2)
    await cluster.mark_device(0, annotations={names.CORDONED: "true"})
    assert "means {}, but its ResourceSlices have {'cluster.gpu.deckhouse.io/p': 2}" in seen(cluster)


async def test_a_slice_that_names_another_product(cluster, monkeypatch):
    monkeypatch.setattr(
        engine,
        "units_of",
        lambda node, served: units.units_of(node, [s._replace(product="T4") for s in served]),
    )
    await cluster.serve(0, backend="DRA")
    assert "with an untrue product" in seen(cluster)


async def test_a_class_that_selects_nothing(cluster, monkeypatch):
    monkeypatch.setattr(device_class.dra, "POOL_UID_ATTRIBUTE", "pool")
    await cluster.serve(0, backend="DRA")
    await cluster.run_pod("p")
    assert "waits, though a node has 1 of cluster.gpu.deckhouse.io/p free" in seen(cluster)


async def test_a_claim_that_is_refused_without_cause(cluster, monkeypatch):
    async def refuse(*_):
        raise claims.ClaimRefused("not today")

    monkeypatch.setattr(claims.Claims, "prepare", refuse)
    await cluster.serve(0, backend="DRA")
    await cluster.run_pod("p")
    assert "cannot start: not today" in seen(cluster)


@pytest.mark.parametrize(
    ("variable", "value", "expected"),
    [
        ("CUDA_DEVICE_MEMORY_LIMIT_0", "40780m", "MEMORY_LIMIT 40780m, and its share of the card is 40779"),
        ("CUDA_DEVICE_SM_LIMIT_0", "0", "SM_LIMIT 0, and its share of the card is 50"),
        ("CUDA_DEVICE_MEMORY_SHARED_CACHE", "/tmp/cache", "runs without HAMi-core"),
    ],
)
async def test_a_hami_container_that_is_not_held_to_its_share(
    cluster, monkeypatch, variable, value, expected
):
    variables = contract.variables
    monkeypatch.setattr(contract, "variables", lambda slices: variables(slices) | {variable: value})
    await cluster.serve(0, backend="HAMi", slices=2)
    await cluster.finish(await cluster.run_pod("p"))
    assert expected in seen(cluster)


async def test_hami_files_that_are_removed_under_a_running_container(cluster, monkeypatch):
    async def sweep_all(self, _):
        await self._files.remove(await self._files.caches())
        return ()

    monkeypatch.setattr(Sweeper, "_sweep", sweep_all)
    await cluster.serve(0, backend="HAMi", slices=2)
    await cluster.run_pod("p")
    await cluster.settle()
    assert "its files for HAMi-core are gone" in seen(cluster)


def test_a_claim_that_is_prepared_on_a_faulted_gpu(run, monkeypatch):
    monkeypatch.setattr(units.Unit, "offered", True)
    monkeypatch.setattr(units.Unit, "sound", True)
    report = run("""
fleet: [{model: L4, gpusPerNode: 1}]
pools: [{name: p, gpus: 1, backend: DRA}]
workloads: [{pool: p, start: 20}]
faults: [{kind: xid, at: 10}]
""")
    assert "which had been faulted for 10." in "\n".join(report.violations)
