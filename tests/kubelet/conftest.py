"""A test that takes `node` runs three times: on the fake kubelet, on its gRPC front, and on a real one."""

from contextlib import ExitStack

import pytest

from simulator.live.binaries import Unavailable
from testbed.node.node import real_node
from tests.kubelet import sides
from tests.support.opener import Opener

SIDES = [
    "fake",
    pytest.param("grpc", marks=pytest.mark.sockets),
    pytest.param("real", marks=pytest.mark.kubelet),
]


@pytest.fixture(scope="module")
def module_node():
    """A ready node of a whole control plane. Each module has its own, because each installs gpuplane."""
    with ExitStack() as stack:
        try:
            node = stack.enter_context(real_node())
        except Unavailable as error:
            pytest.skip(str(error))
        yield node


@pytest.fixture
def real(module_node):
    """The test runs in the node's network, and the end of the kubelet's log is shown if it fails."""
    module_node.check()
    with module_node.sandbox.network():
        yield module_node
    print(*module_node.complaints(), sep="\n")
    module_node.check()


@pytest.fixture(params=SIDES)
def node(request):
    if request.param == "real":
        real = request.getfixturevalue("real")
        return Opener(lambda: sides.RealSide.running(real))
    return Opener({"fake": sides.FakeSide, "grpc": sides.GrpcSide}[request.param].running)
