import asyncio
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuplane.kube.errors import api_error
from gpuplane.kube.queue import WorkQueue
from gpuplane.tasks import TaskScope
from simulator.loop import run_virtually


def now():
    return asyncio.get_running_loop().time()


async def attempts(script, outcomes=()):
    """The virtual times at which one key is worked on, over ten minutes."""
    times, outcomes = [], list(outcomes)

    async def reconcile(_):
        times.append(round(now(), 3))
        if outcomes and (outcome := outcomes.pop(0)):
            raise outcome

    queue = WorkQueue("test", reconcile)
    async with TaskScope() as scope:
        scope.spawn(queue.run(2))
        for at, after in script:
            asyncio.get_running_loop().call_at(at, lambda after=after: queue.add("key", after=after))
        await asyncio.sleep(600)
    return times


async def test_delayed_additions_merge_into_the_earliest():
    assert await attempts([(0, 5), (1, 9), (2, 1), (20, 5), (21, 0)]) == [3, 21]


async def test_failures_back_off_up_to_a_limit_and_success_resets_that():
    busy = api_error(500, "InternalError", "busy")
    times = await attempts([(0, 0), (300, 0)], [*[busy] * 10, None, busy])
    gaps = [later - earlier for earlier, later in pairwise(times)]
    assert gaps[:10] == pytest.approx([0.1, 0.2, 0.4, 0.8, 1.6, 3.2, 6.4, 12.8, 20, 20])
    assert times[11:] == [300, 300.1]


async def test_a_refusal_that_cannot_change_is_not_retried(caplog):
    assert await attempts([(0, 0)], [api_error(422, "Invalid", "bad")]) == [0]
    assert "not retried" in caplog.text


async def test_a_bug_in_a_reconciler_is_logged_and_retried(caplog):
    assert await attempts([(0, 0)], [KeyError("bug")]) == [0, 0.1]
    assert "KeyError" in caplog.text


@given(
    st.lists(
        st.tuples(st.integers(0, 3), st.sampled_from([0, 0.5, 1]), st.sampled_from([0, 0.7])), max_size=30
    ),
    st.integers(1, 3),
)
def test_no_addition_is_lost_and_no_key_or_worker_is_doubled(script, workers):
    active, owed, runs = [], set(), []

    async def reconcile(key):
        active.append(key)
        runs.append(list(active))
        owed.discard(key)
        await asyncio.sleep(1)
        active.remove(key)

    async def main():
        queue = WorkQueue("test", reconcile)
        async with TaskScope() as scope:
            scope.spawn(queue.run(workers))
            for key, pause, after in script:
                owed.add(key)
                queue.add(key, after=after)
                await asyncio.sleep(pause)
            await asyncio.sleep(60)

    run_virtually(main())
    assert not owed and len(runs) <= len(script)
    assert all(len(set(together)) == len(together) <= workers for together in runs)
