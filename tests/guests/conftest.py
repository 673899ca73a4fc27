"""One pair of guests, and one set of drivers in them, serve every test here: they take minutes to start."""

import asyncio
from contextlib import asynccontextmanager

import pytest

from simulator.live.binaries import Unavailable
from testbed.guests import kernel, san
from testbed.guests.cluster import Cluster
from tests.support.opener import Opener


def pytest_collection_modifyitems(items):
    """Drivers would disturb a test of the LUN alone, so those come first. Those that end a guest are last."""
    places = [place for place, item in enumerate(items) if item.get_closest_marker("guest")]
    ordered = sorted(
        (items[place] for place in places),
        key=lambda item: ("csi" in item.fixturenames, item.path.name == "test_fencing.py"),
    )
    for place, item in zip(places, ordered, strict=True):
        items[place] = item


@pytest.fixture(scope="session")
def started_pair():
    try:
        with san.ready_pair() as pair:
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


@pytest.fixture(scope="session")
def session_cluster(started_pair):
    cluster = Cluster(started_pair)
    yield cluster
    asyncio.run(cluster.stop())


@pytest.fixture
def csi(pair, session_cluster):
    """The drivers run. Afterwards all volumes are closed and deleted, and no export may be left."""

    @asynccontextmanager
    async def opened():
        cluster = session_cluster
        earlier = {driver: len(driver.said()) for driver in cluster.drivers}
        try:
            await cluster.start()
            try:
                yield cluster
            finally:
                await cluster.delete_everything()
        finally:
            said = {driver: driver.said()[start:] for driver, start in earlier.items()}
            for driver, text in said.items():
                print(f"--- {driver.log.name}\n{text}")
        assert not any("Traceback" in text for text in said.values())
        for guest in pair:
            assert await guest.ending() or await kernel.leftovers(guest) == []

    return Opener(opened)
