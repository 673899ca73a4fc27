"""One pair of guests serves every test here, since it takes a minute to bring up."""

import asyncio

import pytest

from simulator.live.binaries import Unavailable
from testbed.guests import san
from testbed.guests.pair import guest_pair
from testbed.storage import programs


@pytest.fixture(scope="session")
def started_pair():
    try:
        with guest_pair([programs.root()]) as pair:
            asyncio.run(san.start(pair))
            yield pair
    except Unavailable as reason:
        pytest.skip(str(reason))


@pytest.fixture
def pair(started_pair):
    """Both guests run and have joined the group: one that an earlier test ended is started again."""

    async def revive():
        await asyncio.gather(*[san.restart(guest) for guest in started_pair if await guest.ending()])

    asyncio.run(revive())
    return started_pair
