"""A sample job. Each step mixes a page of host memory with one of each GPU buffer, and the result hashes all.

The result depends only on the sizes, the seed and the number of steps. One wrong bit anywhere changes it.
"""

import hashlib
import mmap
import os
import random
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from xxhash import xxh3_128

from fakes.gpu.library import Context
from fakes.gpu.wire import GpuError

MIB = 2**20
_PAGE = 4096
BUFFERS_PER_GPU = 4
# Of the sparse buffer, a MiB is used at each of these distances, and at its end.
_SPARSE_STRIDE = 2**30


class Plan(NamedTuple):
    """Sizes are each process's, in MiB."""

    host: int = 64
    # On each GPU.
    device: int = 64
    sparse: int = 0
    gpus: int = 1
    processes: int = 1
    steps: int = 600
    pace: float = 0.1
    seed: int = 0
    # It waits before its last step while this file exists.
    hold: Path | None = None


class _Region(NamedTuple):
    # None for host memory.
    handle: int | None
    start: int
    size: int


class _Worker:
    def __init__(self, plan: Plan, rank: int) -> None:
        self._gpu = Context()
        self._host = mmap.mmap(-1, plan.host * MIB, flags=mmap.MAP_PRIVATE)
        self._regions = [_Region(None, 0, plan.host * MIB), *self._allocate(plan)]
        self._state = f"{plan.seed} {rank}".encode()
        noise = memoryview(random.Random(self._state).randbytes(2 * MIB))
        shift = 0
        for region, offset, size in self._stretches():
            with self._gpu.launch() as device:
                memory = self._host if region.handle is None else device[region.handle]
                # No two stretches are alike, so one that comes back in the wrong place shows.
                shift = (shift + 1) % MIB
                memory[offset : offset + size] = noise[shift : shift + size]

    def _allocate(self, plan: Plan) -> Iterator[_Region]:
        size = plan.device * MIB // BUFFERS_PER_GPU
        for gpu in range(plan.gpus):
            for _ in range(BUFFERS_PER_GPU):
                yield _Region(self._gpu.allocate(gpu, size), 0, size)
        if plan.sparse:
            handle, last = self._gpu.allocate(0, plan.sparse * MIB), (plan.sparse - 1) * MIB
            for start in (*range(0, last, _SPARSE_STRIDE), last):
                yield _Region(handle, start, MIB)

    def _stretches(self) -> Iterator[tuple[_Region, int, int]]:
        for region in self._regions:
            end = region.start + region.size
            for offset in range(region.start, end, MIB):
                yield region, offset, min(MIB, end - offset)

    def step(self) -> None:
        with self._gpu.launch() as device:
            for region in self._regions:
                memory = self._host if region.handle is None else device[region.handle]
                offset = region.start + int.from_bytes(self._state) % (region.size // _PAGE) * _PAGE
                mixed = hashlib.shake_128(self._state + memory[offset : offset + _PAGE]).digest(_PAGE)
                memory[offset : offset + _PAGE] = mixed
                self._state = mixed[:16]

    def result(self) -> bytes:
        digest = xxh3_128(self._state)
        for region, offset, size in self._stretches():
            with self._gpu.launch() as device:
                memory = self._host if region.handle is None else device[region.handle]
                digest.update(memory[offset : offset + size])
        return digest.digest()


def run(plan: Plan) -> None:
    """Prints `ready`, its progress, and `result`."""
    reports = [_start_child(plan, rank) for rank in range(1, plan.processes)]
    worker = _Worker(plan, 0)
    for report in reports:
        _read(report, 1)
    print(f"ready: process {os.getpid()}", flush=True)
    _compute(worker, plan, lambda step: print(f"step {step} of {plan.steps}", flush=True))
    digest = xxh3_128(worker.result())
    for report in reports:
        digest.update(_read(report, digest.digest_size))
    for _ in reports:
        os.wait()
    print(f"result {digest.hexdigest()}", flush=True)


def _compute(worker: _Worker, plan: Plan, progress: Callable[[int], None]) -> None:
    for step in range(1, plan.steps + 1):
        while step == plan.steps and plan.hold and plan.hold.exists():
            time.sleep(0.02)
        worker.step()
        if step % max(1, plan.steps // 10) == 0:
            progress(step)
        time.sleep(plan.pace)


def _start_child(plan: Plan, rank: int) -> int:
    """A pipe on which it says that it is ready, and then gives its result."""
    report, reporting = os.pipe()
    if os.fork():
        os.close(reporting)
        return report
    try:
        os.close(report)
        worker = _Worker(plan, rank)
        os.write(reporting, b"!")
        _compute(worker, plan, lambda _: None)
        os.write(reporting, worker.result())
        os._exit(0)
    except (GpuError, OSError) as error:
        print(f"error: {error}", file=sys.stderr, flush=True)
    finally:
        os._exit(1)


def _read(report: int, size: int) -> bytes:
    if not (data := os.read(report, size)):
        raise GpuError("one of the job's processes has failed")
    return data
