import asyncio
import inspect

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuplane.tasks import forever, run_together
from simulator.loop import Deadlock, run_virtually


async def test_timers_fire_by_time_and_then_in_the_order_set():
    loop, fired = asyncio.get_running_loop(), []
    for name, delay in (("late", 3600), ("first", 5), ("second", 5), ("cancelled", 1)):
        handle = loop.call_later(delay, lambda name=name: fired.append((name, loop.time())))
    handle.cancel()
    loop.call_at(-1, fired.append, "overdue")
    await asyncio.sleep(7200)
    assert fired == ["overdue", ("first", 5), ("second", 5), ("late", 3600)]


@given(st.lists(st.lists(st.integers(0, 80).map(lambda n: n / 4), max_size=4), max_size=6))
def test_near_and_distant_timers_all_fire_on_time(sleepers):
    async def sleep_through(pauses):
        loop, due = asyncio.get_running_loop(), 0
        for pause in pauses:
            await asyncio.sleep(pause)
            due += pause
            assert loop.time() == due

    run_virtually(run_together(*map(sleep_through, sleepers)))


async def test_a_timer_set_later_does_not_overtake_one_that_is_due_with_it():
    loop, fired = asyncio.get_running_loop(), []
    loop.call_at(5, fired.append, "first")
    await asyncio.sleep(2)
    loop.call_at(5, fired.append, "second")
    await asyncio.sleep(10)
    assert fired == ["first", "second"]


async def test_a_blocking_call_gives_its_result_or_its_error():
    assert await asyncio.to_thread(divmod, 7, 2) == (3, 1)
    with pytest.raises(ZeroDivisionError):
        await asyncio.to_thread(divmod, 7, 0)


def test_waiting_for_nothing_is_a_deadlock_and_not_a_hang():
    main = forever()
    with pytest.raises(Deadlock):
        run_virtually(main)
    assert inspect.getcoroutinestate(main) == inspect.CORO_CLOSED
