"""A GPU that hangs a call, on real threads."""

import threading

import pytest

from agent.hardware.bounded import MOST_HUNG_CALLS, BoundedHardware
from agent.hardware.nvml import NvmlHardware
from agent.obstacle import Obstacle
from fakes.nvml.library import FakeNvml
from fakes.nvml.machine import Machine
from fakes.nvml.models import MODELS
from testbed.waiting import eventually

pytestmark = pytest.mark.sockets


class Hanging(FakeNvml):
    """Each call on one of the `hung` GPUs waits for `cured`."""

    def __init__(self, machine):
        super().__init__(machine)
        self.hung, self.cured = [], threading.Event()
        self.stuck_threads = set()

    def _enter(self, gpu=None):
        if gpu in self.hung:
            self.stuck_threads.add(threading.current_thread())
            self.cured.wait()
        super()._enter(gpu)


@pytest.fixture
def node():
    machine = Machine("n1", MODELS["H100-80GB"], 4)
    nvml = Hanging(machine)
    hardware = NvmlHardware(nvml, machine)
    hardware.survey()
    # A call that does not hang must meet this limit too, on a busy machine.
    yield machine, nvml, hardware, BoundedHardware(hardware, call_seconds=4)
    nvml.cured.set()
    hardware.close()


def reasons(survey):
    return [gpu.fault and gpu.fault.reason for gpu in survey.gpus]


@pytest.mark.parametrize("during", ["a survey", "a change"])
async def test_the_other_gpus_go_on_and_it_returns_with_its_call(node, during):
    machine, nvml, hardware, bounded = node
    events = []
    hardware.listen(events.append)
    await bounded.survey("", ())
    nvml.hung = [machine.gpus[1]]
    try:
        if during == "a change":
            with pytest.raises(Obstacle, match="has not returned"):
                await bounded.partition(machine.gpus[1].uuid, "7g.80gb")
        assert reasons(await bounded.survey("", ())) == [None, "NotResponding", None, None]
        assert len(await bounded.partition(machine.gpus[2].uuid, "1g.10gb")) == 7
        machine.raise_xid(machine.gpus[3], 119)
        await eventually(lambda: any(event.xid == 119 for event in events))
        assert (await bounded.close()).reason == "NotResponding" and machine.clients
    finally:
        nvml.cured.set()

    async def closes():
        return await bounded.close() is None

    await eventually(closes)
    assert reasons(await bounded.survey("", ())) == [None] * 4


async def test_a_gpu_that_hangs_as_it_fails_is_heard_and_so_is_the_next(node):
    machine, nvml, hardware, bounded = node
    events, gpu = [], machine.gpus[1]
    hardware.listen(events.append)
    await bounded.survey("", ())
    await bounded.partition(gpu.uuid, "3g.40gb")
    nvml.hung = [gpu]
    machine.raise_xid(gpu, 119, gpu.instances[1])
    machine.raise_xid(machine.gpus[3], 74)
    await eventually(
        lambda: [(e.xid, e.instance and e.instance.start) for e in events] == [(119, 4), (74, None)]
    )


async def test_when_all_hang_it_is_the_driver_and_no_more_threads_are_spent(node):
    machine, nvml, _, bounded = node
    nvml.hung = machine.gpus
    try:
        assert (await bounded.survey("", ())).driver_problem.reason == "NotResponding"
        for _ in range(10):
            assert (await bounded.survey("", ())).driver_problem
        assert len(nvml.stuck_threads) == MOST_HUNG_CALLS
    finally:
        nvml.cured.set()


async def test_an_error_that_nobody_foresaw_fails_one_gpu(node, caplog):
    machine, nvml, _, bounded = node
    ask = nvml.nvmlDeviceGetMigMode
    nvml.nvmlDeviceGetMigMode = lambda gpu: 1 / 0 if nvml._gpu(gpu) is machine.gpus[0] else ask(gpu)
    assert reasons(await bounded.survey("", ())) == ["AgentError", None, None, None]
    with pytest.raises(Obstacle, match="ZeroDivisionError"):
        await bounded.partition(machine.gpus[0].uuid, "7g.80gb")
