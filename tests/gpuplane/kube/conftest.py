import random

import pytest

from fakes.apiserver.admission import User
from fakes.apiserver.server import ApiServer
from gpuplane.clock import Clock
from gpuplane.kube.client import Client


@pytest.fixture
def server():
    return ApiServer(clock=Clock(), rng=random.Random(1))


@pytest.fixture
def connect(server):
    """Makes a client, and returns it with its transport, on which faults are set."""

    def connect():
        transport = server.connect(User("test"))
        return Client(transport, clock=Clock(rng=random.Random(1))), transport

    return connect
