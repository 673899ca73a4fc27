"""Listens to the events of NVML: XIDs, double-bit ECC errors, and changes that call for a survey."""

import ctypes
import logging
import threading
from collections.abc import Callable, Sequence
from enum import Enum, auto
from typing import Any, Protocol

import pynvml

from agent.hardware.interface import EventKind, HardwareEvent
from agent.hardware.nvml_card import Cards

log = logging.getLogger(__name__)

# An event ends the wait at once. This is only how long it takes to stop listening.
WAIT_MILLISECONDS = 250
# A GPU in a storm of events must not keep a survey from ending.
_MOST_LEFT_OVER = 256

_KINDS = {
    pynvml.nvmlEventTypeXidCriticalError: EventKind.XID,
    pynvml.nvmlEventTypeDoubleBitEccError: EventKind.DOUBLE_BIT_ECC,
    pynvml.nvmlEventTypeGpuUnavailableError: EventKind.UNAVAILABLE,
    pynvml.nvmlEventMigConfigChange: EventKind.MIG_CHANGE,
    pynvml.nvmlEventTypeGpuRecoveryAction: EventKind.CHANGE,
}
_WANTED = sum(_KINDS)


class Waited(Enum):
    EVENT = auto()
    NOTHING = auto()
    BROKEN = auto()


class Pump(Protocol):
    """Whatever does the blocking: it calls `wait`, with a time limit in milliseconds, until that breaks."""

    def start(self, wait: Callable[[int], Waited]) -> None: ...

    def stop(self) -> None:
        """Returns once no call of `wait` is running."""


class ThreadPump:
    def __init__(self) -> None:
        self._stopping = threading.Event()
        self._thread: threading.Thread | None = None

    def start(self, wait: Callable[[int], Waited]) -> None:
        def pump() -> None:
            while not self._stopping.is_set() and wait(WAIT_MILLISECONDS) is not Waited.BROKEN:
                pass

        self._stopping.clear()
        self._thread = threading.Thread(target=pump, name="nvml-events", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopping.set()
        if self._thread:
            self._thread.join()


class EventListener:
    """Its wait calls no GPU: one that has just failed may hang, and then no other would be heard."""

    def __init__(self, nvml: Any, pump: Pump, cards: Callable[[], Cards]) -> None:
        self.deliver: Callable[[HardwareEvent], None] | None = None
        # The GPUs whose faults would be heard.
        self.heard: tuple[str, ...] = ()
        # A set may have outlived its use. It cannot safely be freed twice, so only closing NVML ends it.
        self.leaked = False
        self._nvml = nvml
        self._pump = pump
        self._cards = cards
        self._events: Any = None
        self._uuids: dict[int | None, str] = {}

    def listen_to(self, uuids: Sequence[str]) -> None:
        """NVML cannot take one GPU out of a set. So a new set overlaps with the old, and no event is lost."""
        uuids = tuple(uuids) if self.deliver else ()
        if uuids == self.heard and (uuids or self._events is None):
            return
        events, handles = self._register(uuids)
        self._pump.stop()
        if self._events is not None:
            for _ in range(_MOST_LEFT_OVER):
                if self._take(0) is not Waited.EVENT:
                    break
            try:
                self._nvml.nvmlEventSetFree(self._events)
            except pynvml.NVMLError:
                self.leaked = True
        self._events, self._uuids, self.heard = events, handles, ()
        # A set that fails from the start is left to the next survey, or the two would chase each other.
        if handles and self._take(0) is not Waited.BROKEN:
            self.heard = tuple(uuid for uuid in uuids if uuid in handles.values())
            self._pump.start(self._wait)

    def _register(self, uuids: Sequence[str]) -> tuple[Any, dict[int | None, str]]:
        nvml, events = self._nvml, None
        handles: dict[int | None, str] = {}
        # Each has two tries: the old set is about to go, and a fault that nobody hears is not told again.
        for uuid in (*uuids, *uuids):
            if uuid in handles.values():
                continue
            try:
                handle = self._cards().handle_of(uuid)
                types = nvml.nvmlDeviceGetSupportedEventTypes(handle) & _WANTED
                if types & pynvml.nvmlEventTypeXidCriticalError:
                    events = nvml.nvmlEventSetCreate() if events is None else events
                    nvml.nvmlDeviceRegisterEvents(handle, types, events)
                    handles[_address(handle)] = uuid
            except pynvml.NVMLError:
                continue
        return events, handles

    def _wait(self, milliseconds: int) -> Waited:
        waited = self._take(milliseconds)
        if waited is Waited.BROKEN:
            self.heard = ()
            self._send(HardwareEvent())
        return waited

    def _take(self, milliseconds: int) -> Waited:
        try:
            self._send(self._decode(self._nvml.nvmlEventSetWait(self._events, milliseconds)))
        except pynvml.NVMLError as error:
            return Waited.NOTHING if error.value == pynvml.NVML_ERROR_TIMEOUT else Waited.BROKEN
        except Exception:
            log.exception("an event of NVML's was not understood")
            return Waited.BROKEN
        return Waited.EVENT

    def _decode(self, data: Any) -> HardwareEvent:
        uuid = self._uuids.get(_address(data.device)) or self._nvml.nvmlDeviceGetUUID(data.device)
        if data.eventType == pynvml.nvmlEventTypeXidCriticalError:
            # An instance that the agent does not know stands for the whole GPU.
            cards = self._cards()
            places = cards.places.get(uuid) or cards.found_places.get(uuid, {})
            return HardwareEvent(uuid, EventKind.XID, data.eventData, places.get(data.gpuInstanceId))
        if data.eventType == pynvml.nvmlEventMigConfigChange:
            self._cards().found_places.pop(uuid, None)
        return HardwareEvent(uuid, _KINDS.get(data.eventType, EventKind.CHANGE))

    def _send(self, event: HardwareEvent) -> None:
        if deliver := self.deliver:
            deliver(event)


def _address(handle: Any) -> int | None:
    return ctypes.c_void_p.from_buffer_copy(handle).value
