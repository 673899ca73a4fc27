"""The checker can fail: each test plants one bug in the code under test, and expects the run to name it."""

import pytest

from agent.configurator import Configurator
from agent.engines import plugin
from agent.hardware.interface import Partition
from agent.hardware.nvml import NvmlHardware
from gpuplane.controllers import usage
from gpuplane.controllers.bootstrap import Bootstrap
from gpuplane.controllers.pool import planner, status
from gpuplane.controllers.pool.membership import Membership

SCENARIO = """
fleet: [{model: H100-80GB, nodes: 2, gpusPerNode: 4}]
pools:
  - {name: cards, namespace: a, gpus: 4}
  - {name: mig, gpus: 4, resource: {unit: MIG, migProfile: 3g.40gb, maxDevicesPerNode: 3}}
workloads:
  - {pool: cards, pods: 4, duration: 60}
  - {pool: mig, pods: 2}
"""


def violations(run):
    report = run(SCENARIO)
    assert report.ok == (not report.violations)
    return "\n".join(report.violations)


def test_the_real_code_passes(run):
    assert violations(run) == ""


def test_a_unit_given_to_two_pods_is_caught_though_both_have_ended(run, monkeypatch):
    allocate = plugin.DevicePlugin.allocate
    monkeypatch.setattr(
        plugin.DevicePlugin, "allocate", lambda self, _: allocate(self, [next(iter(self._units))])
    )
    assert "a unit is held twice: GPU-" in violations(run)


async def test_a_gpu_offered_anew_while_it_is_held_is_caught(cluster, monkeypatch):
    async def never_held(*_, **__):
        pass

    monkeypatch.setattr(Configurator, "_require_free", never_held)
    cluster.check_at_end = False
    await cluster.add_node()
    await cluster.add_pool("old")
    await cluster.add_pool("new")
    await cluster.assign("old", 0)
    pod = await cluster.run_pod("old")
    await cluster.assign("new", 0)
    await cluster.finish(pod)
    [violation] = cluster.world.checker.violations()
    assert "GPU 0000:1a:00.0 of n1 is in two pools" in violation


def test_a_gpu_offered_under_two_names_is_caught(run, monkeypatch):
    async def offer_twice(self):
        servings = [serving for _, serving in self._served.values()]
        for engine in self._engines.values():
            await engine.offer(
                [*servings, *(s._replace(resource_name="gpu.deckhouse.io/twin") for s in servings)]
            )

    monkeypatch.setattr(Configurator, "_offer", offer_twice)
    assert "is in two pools" in violations(run)


def test_a_wrong_total_is_caught(run, monkeypatch):
    monkeypatch.setattr(status, "units_of", lambda *_: 1)
    assert "pool mig shows {'total': 3, " in violations(run)


def test_a_wrong_used_is_caught(run, monkeypatch):
    monkeypatch.setattr(usage, "_units_in_use", lambda _: {})
    assert "its hardware and Pods give {'total': 6, 'used': 2, 'available': 4}" in violations(run)


def test_mig_that_was_only_claimed_is_caught(run, monkeypatch):
    monkeypatch.setattr(
        NvmlHardware, "partition", lambda _, uuid, __: (Partition(uuid, 0), Partition(uuid, 4))
    )
    assert "is Assigned, but the GPU is not laid out" in violations(run)


def test_an_ignored_limit_is_caught(run, monkeypatch):
    monkeypatch.setattr(planner._Seats, "take", lambda *_: None)
    assert "past its limit" in violations(run)


@pytest.mark.parametrize(
    ("victim", "method", "expected"),
    [(Configurator, "_serve", "is stuck: AwaitingAgent"), (Membership, "_record", "no condition says why")],
)
def test_doing_nothing_is_caught(run, monkeypatch, victim, method, expected):
    async def nothing(*_):
        pass

    monkeypatch.setattr(victim, method, nothing)
    assert expected in violations(run)


@pytest.mark.parametrize(("victim", "method"), [(Configurator, "_serve"), (Bootstrap, "_reconcile")])
def test_a_crash_fails_the_run_even_if_it_is_survived(run, monkeypatch, victim, method):
    async def crash(*_):
        raise KeyError("planted")

    monkeypatch.setattr(victim, method, crash)
    assert "KeyError: 'planted'" in violations(run)


def test_writing_in_a_circle_fails_the_run(run, monkeypatch):
    ticks = iter(range(10**9))
    monkeypatch.setattr(status, "units_of", lambda *_: next(ticks))
    assert "does not settle" in violations(run)
