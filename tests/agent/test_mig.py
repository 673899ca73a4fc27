"""The adapter's MIG changes, on the fake alone: a lent card's settings are never touched."""

import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agent.hardware.nvml import NvmlHardware
from agent.obstacle import Obstacle
from fakes.nvml.library import FakeNvml
from fakes.nvml.machine import Machine, Process
from fakes.nvml.models import MODELS

H100_PROFILES = ["", *(profile.name for profile in MODELS["H100-80GB"].profiles)]


class Killed(BaseException):
    pass


def agent_on(machine):
    nvml = FakeNvml(machine)
    hardware = NvmlHardware(nvml, machine)
    hardware.survey()
    return hardware, nvml


@pytest.mark.parametrize(
    ("model", "profile"),
    [(name, p) for name, model in MODELS.items() for p in model.profiles],
    ids=lambda v: getattr(v, "name", v),
)
def test_every_profile_fills_its_gpu_and_a_second_pass_changes_nothing(model, profile):
    machine = Machine("n1", MODELS[model], 1)
    [gpu], (hardware, _) = machine.gpus, agent_on(machine)
    partitions = hardware.partition(gpu.uuid, profile.name)
    assert [p.uuid for p in partitions] == [device.uuid for device in gpu.mig_devices()]
    assert len(partitions) == profile.most
    changes = gpu.changes
    assert (hardware.partition(gpu.uuid, profile.name), gpu.changes) == (partitions, changes)


def test_only_the_difference_is_applied_around_a_busy_instance():
    machine = Machine("n1", MODELS["H100-80GB"], 1)
    [gpu], (hardware, _) = machine.gpus, agent_on(machine)
    hardware.partition(gpu.uuid, "2g.20gb")
    busy = gpu.instances[1].computes[0]
    busy.processes.append(Process("job"))
    gpu.instances[0].computes.clear()
    del gpu.instances[2]
    assert [p.start for p in hardware.partition(gpu.uuid, "2g.20gb")] == [0, 2, 4]
    assert busy in gpu.mig_devices()
    with pytest.raises(Obstacle, match="a process is using the GPU"):
        hardware.partition(gpu.uuid, "7g.80gb")
    assert busy in gpu.mig_devices()


@given(
    st.lists(st.tuples(st.sampled_from(H100_PROFILES), st.integers(0, 200)), max_size=4),
    st.sampled_from(H100_PROFILES),
)
def test_an_agent_killed_between_any_two_calls_is_finished_by_the_next(interrupted, last):
    machine = Machine("n1", MODELS["H100-80GB"], 1)
    [gpu] = machine.gpus
    for profile, calls in interrupted:
        hardware, nvml = agent_on(machine)
        nvml.fail_call(Killed(), after=calls)
        with contextlib.suppress(Killed):
            hardware.partition(gpu.uuid, profile)
    partitions = agent_on(machine)[0].partition(gpu.uuid, last)
    assert gpu.mig_enabled == bool(last)
    assert [i.profile.name for i in gpu.instances] == ([last] * gpu.model.profile(last).most if last else [])
    assert all(machine.find(partition.uuid) for partition in partitions)
