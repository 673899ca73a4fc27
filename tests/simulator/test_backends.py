"""The same Pod, with only a limit on its pool, fares the same under each backend."""

import asyncio
from itertools import product

import pytest

from fakes.kubelet.runtime import RUN_SECONDS
from gpuplane.api import names
from simulator.run import run_plan
from simulator.scenario import catalog
from simulator.scenario.document import Document
from simulator.scenario.fault_format import FaultKind
from simulator.scenario.plan import make_plan
from simulator.scenario.source import ScenarioError
from tests.support.cluster import condition
from tests.support.manifests import container

BACKENDS = ["DevicePlugin", "DRA", "HAMi"]
each_backend = pytest.mark.parametrize("backend", BACKENDS)


def holders(gpu):
    return [process.owner for process in gpu.all_processes()]


@each_backend
@pytest.mark.parametrize(("layout", "total"), [({}, 2), ({"slices": 3}, 6), ({"profile": "3g.40gb"}, 4)])
async def test_a_pool_fills_up_and_a_pod_that_ends_makes_room(cluster, backend, layout, total):
    node = await cluster.serve(0, 1, backend=backend, **layout)
    assert cluster.capacity("p") == (total, 0, total) and cluster.offered("p") == total
    first = await cluster.run_pod("p", total - 1)
    await cluster.run_pod("p", metadata={"annotations": {RUN_SECONDS: "200"}})
    waiting = await cluster.run_pod("p")
    assert (first.status.phase, waiting.status.phase) == ("Running", "Pending")
    assert cluster.capacity("p") == (total, total, 0)
    assert [bool(holders(gpu)) for gpu in node.machine.gpus] == [True, True, False, False]

    await asyncio.sleep(200)
    assert (await cluster.refresh(waiting)).status.phase == "Running"
    await cluster.finish(first)
    assert cluster.capacity("p") == (total, 1, total - 1)


@pytest.mark.parametrize(("backend", "used"), [("DevicePlugin", 2), ("DRA", 3), ("HAMi", 2)])
async def test_only_under_dra_does_an_init_container_add_to_used(cluster, backend, used):
    await cluster.serve(0, 1, 2, backend=backend)
    pod = await cluster.run_pod("p", 2, initContainers=[container({cluster.resource("p"): "1"}, "init")])
    assert pod.status.phase == "Running" and cluster.capacity("p") == (3, used, 3 - used)


@each_backend
async def test_a_faulted_gpu_stays_in_total_and_takes_no_pod_until_it_is_rechecked(cluster, backend):
    node = await cluster.serve(0, 1, backend=backend)
    node.machine.raise_xid(node.machine.gpus[0], 119)
    await cluster.settle()
    assert (
        cluster.states()[:2] == ["Faulted", "Assigned"]
        and condition(cluster.pool("p"), "Degraded")[0] == "True"
    )
    first, second = await cluster.run_pod("p"), await cluster.run_pod("p")
    assert holders(node.machine.gpus[1]) == [first.metadata.key] and second.status.phase == "Pending"
    assert cluster.capacity("p") == (2, 1, 1) and cluster.offered("p") == 1

    await cluster.recheck(0)
    assert holders(node.machine.gpus[0]) == [second.metadata.key] and cluster.capacity("p") == (2, 2, 0)


@each_backend
async def test_a_cordoned_gpu_keeps_its_pod_and_takes_no_other(cluster, backend):
    node = await cluster.serve(0, backend=backend, slices=2)
    first = await cluster.run_pod("p")
    await cluster.mark_device(0, annotations={names.CORDONED: "true"})
    second = await cluster.run_pod("p")
    assert holders(node.machine.gpus[0]) == [first.metadata.key] and not second.spec.node_name
    assert cluster.capacity("p") == (2, 1, 1) and cluster.offered("p") == 0

    await cluster.mark_device(0, annotations={names.CORDONED: None})
    assert holders(node.machine.gpus[0]) == [first.metadata.key, second.metadata.key]


