"""An object that stands in for the `pynvml` module: the same functions, with its structures and errors."""

from functools import cache
from typing import Any

import pynvml

from fakes.nvml.base import fail
from fakes.nvml.health import HealthFunctions
from fakes.nvml.machine import ComputeInstance, FakeGpu
from fakes.nvml.mig import MigFunctions
from fakes.nvml.topology import TopologyFunctions

NVIDIA = 0x10DE


# pynvml's structures are slow to fill in and quick to copy.
@cache
def _pci_info(address: str, pci_device: int) -> bytes:
    legacy, bus = address.upper().encode(), int(address.split(":")[1], 16)
    return bytes(pynvml.nvmlPciInfo_t(legacy, 0, bus, 0, pci_device << 16 | NVIDIA, 0, b"0000" + legacy))


@cache
def _memory_info(total: int) -> bytes:
    return bytes(pynvml.c_nvmlMemory_t(total=total, free=total))


class FakeNvml(HealthFunctions, MigFunctions, TopologyFunctions):
    """One process's view of a `Machine`."""

    def nvmlInit(self) -> None:
        if self._machine.driver_error:
            fail(self._machine.driver_error)
        self._opened += 1
        self._boot = self._machine.boots
        self._machine.clients.append(self)

    def nvmlShutdown(self) -> None:
        if not self._opened:
            fail(pynvml.NVML_ERROR_UNINITIALIZED)
        self._opened -= 1
        if self in self._machine.clients:
            self._machine.clients.remove(self)
        if not self._opened:
            self._free_event_sets()

    def nvmlSystemGetDriverVersion(self) -> str:
        self._enter()
        return self._machine.driver_version

    def nvmlDeviceGetCount(self) -> int:
        self._enter()
        return len(self._machine.gpus)

    def nvmlDeviceGetHandleByIndex(self, index: int) -> Any:
        self._enter()
        if not 0 <= index < len(self._machine.gpus):
            fail(pynvml.NVML_ERROR_INVALID_ARGUMENT)
        return self._look_up(self._machine.gpus[index])

    def nvmlDeviceGetHandleByUUID(self, uuid: str | bytes) -> Any:
        self._enter()
        if any(gpu.lost for gpu in self._machine.gpus):
            fail(pynvml.NVML_ERROR_GPU_IS_LOST)
        uuid = uuid.decode() if isinstance(uuid, bytes) else uuid
        return self._look_up(self._machine.find(uuid) or fail(pynvml.NVML_ERROR_NOT_FOUND))

    def nvmlDeviceGetHandleByPciBusId(self, pciBusId: str) -> Any:
        self._enter()
        address = pciBusId.lower()[-12:]
        for gpu in self._machine.gpus:
            if gpu.address == address:
                return self._look_up(gpu)
        return fail(pynvml.NVML_ERROR_NOT_FOUND)

    def nvmlDeviceGetUUID(self, handle: Any) -> str:
        device: FakeGpu | ComputeInstance = self._target(handle, (FakeGpu, ComputeInstance))  # type: ignore[assignment]
        self._enter(device if isinstance(device, FakeGpu) else device.parent.gpu)
        return device.uuid

    def nvmlDeviceGetName(self, handle: Any) -> str:
        return self._gpu(handle).model.product

    def nvmlDeviceGetMinorNumber(self, handle: Any) -> int:
        return self._gpu(handle).minor

    def nvmlDeviceGetPciInfo(self, handle: Any) -> Any:
        gpu = self._gpu(handle)
        return pynvml.nvmlPciInfo_t.from_buffer_copy(_pci_info(gpu.address, gpu.model.pci_device))

    def nvmlDeviceGetMemoryInfo(self, handle: Any, version: int | None = None) -> Any:
        gpu = self._gpu(handle)
        if gpu.mig_enabled:
            self._require_privilege()
        total = gpu.model.memory_mib << 20
        if version:
            return pynvml.c_nvmlMemory_v2_t(version=version, total=total, free=total)
        return pynvml.c_nvmlMemory_t.from_buffer_copy(_memory_info(total))

    def _look_up(self, device: FakeGpu | ComputeInstance) -> Any:
        if isinstance(device, FakeGpu) and device.lost:
            fail(pynvml.NVML_ERROR_UNKNOWN)
        return self._handle(device, pynvml.c_nvmlDevice_t)
