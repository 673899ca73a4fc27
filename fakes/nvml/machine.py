"""One node's hardware as it really is: the ground truth behind the fake NVML, and its host files."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import NamedTuple

import pynvml

from agent.hardware import host
from agent.hardware.nvml import MODULE_VERSION
from fakes.hami import MemoryFiles
from fakes.nvml import sysfs
from fakes.nvml.models import GpuModel, MigProfile
from gpuplane.api.node_state import FaultRecord

DRIVER_VERSION = "580.65.06"
MAX_GPUS = 64
WHOLE_GPU = 0xFFFFFFFF


def derived_uuid(*parts: object) -> str:
    h = hashlib.sha256("/".join(map(str, parts)).encode()).hexdigest()
    return f"{h[:8]}-{h[8:12]}-{h[12:16]}-{h[16:20]}-{h[20:32]}"


def slot_address(slot: int) -> str:
    return f"0000:{0x1A + 3 * slot:02x}:00.0"


class Process(NamedTuple):
    """It computes on a card or a MIG device. The rest is what the kubelet gave it, if anything."""

    owner: str
    resource: str = ""
    ids: tuple[str, ...] = ()
    envs: tuple[tuple[str, str], ...] = ()
    # Each a path in the container, and the node's path behind it.
    mounts: tuple[tuple[str, str], ...] = ()


@dataclass(slots=True, eq=False)
class ComputeInstance:
    """A MIG device."""

    parent: "GpuInstance"
    uuid: str
    slices: int
    processes: list[Process] = field(default_factory=list)


@dataclass(slots=True, eq=False)
class GpuInstance:
    gpu: "FakeGpu"
    id: int
    profile: MigProfile
    start: int
    computes: list[ComputeInstance] = field(default_factory=list)


@dataclass(slots=True, eq=False)
class FakeGpu:
    model: GpuModel
    address: str
    uuid: str
    mig_enabled: bool = False
    mig_pending: bool = False
    lost: bool = False
    # False under pass-through virtualisation, where only a reboot changes an Ampere GPU's mode.
    resettable: bool = True
    instances: list[GpuInstance] = field(default_factory=list)
    processes: list[Process] = field(default_factory=list)
    # Successful calls that changed its mode or its instances.
    changes: int = 0
    minor: int = 0
    # What a reset clears, and what only a new card does.
    uncorrected_errors: int = 0
    recovery_action: int = 0
    remap_failed: bool = False
    # False under older drivers.
    gives_advice: bool = True
    # False on some virtual GPUs.
    sends_events: bool = True
    # Every XID since the boot, with the id of its instance; None stands for a double-bit ECC error.
    raised: tuple[tuple[int | None, int], ...] = ()

    def mig_devices(self) -> list[ComputeInstance]:
        return [compute for instance in self.instances for compute in instance.computes]

    def all_processes(self) -> list[Process]:
        return [*self.processes, *(p for device in self.mig_devices() for p in device.processes)]


class GpuEvent(NamedTuple):
    gpu: FakeGpu
    type: int
    data: int
    instance_id: int = WHOLE_GPU


class Busy(Exception):
    """The driver refuses, as something has it open."""


class FaultMemory:
    """The agent's file of faults."""

    records: tuple[FaultRecord, ...] = ()

    def load(self) -> tuple[FaultRecord, ...]:
        return self.records

    def save(self, records: tuple[FaultRecord, ...]) -> None:
        self.records = records


class Machine:
    def __init__(self, name: str, model: GpuModel, gpus: int) -> None:
        self.name = name
        self.gpus = [
            FakeGpu(model, slot_address(s), f"GPU-{derived_uuid(name, s)}", minor=s) for s in range(gpus)
        ]
        self.boots = 1
        # An NVML error code with which the driver refuses to start, or 0.
        self.driver_error = 0
        self.toolkit_installed = True
        self.mig_privilege = True
        # Sources disagree on whether a MIG device that is made again keeps its UUID.
        self.stable_mig_uuids = False
        self.driver_version = DRIVER_VERSION
        self.fault_file = FaultMemory()
        self.hami_files = MemoryFiles()
        # The processes that have NVML open, and what they wait for. None only ends a wait.
        self.clients: list[object] = []
        self.listeners: list[tuple[FakeGpu, int, SimpleQueue[GpuEvent | None]]] = []
        # Called when there is something to wait for, in place of threads that block.
        self.bells: list[Callable[[], None]] = []

    def find(self, uuid: str) -> FakeGpu | ComputeInstance | None:
        if uuid.startswith("MIG-"):
            return next((d for gpu in self.gpus for d in gpu.mig_devices() if d.uuid == uuid), None)
        return next((gpu for gpu in self.gpus if gpu.uuid == uuid), None)

    def emit(self, event: GpuEvent) -> None:
        for gpu, types, queue in self.listeners:
            if gpu is event.gpu and types & event.type:
                queue.put(event)
        self._ring()

    def raise_xid(self, gpu: FakeGpu, xid: int, instance: GpuInstance | None = None) -> None:
        event = GpuEvent(
            gpu, pynvml.nvmlEventTypeXidCriticalError, xid, instance.id if instance else WHOLE_GPU
        )
        gpu.raised += ((xid, event.instance_id),)
        self.emit(event)

    def raise_double_bit_error(self, gpu: FakeGpu) -> None:
        gpu.uncorrected_errors += 1
        gpu.recovery_action = pynvml.NVML_GPU_RECOVERY_ACTION_GPU_RESET
        gpu.raised += ((None, WHOLE_GPU),)
        self.emit(GpuEvent(gpu, pynvml.nvmlEventTypeDoubleBitEccError, 0))

    def lose(self, gpu: FakeGpu) -> None:
        gpu.lost = True
        self.raise_xid(gpu, 79)

    def reset(self, gpu: FakeGpu) -> None:
        """As `nvidia-smi --gpu-reset` does."""
        if self.clients or gpu.all_processes():
            raise Busy(f"{gpu.uuid} is in use by another process")
        _reset(gpu)

    def unload_driver(self) -> None:
        if self.clients or any(gpu.all_processes() for gpu in self.gpus):
            raise Busy("the module nvidia is in use")
        self.driver_error = pynvml.NVML_ERROR_DRIVER_NOT_LOADED
        for gpu in self.gpus:
            _reset(gpu)

    def load_driver(self, version: str = DRIVER_VERSION) -> None:
        self.driver_error, self.driver_version = 0, version

    def reboot(self) -> None:
        self.boots += 1
        for gpu in self.gpus:
            _reset(gpu)
            gpu.lost, gpu.raised = False, ()
            gpu.processes.clear()
        self.gpus.reverse()  # Indices do not survive a reboot.
        for _, _, queue in self.listeners:
            queue.put(None)
        self.listeners.clear()
        self.clients.clear()
        self._ring()

    def _ring(self) -> None:
        for bell in list(self.bells):
            bell()

    def read(self, path: str) -> str:
        if path == host.BOOT_ID:
            return derived_uuid(self.name, "boot", self.boots)
        if path == MODULE_VERSION:
            return "" if self.driver_error == pynvml.NVML_ERROR_DRIVER_NOT_LOADED else self.driver_version
        return sysfs.read(path, [gpu.address for gpu in self.gpus])

    def exists(self, path: str) -> bool:
        return self.toolkit_installed if path == host.TOOLKIT_PATHS[0] else bool(self.read(path))


def _reset(gpu: FakeGpu) -> None:
    gpu.mig_enabled = gpu.mig_pending = gpu.mig_pending and gpu.model.ampere
    gpu.uncorrected_errors = gpu.recovery_action = 0
    gpu.instances.clear()
