"""Which Pods a device names, and for how long."""

import pynvml
import pytest

from agent.engines.injection import EnvironmentInjector
from gpuplane.api import names
from tests.support.cluster import message


async def test_the_device_shows_which_fault_since_when_and_who_holds_it(cluster):
    node = await cluster.serve(0, slices=3)
    first, second = await cluster.run_pod("p"), await cluster.run_pod("p")
    now = cluster.client.clock.timestamp()
    node.machine.raise_xid(node.machine.gpus[0], 74)
    await cluster.settle()
    status = cluster.device(0).status
    assert [(fault.xid, fault.since) for fault in status.faults] == [(74, now)]
    assert status.holders == (first.metadata.key, second.metadata.key)
    assert all(part in message(cluster.device(0), "Healthy") for part in ("XID 74", now, first.metadata.key))
    await cluster.finish(first)
    await cluster.settle()
    assert cluster.device(0).status.holders == (second.metadata.key,)
    assert (await cluster.refresh(second)).status.phase == "Running"


async def test_a_cordoned_gpu_names_its_pods_until_they_have_gone(cluster):
    await cluster.serve(0, 1)
    pods = [await cluster.run_pod("p"), await cluster.run_pod("p")]
    assert cluster.device(0).status.holders is None
    await cluster.mark_device(0, annotations={names.CORDONED: "true"})
    [holder] = cluster.device(0).status.holders
    await cluster.finish(next(pod for pod in pods if pod.metadata.key == holder))
    await cluster.settle()
    assert cluster.device(0).status.holders is None


@pytest.mark.parametrize("gone", ["the card", "the driver"])
async def test_a_gpu_that_the_driver_no_longer_shows_keeps_its_fault_and_its_pods(cluster, gone):
    node = await cluster.serve(0)
    pod = await cluster.run_pod("p")
    node.machine.lose(node.machine.gpus[0])
    if gone == "the card":
        del node.machine.gpus[0]
    else:
        node.machine.driver_error = pynvml.NVML_ERROR_DRIVER_NOT_LOADED
    await cluster.settle()
    await cluster.restart_agent(node)
    status = cluster.device(0).status
    assert ([fault.xid for fault in status.faults], status.holders) == ([79], (pod.metadata.key,))


@pytest.mark.parametrize("change", ["unassigned", "ignored"])
async def test_a_gpu_that_has_left_names_its_pods_until_they_end_and_then_loses_its_injection(
    cluster, change
):
    class Recorder(EnvironmentInjector):
        async def prepare(self, layouts, driver_version, by_cdi=()):
            self.kept = list(layouts)
            return {}

    node, injector = await cluster.serve(0), Recorder()
    pod = await cluster.run_pod("p")
    await cluster.stop(node.agent)
    if change == "ignored":
        await cluster.mark_device(0, labels={names.IGNORE_LABEL: "true"})
    else:
        await cluster.assign(None, 0)
    cluster.world.start_agent(node, injector=injector)
    await cluster.settle()
    assert (cluster.device(0).status.holders, injector.kept) == (
        (pod.metadata.key,),
        [node.machine.gpus[0].uuid],
    )
    await cluster.finish(pod)
    await cluster.settle()
    assert (cluster.device(0).status.holders, bool(injector.kept)) == (None, change == "ignored")
