import asyncio
from contextlib import ExitStack, contextmanager

import pytest

from gpuplane.clock import Clock
from gpuplane.kube.client import Client
from simulator.live.binaries import Unavailable
from simulator.live.control_plane import WITHOUT_CONTROLLERS, control_plane
from testbed.waiting import install_crds


@contextmanager
def bare_plane():
    """A real API server with the CRDs, and no controller. Skips where it cannot be fetched."""
    with ExitStack() as stack:
        try:
            plane = stack.enter_context(control_plane(flags=WITHOUT_CONTROLLERS))
        except Unavailable as error:
            pytest.skip(str(error))

        async def prepare():
            transport = plane.transport()
            await install_crds(Client(transport, clock=Clock()))
            await transport.close()

        asyncio.run(prepare())
        yield plane
