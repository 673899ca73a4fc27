import asyncio

import pytest

from gpuplane.tasks import TaskScope, forever, run_together


async def note_cancellation(stopped, name):
    try:
        await forever()
    finally:
        await asyncio.sleep(1)
        stopped.append(name)


async def fail_soon():
    await asyncio.sleep(1)
    raise KeyError("first")


async def test_leaving_a_scope_stops_its_tasks_in_order_and_waits_for_them():
    stopped = []
    async with TaskScope() as scope:
        for name in range(50):
            scope.spawn(note_cancellation(stopped, name))
        await asyncio.sleep(0)
    assert stopped == list(range(50))


async def test_a_failure_stops_the_rest_and_is_raised_as_itself():
    stopped = []
    with pytest.raises(KeyError, match="first"):
        await run_together(note_cancellation(stopped, "other"), fail_soon())
    assert stopped == ["other"]
    assert asyncio.current_task().cancelling() == 0


async def test_a_timeout_around_a_scope_still_times_out():
    stopped = []
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(5):
            await run_together(note_cancellation(stopped, "inner"))
    assert stopped == ["inner"]