@pytest.mark.parametrize(("old", "new"), list(product(BACKENDS, repeat=2)))
async def test_a_busy_gpu_moves_only_after_its_pod_has_ended_though_agent_and_kubelet_restart(
    cluster, old, new
):
    node = await cluster.serve(0, backend=old)
    gpu, pod = node.machine.gpus[0], await cluster.run_pod("p")
    await cluster.add_pool("next", backend=new, slices=2)
    await cluster.assign("next", 0)
    waiting = await cluster.run_pod("next")
    node.kubelet.stop()
    node.kubelet.start()
    await cluster.restart_agent(node)
    assert holders(gpu) == [pod.metadata.key] and cluster.offered("p") == cluster.offered("next") == 0
    assert cluster.capacity("p") == (0, 1, 0) and cluster.capacity("next") == (2, 0, 2)

    await cluster.finish(pod)
    assert holders(gpu) == [waiting.metadata.key]
    assert cluster.capacity("p") == (0, 0, 0) and cluster.capacity("next") == (2, 1, 1)


@each_backend
async def test_the_scheduler_that_a_pool_names_is_there_and_no_other(cluster, backend):
    await cluster.serve(0, 1, backend=backend, scheduling={"schedulerName": "volcano"})
    assert (await cluster.run_pod("p")).status.phase == "Running"
    assert not (await cluster.run_pod("p", schedulerName="another")).spec.node_name


def test_the_shipped_scenario_runs_its_pods_under_each_backend_and_recovers():
    plan = make_plan(Document(catalog.locate("backends")))
    assert {pool.spec.backend.value for pool in plan.pools} == set(BACKENDS) and not plan.notes
    report = run_plan(plan)
    assert (report.violations, report.ok, report.pods.pending) == ([], True, 0)
    assert all(pool.peak_used for pool in report.pools.values())
    assert all(fault.target != "nothing" for fault in report.faults)


@pytest.mark.parametrize("seed", [1, 2])
def test_every_kind_of_fault_at_once_harms_no_backend_and_replays(seed):
    document = Document(catalog.locate("chaos-backends"))
    assert {entry.kind for entry in document.scenario.faults} == set(FaultKind)
    report = run_plan(make_plan(document, seed))
    assert (report.violations, report.ok) == ([], True)
    assert seed > 1 or run_plan(make_plan(document, seed)).digest == report.digest


def test_a_report_counts_a_dra_pods_containers_together(run, write):
    rest = "image: job, resources: {limits: {cluster.gpu.deckhouse.io/p: 1}}"
    spec = f"{{initContainers: [{{name: a, {rest}}}], containers: [{{name: b, {rest}}}]}}"
    write(f"{{apiVersion: v1, kind: Pod, metadata: {{name: job}}, spec: {spec}}}", "pod.yaml")
    report = run("""
fleet: [{model: L4, gpusPerNode: 2}]
pools: [{name: p, gpus: 2, backend: DRA}]
workloads: [{template: pod.yaml, duration: 1h}]
""")
    assert report.pools["p"].peak_used == 2 and report.pools["p"].utilisation == pytest.approx(1, abs=0.01)


def test_whole_nodes_keeps_a_pool_apart_and_a_note_says_where_it_is_missing(plan_of):
    scenario = """
fleet: [{{model: L4, nodes: 3, gpusPerNode: 2}}]
pools: [{{name: a, gpus: 1}}, {{name: b, gpus: {}, backend: DRA, wholeNodes: {}}}, {{name: c, gpus: 1}}]
"""
    apart = plan_of(scenario.format(3, "true"))
    assert [[int(node[-1]) for node, _ in pool.slots] for pool in apart.pools] == [[0], [1, 1, 2], [0]]
    assert apart.notes == () and "a and b share a node" in plan_of(scenario.format(3, "false")).notes[0]
    with pytest.raises(ScenarioError, match=r"pools\[1\].gpus: needs 5 GPUs on nodes of its own"):
        plan_of(scenario.format(5, "true"))
