import os
from contextlib import asynccontextmanager

import pytest

from agent.storage.host import Host
from agent.storage.lun.opening import open_file
from simulator.live.binaries import Unavailable
from testbed.storage import programs as debian_programs
from testbed.storage.scratch import scratch_folder
from tests.support.opener import Opener

CAPACITY = 8 * 2**30


@pytest.fixture(scope="session")
def programs():
    """The folder of the real storage programs."""
    if os.geteuid() != 0 or not os.access("/dev/loop-control", os.W_OK):
        pytest.skip("needs root and loop devices")
    try:
        return debian_programs.folder()
    except Unavailable as reason:
        pytest.skip(str(reason))


@pytest.fixture
def host(programs):
    return Host(programs=[programs])


@pytest.fixture
def lun_file(programs):
    """Not made yet. Processes, mounts and loop devices that refer to its folder are removed afterwards."""
    with scratch_folder() as folder:
        yield folder / "lun"


@pytest.fixture
def open_lun(host, lun_file):
    """Each name is another host on the same LUN; the same name again is a restarted driver."""

    def open_as(name="node-a", *, capacity=CAPACITY):
        return open_file(host, lun_file, state=lun_file.parent / name, capacity=capacity)

    return open_as


@pytest.fixture
def lun(open_lun):
    @asynccontextmanager
    async def opened():
        yield await open_lun()

    return Opener(opened)
