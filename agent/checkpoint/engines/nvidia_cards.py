"""This machine's NVIDIA GPUs and who uses them. NVML tells, as it sees what CUDA_VISIBLE_DEVICES hides."""

from contextlib import suppress
from typing import Any, NamedTuple

import pynvml

from agent.checkpoint.errors import CheckpointError
from agent.checkpoint.manifest import Gpu


class Card(NamedTuple):
    gpu: Gpu
    free_bytes: int
    mig: bool
    # Bytes by process, under the ids that the node's first PID namespace gives them.
    users: dict[int, int]


class Cards(NamedTuple):
    driver: str
    by_id: dict[str, Card]

    @property
    def driver_branch(self) -> int:
        return int(self.driver.partition(".")[0])


def survey() -> Cards:
    try:
        pynvml.nvmlInit()
        try:
            cards = [card for index in range(pynvml.nvmlDeviceGetCount()) if (card := _card(index))]
            return Cards(pynvml.nvmlSystemGetDriverVersion(), {card.gpu.id: card for card in cards})
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError as error:
        raise CheckpointError(f"NVIDIA's driver is unusable on this machine (NVML: {error})") from None


def _card(index: int) -> Card | None:
    """None for one that is lost or not ours to open, which must not keep jobs from the others."""
    try:
        handle = pynvml.nvmlDeviceGetHandleByIndex(index)
        memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
        gpu = Gpu(pynvml.nvmlDeviceGetUUID(handle), pynvml.nvmlDeviceGetName(handle), memory.total)
    except pynvml.NVMLError:
        return None
    return Card(gpu, memory.free, _in_mig_mode(handle), _users(handle))


def _in_mig_mode(handle: Any) -> bool:
    with suppress(pynvml.NVMLError):
        return bool(pynvml.nvmlDeviceGetMigMode(handle)[0] == pynvml.NVML_DEVICE_MIG_ENABLE)
    return False


def _users(handle: Any) -> dict[int, int]:
    with suppress(pynvml.NVMLError):
        processes = pynvml.nvmlDeviceGetComputeRunningProcesses(handle)
        return {process.pid: process.usedGpuMemory or 0 for process in processes}
    return {}
