import os

import pytest

from simulator.live.binaries import Unavailable
from testbed.criu import program
from tests.checkpoint.lab import Lab


@pytest.fixture(scope="session")
def criu():
    """The real program."""
    if os.geteuid() != 0:
        pytest.skip("needs root")
    try:
        return program()
    except Unavailable as reason:
        pytest.skip(str(reason))


@pytest.fixture
def rig(criu, tmp_path):
    """Whatever is started meanwhile is killed at the end."""
    with Lab(tmp_path, criu) as lab:
        yield lab
