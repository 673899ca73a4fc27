"""The fake driver's MIG rules and errors."""

import ctypes

import pynvml
import pytest

from fakes.nvml.library import FakeNvml
from fakes.nvml.machine import GpuEvent, Machine, Process
from fakes.nvml.models import MODELS


def card(model="A100-40GB", *, mig=False):
    machine = Machine("n1", MODELS[model], 1)
    nvml = FakeNvml(machine)
    nvml.nvmlInit()
    handle = nvml.nvmlDeviceGetHandleByIndex(0)
    if mig:
        nvml.nvmlDeviceSetMigMode(handle, pynvml.NVML_DEVICE_MIG_ENABLE)
    return machine, nvml, handle


def place(nvml, handle, profile_id, start, size):
    placement = pynvml.c_nvmlGpuInstancePlacement_t(start, size)
    return nvml.nvmlDeviceCreateGpuInstanceWithPlacement(handle, profile_id, ctypes.pointer(placement))


def test_identity_is_spelled_as_nvml_spells_it():
    _, nvml, handle = card()
    info = nvml.nvmlDeviceGetPciInfo(handle)
    assert (info.pciDeviceId, info.busId) == (0x20B010DE, "00000000:1A:00.0")
    assert nvml.nvmlDeviceGetUUID(handle) == Machine("n1", MODELS["T4"], 1).gpus[0].uuid


def test_no_call_reaches_the_real_library_or_works_before_init():
    nvml = FakeNvml(Machine("n1", MODELS["T4"], 1))
    with pytest.raises(pynvml.NVMLError_Uninitialized):
        nvml.nvmlDeviceGetCount()
    with pytest.raises(AttributeError, match="nvmlDeviceGetFanSpeed"):
        nvml.nvmlDeviceGetFanSpeed(None)


def test_mig_calls_need_a_mig_gpu_with_mig_on():
    _, nvml, handle = card("T4")
    with pytest.raises(pynvml.NVMLError_NotSupported):
        nvml.nvmlDeviceGetMigMode(handle)
    _, nvml, handle = card()
    with pytest.raises(pynvml.NVMLError_NotSupported):
        nvml.nvmlDeviceCreateGpuInstance(handle, 19)


def test_a_profile_is_looked_up_by_enum_and_created_by_id():
    _, nvml, handle = card(mig=True)
    info = nvml.nvmlDeviceGetGpuInstanceProfileInfo(handle, pynvml.NVML_GPU_INSTANCE_PROFILE_1_SLICE_REV2)
    assert (info.id, info.name, info.instanceCount) == (15, "MIG 1g.10gb", 4)
    with pytest.raises(pynvml.NVMLError_NotSupported):
        nvml.nvmlDeviceGetGpuInstanceProfileInfo(handle, pynvml.NVML_GPU_INSTANCE_PROFILE_8_SLICE)
    with pytest.raises(pynvml.NVMLError_InvalidArgument):
        nvml.nvmlDeviceGetGpuInstanceProfileInfo(handle, pynvml.NVML_GPU_INSTANCE_PROFILE_COUNT)
    with pytest.raises(pynvml.NVMLError_InvalidArgument):
        nvml.nvmlDeviceCreateGpuInstance(handle, pynvml.NVML_GPU_INSTANCE_PROFILE_2_SLICE)


@pytest.mark.parametrize(
    ("model", "profile"),
    [(name, p) for name, model in MODELS.items() for p in model.profiles],
    ids=lambda v: getattr(v, "name", v),
)
def test_each_profile_fits_exactly_as_often_as_it_says(model, profile):
    _, nvml, handle = card(model, mig=True)
    for _ in range(profile.most):
        nvml.nvmlDeviceCreateGpuInstance(handle, profile.id)
    with pytest.raises(pynvml.NVMLError_InsufficientResources):
        nvml.nvmlDeviceCreateGpuInstance(handle, profile.id)


def test_placements_may_not_overlap():
    _, nvml, handle = card(mig=True)
    place(nvml, handle, 9, 0, 4)
    with pytest.raises(pynvml.NVMLError_InsufficientResources):
        place(nvml, handle, 19, 3, 1)
    with pytest.raises(pynvml.NVMLError_InvalidArgument):
        place(nvml, handle, 14, 5, 2)


def test_an_instance_is_usable_only_with_a_compute_instance_and_goes_after_it():
    machine, nvml, handle = card(mig=True)
    instance = place(nvml, handle, 14, 2, 2)
    with pytest.raises(pynvml.NVMLError_NotFound):
        nvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, 2)
    compute = nvml.nvmlGpuInstanceCreateComputeInstance(instance, 1)
    device = machine.find(nvml.nvmlDeviceGetUUID(nvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, 2)))
    device.processes.append(Process("job"))
    with pytest.raises(pynvml.NVMLError_InUse):
        nvml.nvmlComputeInstanceDestroy(compute)
    with pytest.raises(pynvml.NVMLError_InUse):
        nvml.nvmlGpuInstanceDestroy(instance)
    device.processes.clear()
    nvml.nvmlComputeInstanceDestroy(compute)
    nvml.nvmlGpuInstanceDestroy(instance)
    assert machine.gpus[0].instances == []


@pytest.mark.parametrize(("model", "ampere"), [("A100-40GB", True), ("H100-80GB", False)])
def test_only_ampere_needs_a_reset_and_keeps_its_mode_across_a_reboot(model, ampere):
    machine, nvml, handle = card(model)
    machine.gpus[0].resettable = False
    assert nvml.nvmlDeviceSetMigMode(handle, 1) == (pynvml.NVML_ERROR_RESET_REQUIRED if ampere else 0)
    assert nvml.nvmlDeviceGetMigMode(handle) == [int(not ampere), 1]
    machine.reboot()
    assert machine.gpus[0].mig_enabled == ampere


def test_without_the_privilege_mig_and_the_parents_memory_are_closed():
    machine, nvml, handle = card(mig=True)
    machine.mig_privilege = False
    for call, *arguments in (
        (nvml.nvmlDeviceSetMigMode, 0),
        (nvml.nvmlDeviceCreateGpuInstance, 19),
        (nvml.nvmlDeviceGetMemoryInfo,),
    ):
        with pytest.raises(pynvml.NVMLError_NoPermission):
            call(handle, *arguments)


def test_a_gpu_off_the_bus_sends_its_event_and_then_answers_nothing():
    machine, nvml, handle = card()
    events = nvml.nvmlEventSetCreate()
    nvml.nvmlDeviceRegisterEvents(handle, pynvml.nvmlEventTypeXidCriticalError, events)
    with pytest.raises(pynvml.NVMLError_Timeout):
        nvml.nvmlEventSetWait(events, 10)
    machine.gpus[0].lost = True
    machine.emit(GpuEvent(machine.gpus[0], pynvml.nvmlEventTypeXidCriticalError, 79))
    event = nvml.nvmlEventSetWait(events, 10)
    assert (event.eventData, event.gpuInstanceId) == (79, 0xFFFFFFFF)
    with pytest.raises(pynvml.NVMLError_GpuIsLost):
        nvml.nvmlDeviceGetName(event.device)
    with pytest.raises(pynvml.NVMLError_Unknown):
        nvml.nvmlDeviceGetHandleByIndex(0)
    nvml.nvmlEventSetFree(events)
    assert machine.listeners == []
