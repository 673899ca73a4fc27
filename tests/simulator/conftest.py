import pytest

from simulator.run import run_plan
from simulator.scenario.document import Document
from simulator.scenario.plan import make_plan


@pytest.fixture
def write(tmp_path):
    def write(content, name="scenario.yaml"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return write


@pytest.fixture
def plan_of(write):
    return lambda content, seed=None: make_plan(Document(write(content)), seed)


@pytest.fixture
def run(plan_of):
    return lambda content, seed=None: run_plan(plan_of(content, seed))


@pytest.fixture(scope="session")
def recorded(tmp_path_factory):
    """A run with its history, for a module's tests to share."""

    def recorded(content):
        file = tmp_path_factory.mktemp("recorded") / "scenario.yaml"
        file.write_text(content)
        return run_plan(make_plan(Document(file)), history=True)

    return recorded
