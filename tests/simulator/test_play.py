"""How a real-time run ends when the cluster lets it down. On virtual time, so that a stall costs nothing."""

import asyncio

import pytest
from rich.console import Console

from fakes.apiserver.admission import User
from gpuplane.api.core import NAMESPACE, NODE, POD
from gpuplane.kube.client import Client
from gpuplane.kube.errors import ApiError
from gpuplane.tasks import TaskScope
from simulator.actors import Actors
from simulator.live.commands import bring_up, run_on_cluster
from simulator.live.nodes import FakeNodes
from simulator.live.play import Play, Unsettled
from simulator.live.share import Shard
from simulator.live.workspace import BadFolder, workspace
from simulator.scenario.source import ScenarioError

SCENARIO = """
fleet: [{model: L4, nodes: 2, gpusPerNode: 2}]
pools: [{name: p, namespace: a, gpus: 2}]
workloads: [{pool: p, duration: 10m}, {pool: p}]
"""


async def play(cluster, plan, meanwhile):
    link = cluster.world.server.connect(User("guest"))
    client = Client(link, clock=cluster.world.clock)
    await client.create(NAMESPACE, NAMESPACE.manifest("kube-node-lease"))
    run = Play(client, plan, Actors(client, plan), FakeNodes(client), selector="", whole_pools={"p"})
    try:
        async with TaskScope() as scope:
            await run.set_up(scope, lambda _: None)
            scope.spawn(meanwhile(link))
            await run.run_pods()
        return await run.report([])
    finally:
        for pod in await cluster.world.admin.list(POD):
            await cluster.world.admin.delete(POD, pod.metadata.name, pod.metadata.namespace, now=True)
        for node in await cluster.world.admin.list(NODE):
            await cluster.world.admin.delete(NODE, node.metadata.name)


async def test_left_alone_it_ends_well(cluster, plan_of):
    report = await play(cluster, plan_of(SCENARIO), lambda _: asyncio.sleep(0))
    assert (report.ok, report.pods.succeeded, report.pods.running) == (True, 1, 1)


async def test_a_node_that_someone_deletes_is_a_violation(cluster, plan_of):
    with pytest.raises(Unsettled, match="the Node node-00001 is gone"):
        await play(cluster, plan_of(SCENARIO), lambda _: cluster.world.admin.delete(NODE, "node-00001"))


async def test_a_cluster_that_goes_away_ends_the_wait_for_pods(cluster, plan_of):
    async def cut_off(link):
        await asyncio.sleep(60)
        link.disconnect()

    with pytest.raises(Unsettled, match="past their duration"):
        await play(cluster, plan_of(SCENARIO), cut_off)


async def test_a_cluster_with_no_controller_is_named_as_the_cause(cluster, plan_of):
    cluster.world.controllers["controller-0"].cancel()
    with pytest.raises(Unsettled, match="0 of 4 GPUs have a GPUDevice; check that"):
        await play(cluster, plan_of(SCENARIO), None)
    cluster.world.start_controller("controller-1")


async def test_missing_rights_are_no_denial(cluster, plan_of):
    link = cluster.world.server.connect(User("guest"))
    link.fail_next(
        ApiError(403, "Forbidden", 'pods is forbidden: User "guest" cannot create resource "pods"')
    )
    with pytest.raises(ApiError, match="cannot create"):
        await Actors(Client(link, clock=cluster.world.clock), plan_of(SCENARIO)).submit_pods()


@pytest.mark.parametrize(("clusters", "stays"), [("", False), (", {name: production}", True)])
def test_a_kubeconfig_is_removed_only_while_it_holds_nothing_of_the_users(tmp_path, clusters, stays):
    with workspace(tmp_path) as folder:
        folder.kubeconfig.write_text(
            f"clusters: [{{name: gpuplane-sim}}{clusters}]\nusers: [{{name: admin}}]"
        )
    assert folder.kubeconfig.exists() == stays
    if stays:
        with pytest.raises(BadFolder, match="move it"), workspace(tmp_path):
            pass


def test_what_has_no_effect_in_real_time_is_refused_before_anything_starts(plan_of, tmp_path):
    faulty, absent = plan_of(SCENARIO + "faults: [{kind: leaderCrash}]"), tmp_path / "absent"
    with pytest.raises(ScenarioError, match=r"yaml:5:9: faults: .* not with --kubeconfig"):
        run_on_cluster(faulty, absent, Shard(), Console())
    with pytest.raises(ScenarioError, match=r"yaml:5:9: faults: .* not with `sim up`"):
        bring_up(faulty, absent, Console())
    with pytest.raises(ScenarioError, match=r"yaml:5:9: expect: .* gives no verdict"):
        bring_up(plan_of(SCENARIO + "expect: {converge: 1m}"), absent, Console())
    assert not absent.exists()
