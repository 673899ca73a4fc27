"""The CUDA driver's checkpoint calls, through `cuda-bindings`."""

import ctypes
import os
from collections.abc import Mapping
from enum import StrEnum
from typing import Any
from uuid import UUID

from cuda.bindings import driver

from agent.checkpoint.errors import CheckpointError

_MAX_TIMEOUT_MS = 2**32 - 1


class State(StrEnum):
    """Those of the driver's states that we act on."""

    RUNNING = "running"
    LOCKED = "locked"
    CHECKPOINTED = "checkpointed"


class CudaError(CheckpointError):
    def __init__(self, message: str, result: str = "") -> None:
        super().__init__(message)
        self.result = result


def _call(name: str, *arguments: object, subject: str = "") -> Any:
    try:
        result, *values = getattr(driver, name)(*arguments)
    except RuntimeError as error:
        # The bindings' way to say that the library, or the function in it, is missing.
        raise CheckpointError(f"NVIDIA's driver library, libcuda.so.1, is unusable: {error}") from None
    if result != driver.CUresult.CUDA_SUCCESS:
        raise CudaError(f"{name} failed{subject} with {result.name}", result.name)
    return values[0] if values else None


def _on_process(action: str, pid: int, *arguments: object) -> Any:
    return _call(f"cuCheckpointProcess{action}", pid, *arguments, subject=f" for process {pid}")


def initialise() -> None:
    """Without persistence mode, a restore needs it. A process forked after it can no longer use CUDA."""
    # It would hide from us a GPU that the job needs.
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    _call("cuInit", 0)


def state(pid: int) -> str | None:
    """None for a process that has not initialised CUDA, or has ended."""
    try:
        # GetState alone also answers for some processes that have nothing to checkpoint.
        _on_process("GetRestoreThreadId", pid)
    except CudaError as error:
        if error.result == "CUDA_ERROR_NOT_SUPPORTED":
            raise
        return None
    name: str = _on_process("GetState", pid).name
    return name.removeprefix("CU_PROCESS_STATE_").lower()


def lock(pid: int, timeout: float) -> None:
    arguments = driver.CUcheckpointLockArgs()
    # To the driver, 0 is no limit.
    arguments.timeoutMs = max(1, round(min(timeout * 1000, _MAX_TIMEOUT_MS)))
    try:
        _on_process("Lock", pid, arguments)
    except CudaError as error:
        if error.result != "CUDA_ERROR_NOT_READY":
            raise
        raise CheckpointError(
            f"process {pid} did not finish its work on the GPU within {timeout:g} s; raise --timeout"
        ) from None


def checkpoint(pid: int) -> None:
    _on_process("Checkpoint", pid, None)


def restore(pid: int, moves: Mapping[str, str]) -> None:
    """`moves` is empty, or maps the UUID of every GPU of the old machine, used or not."""
    arguments = None
    if moves:
        arguments = driver.CUcheckpointRestoreArgs()
        arguments.gpuPairs = [_pair(old, new) for old, new in moves.items()]
        # The bindings do not take it from the list.
        arguments.gpuPairsCount = len(moves)
    _on_process("Restore", pid, arguments)


def unlock(pid: int) -> None:
    _on_process("Unlock", pid, None)


def _pair(old: str, new: str) -> Any:
    pair = driver.CUcheckpointGpuPair()
    pair.oldUuid, pair.newUuid = _uuid(old), _uuid(new)
    return pair


def _uuid(text: str) -> Any:
    uuid, data = driver.CUuuid(), UUID(text.removeprefix("GPU-")).bytes
    # Its `bytes` cannot be assigned.
    ctypes.memmove(uuid.getPtr(), data, len(data))
    return uuid
