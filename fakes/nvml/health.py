"""NVML's events, and what it says of damage."""

from collections.abc import Callable
from functools import lru_cache
from queue import Empty, SimpleQueue
from typing import Any

import pynvml

from agent.hardware.nvml_events import Waited
from fakes.nvml.base import NvmlBase, fail
from fakes.nvml.machine import WHOLE_GPU, GpuEvent, Machine

_EVENT_TYPES = (
    pynvml.nvmlEventTypeXidCriticalError
    | pynvml.nvmlEventTypeDoubleBitEccError
    | pynvml.nvmlEventTypeGpuUnavailableError
    | pynvml.nvmlEventMigConfigChange
    | pynvml.nvmlEventTypeGpuRecoveryAction
)


class _EventSet:
    def __init__(self) -> None:
        self.queue: SimpleQueue[GpuEvent | None] = SimpleQueue()


class BellPump:
    """In place of a thread for each agent: it takes the events when the machine says that there are some."""

    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self._wait: Callable[[int], Waited] | None = None

    def start(self, wait: Callable[[int], Waited]) -> None:
        self._wait = wait
        self._machine.bells.append(self._ring)
        self._ring()

    def stop(self) -> None:
        if self._wait:
            self._wait = None
            self._machine.bells.remove(self._ring)

    def _ring(self) -> None:
        while self._wait and (waited := self._wait(0)) is not Waited.NOTHING:
            if waited is Waited.BROKEN:
                self.stop()


@lru_cache(maxsize=64)
def _field_values(fields: tuple[int, ...], advice: int | None) -> Any:
    values = (pynvml.c_nvmlFieldValue_t * len(fields))()
    for value, field in zip(values, fields, strict=True):
        value.fieldId, value.valueType = field, pynvml.NVML_VALUE_TYPE_UNSIGNED_INT
        if field == pynvml.NVML_FI_DEV_GET_GPU_RECOVERY_ACTION and advice is not None:
            value.value.uiVal = advice
        else:
            value.nvmlReturn = pynvml.NVML_ERROR_NOT_SUPPORTED
    return values


class HealthFunctions(NvmlBase):
    def nvmlDeviceGetSupportedEventTypes(self, handle: Any) -> int:
        return int(_EVENT_TYPES) if self._gpu(handle).sends_events else 0

    def nvmlEventSetCreate(self) -> Any:
        self._enter()
        return self._handle(_EventSet(), pynvml.c_nvmlEventSet_t)

    def nvmlDeviceRegisterEvents(self, handle: Any, eventTypes: int, eventSet: Any) -> None:
        gpu = self._gpu(handle)
        if not gpu.sends_events or eventTypes & ~_EVENT_TYPES:
            fail(pynvml.NVML_ERROR_NOT_SUPPORTED)
        self._machine.listeners.append((gpu, eventTypes, self._target(eventSet, _EventSet).queue))

    def nvmlEventSetWait(self, eventSet: Any, timeoutms: int) -> Any:
        self._enter()
        try:
            event = self._target(eventSet, _EventSet).queue.get(timeout=timeoutms / 1000)
        except Empty:
            fail(pynvml.NVML_ERROR_TIMEOUT)
        if event is None:
            fail(pynvml.NVML_ERROR_UNKNOWN)
        handle = self._handle(event.gpu, pynvml.c_nvmlDevice_t)
        return pynvml.c_nvmlEventData_t(handle, event.type, event.data, event.instance_id, WHOLE_GPU)

    def nvmlEventSetFree(self, eventSet: Any) -> None:
        self._enter()
        self._free(self._target(eventSet, _EventSet))

    def nvmlDeviceGetRemappedRows(self, device: Any) -> tuple[int, int, int, int]:
        return 0, 0, 0, int(self._gpu(device).remap_failed)

    def nvmlDeviceGetTotalEccErrors(self, handle: Any, errorType: int, counterType: int) -> int:
        gpu = self._gpu(handle)
        return gpu.uncorrected_errors if errorType == pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED else 0

    def nvmlDeviceGetFieldValues(self, handle: Any, fieldIds: list[int]) -> Any:
        gpu = self._gpu(handle)
        values = _field_values(tuple(fieldIds), gpu.recovery_action if gpu.gives_advice else None)
        return type(values).from_buffer_copy(values)

    def _free(self, events: _EventSet) -> None:
        self._machine.listeners[:] = [
            entry for entry in self._machine.listeners if entry[2] is not events.queue
        ]

    def _free_event_sets(self) -> None:
        for target in self._objects:
            if isinstance(target, _EventSet):
                self._free(target)
