"""The benchmark itself. Every restore is the real command, and its job must end with the right result."""

import os
import shutil
import time
from collections.abc import Callable, Sequence
from statistics import median
from typing import NamedTuple

import msgspec

from agent.checkpoint.errors import CheckpointError
from agent.checkpoint.restore import Restored
from fakes.gpu.bench import cache
from fakes.gpu.bench.rig import Rig

# The coordinator's memory is also taken with a checkpoint this many times smaller.
_SMALLER = 16


class _Record(msgspec.Struct, frozen=True, rename="camel"):
    pass


class Round(_Record, frozen=True):
    sequential_seconds: float
    parallel_seconds: float
    # The halves of the sequential restore, in which each has the whole machine.
    host_seconds: float
    device_seconds: float


class Figures(Round, frozen=True):
    """Medians of the rounds, and ratios of those."""

    parallel_to_slower_half: float
    saved_percent: float
    # Python's start and end, which a command takes on top of the times above.
    startup_seconds: float
    rounds: list[Round]


class Footprint(_Record, frozen=True):
    checkpoint_bytes: int
    peak_memory_bytes: int


class Report(_Record, frozen=True):
    engine: str
    cores: int
    host_bytes: int
    device_bytes: int
    cache: Figures
    disk: Figures
    coordinator: list[Footprint]


class _Run(NamedTuple):
    restored: Restored
    command_seconds: float


class _Sample:
    """A checkpoint, and the result of the job that it was taken from."""

    def __init__(self, rig: Rig, mib: int) -> None:
        self._rig, self.path = rig, rig.folder / f"checkpoint-{mib}"
        pid = rig.start_job("--host-mib", str(mib), "--device-mib", str(mib), "--steps", "9", "--pace", "0")
        rig.run("save", str(pid), self.path, "--leave-running")
        self._result = rig.finish(pid)
        self.files = [path for path in self.path.rglob("*") if path.is_file()]

    def restore(self, *options: str) -> _Run:
        started = time.monotonic()
        output = self._rig.run("restore", self.path, "-o", "json", *options)
        run = _Run(msgspec.json.decode(output, type=Restored), time.monotonic() - started)
        if (result := self._rig.finish(run.restored.pid)) != self._result:
            raise CheckpointError(f"a restored job gave the result {result}, not {self._result}")
        return run

    def footprint(self) -> Footprint:
        size = sum(path.stat().st_size for path in self.files)
        return Footprint(size, self.restore().restored.peak_memory_bytes)


def measure(rig: Rig, mib: int, rounds: int, progress: Callable[[str], None]) -> Report:
    rig.start_gpu("--gpus", "1", "--memory-mib", str(mib))
    small = _Sample(rig, max(1, mib // _SMALLER))
    # Before the long part, in case this directory is no disk.
    cache.evict(small.files)
    footprints = [small.footprint()]
    shutil.rmtree(small.path)
    progress(f"Saving {mib:,} MiB of host memory and as much device memory")
    sample = _Sample(rig, mib)
    # It is the warm-up too.
    footprints.append(sample.footprint())
    figures = []
    for place, prepare in ("the page cache", cache.load), ("disk", cache.evict):
        pairs = []
        for number in range(rounds):
            progress(f"From {place}: round {number + 1} of {rounds}")
            runs = {}
            # In turns, so that neither mode always finds what the other left.
            for sequential in (True, False) if number % 2 else (False, True):
                prepare(sample.files)
                # For the job's two memories, their files if those are not cached, and some to spare.
                with cache.warm_free_memory((5 if prepare is cache.evict else 3) * mib * 2**20):
                    runs[sequential] = sample.restore(*["--sequential"] * sequential)
            pairs.append((runs[True], runs[False]))
        figures.append(_summarise(pairs))
    cached, cold = figures
    return Report("fake", len(os.sched_getaffinity(0)), mib * 2**20, mib * 2**20, cached, cold, footprints)


def _summarise(pairs: Sequence[tuple[_Run, _Run]]) -> Figures:
    rounds = [
        Round(
            one.restored.seconds,
            both.restored.seconds,
            one.restored.host_seconds,
            one.restored.device_seconds,
        )
        for one, both in pairs
    ]
    sequential, parallel, host, device = map(median, zip(*map(msgspec.structs.astuple, rounds), strict=True))
    return Figures(
        sequential,
        parallel,
        host,
        device,
        parallel_to_slower_half=parallel / max(host, device),
        saved_percent=100 * (1 - parallel / sequential),
        startup_seconds=median(run.command_seconds - run.restored.seconds for pair in pairs for run in pair),
        rounds=rounds,
    )
