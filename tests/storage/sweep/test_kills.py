"""Kills the drivers at the steps of each operation. `make sweep-storage` takes every step in turn."""

import asyncio
import itertools
import os
import random

import pytest

from testbed.storage.drivers import launcher as new_launcher
from tests.storage.sweep.stories import STORIES
from tests.storage.sweep.world import play

pytestmark = pytest.mark.storage

WHOLE = bool(os.environ.get("GPUPLANE_SWEEP"))
STORY_SECONDS = 300


@pytest.fixture(scope="module")
def launcher(programs):
    with new_launcher(programs) as started:
        yield started


@pytest.mark.parametrize("name", STORIES)
def test_after_a_kill_a_retry_finishes_nothing_leaks_and_flushed_data_is_intact(name, launcher, host):
    async def play_in_time(choose):
        async with asyncio.timeout(STORY_SECONDS):
            return await play(STORIES[name], choose, launcher, host)

    def tell(choose):
        return asyncio.run(play_in_time(choose))

    if not WHOLE:
        # Operations have from 2 to 60 points, and a driver that has fewer than its number is not killed.
        assert tell(lambda victim: round(40 ** random.Random(f"{name} {victim}").random())).kills
        return
    # In round n, each driver dies at its nth point of each operation, until none has that many.
    total = 0
    for number in itertools.count(1):
        kills = tell(lambda _, number=number: number).kills
        if not kills:
            break
        total += len(kills)
    print(f"SWEPT {name}: {total} kills in {number - 1} rounds")
    assert total
