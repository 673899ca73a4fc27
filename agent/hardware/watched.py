"""Hardware that can say when a call into it is stuck."""

import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager

from agent.hardware.interface import GpuHardware, Partition, Survey

# Well above the slowest call that ends: starting a node's GPUs, or resetting one.
STUCK_SECONDS = 300.0


class WatchedHardware:
    """For a process that ends when its agent does."""

    def __init__(self, hardware: GpuHardware, *, stuck_seconds: float = STUCK_SECONDS) -> None:
        self._hardware = hardware
        self._stuck_seconds = stuck_seconds
        self._running: tuple[str, float] | None = None

    def stuck(self) -> str | None:
        if running := self._running:
            doing, seconds = running[0], time.monotonic() - running[1]
            if seconds >= self._stuck_seconds:
                return f"NVML has been stuck for {seconds:.0f} s in {doing}; see the kernel log"
        return None

    def survey(self) -> Survey:
        with self._watch("surveying the GPUs"):
            return self._hardware.survey()

    def partition(self, uuid: str, mig_profile: str) -> tuple[Partition, ...]:
        with self._watch(f"partitioning {uuid}"):
            return self._hardware.partition(uuid, mig_profile)

    def mig_devices(self, uuid: str) -> Collection[str]:
        with self._watch(f"listing the MIG devices of {uuid}"):
            return self._hardware.mig_devices(uuid)

    def restore(self, uuid: str, *, mig_enabled: bool) -> None:
        with self._watch(f"restoring {uuid}"):
            self._hardware.restore(uuid, mig_enabled=mig_enabled)

    def close(self) -> None:
        """Left to the process's exit. Shutting NVML down could hang, or pull it from under a running call."""

    @contextmanager
    def _watch(self, doing: str) -> Iterator[None]:
        self._running = doing, time.monotonic()
        try:
            yield
        finally:
            self._running = None
