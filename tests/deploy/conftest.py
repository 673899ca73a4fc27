import pytest

from simulator.live.binaries import kubernetes_binaries
from simulator.live.control_plane import WITHOUT_CONTROLLERS, control_plane
from tests.deploy.chart import Helm, or_skip


@pytest.fixture(scope="session")
def helm(tmp_path_factory):
    return Helm(or_skip(kubernetes_binaries), tmp_path_factory.mktemp("helm"))


@pytest.fixture(scope="module")
def plane():
    # As Kubernetes 1.34 comes. tests/e2e has the gate on.
    with control_plane(binaries=or_skip(kubernetes_binaries), flags=WITHOUT_CONTROLLERS, dra=False) as plane:
        yield plane
