"""Tenants and the administrator in an outage."""

import asyncio

import pytest

from fakes.apiserver.admission import User
from gpuplane.api.core import POD
from gpuplane.kube.client import Client
from gpuplane.kube.errors import ApiError, Unreachable
from simulator.actors import PARALLEL, Actors
from simulator.retries import on_schedule

POOL = "fleet: [{model: L4, gpusPerNode: 4}]\npools: [{name: p, namespace: a, gpus: 2}]\n"


class Flaky:
    """`trouble(request, tries)` gives an error, or None. With `landing`, the request takes effect first."""

    def __init__(self, cluster, trouble, landing=False):
        self.link = cluster.world.server.connect(User("tenant"))
        self.client = Client(self, clock=cluster.world.clock)
        self.trouble, self.landing, self.tries = trouble, landing, {}

    async def send(self, request):
        key = request.verb, request.kind.plural, request.name
        self.tries[key] = self.tries.get(key, 0) + 1
        error = self.trouble(request, self.tries[key])
        answer = await self.link.send(request) if self.landing or not error else None
        if error:
            raise error
        return answer


@pytest.mark.parametrize("landing", [False, True])
@pytest.mark.parametrize(
    "error", [Unreachable("no answer"), ApiError(500, "InternalError", "webhook"), ApiError(429, "Busy", "")]
)
async def test_everything_is_done_once_although_its_first_try_fails(cluster, plan_of, error, landing):
    plan = plan_of(POOL + "workloads: [{pool: p, pods: 2}]")
    # The client itself repeats a throttled request, which a real server has never acted on.
    failing, landing = (6, False) if error.code == 429 else (1, landing)
    flaky = Flaky(cluster, lambda _, tries: error if tries <= failing else None, landing)
    actors = Actors(flaky.client, plan)
    await actors.create_pools()
    await cluster.add_node("node-00000", "L4")
    await actors.assign_gpus()
    await cluster.settle()
    await actors.submit_pods()
    await cluster.settle()
    assert [pod.status.phase for pod in await cluster.client.list(POD)] == ["Running"] * 2
    assert (actors.pods_created, actors.denied_pods, actors.denied_assignments) == (2, {}, {})


async def test_stuck_pods_do_not_delay_the_others_and_wait_from_their_first_try(cluster, plan_of):
    plan = plan_of(POOL + f"workloads: [{{pool: p, pods: {3 * PARALLEL}, interval: 0.25}}]")
    clock = asyncio.get_running_loop().time
    await Actors(cluster.client, plan).create_pools()
    began = clock()
    actors = Actors(Flaky(cluster, lambda *_: Unreachable("") if clock() < began + 30 else None).client, plan)
    await actors.submit_pods()
    assert actors.pods_created == len(plan.pods) and clock() > began + 30
    assert [actors.first_tries[f"a/{pod.name}"] - began for pod in plan.pods] == pytest.approx(
        [pod.start for pod in plan.pods]
    )


@pytest.mark.parametrize(
    ("faults", "lasts_it_out"), [("", False), ("faults: [{kind: webhookOutage, for: 1h}]", True)]
)
async def test_they_give_up_on_an_outage_that_no_fault_explains(cluster, plan_of, faults, lasts_it_out):
    clock = asyncio.get_running_loop().time
    flaky = Flaky(cluster, lambda *_: Unreachable("down") if clock() < 600 else None)
    actors = Actors(flaky.client, plan_of(POOL + faults))
    outcome = await asyncio.gather(actors.create_pools(), return_exceptions=True)
    assert isinstance(outcome[0], Unreachable) != lasts_it_out


async def test_a_burst_goes_out_a_few_at_a_time_and_in_order():
    clock, started = asyncio.get_running_loop().time, []

    async def act(item):
        started.append((round(clock(), 3), item))
        await asyncio.sleep(0.1)

    await on_schedule([(0, item) for item in "abcde"], act, at_once=2)
    assert started == [(0, "a"), (0, "b"), (0.1, "c"), (0.1, "d"), (0.2, "e")] and clock() > 0.29
