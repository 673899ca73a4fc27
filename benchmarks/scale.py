"""The simulator's speed, memory and writes against their targets. Exits 1 on a miss."""

import os
import subprocess
import sys
import time
from statistics import mean
from typing import NamedTuple

import msgspec

from benchmarks import write_cost
from benchmarks.figure import GIB, Figure, conclude
from simulator.report import Report

# About what scale-100k writes in all: controllers, agents, kubelets, scheduler, administrator and tenants.
FULL_SIZE_WRITES = 650_000


class Run(NamedTuple):
    report: Report
    # Of the whole process, from its start to its exit.
    seconds: float
    peak_bytes: int


def simulate(scenario: str) -> Run:
    """In a process of its own, as a user runs it."""
    print(f"running {scenario}", file=sys.stderr)
    began = time.perf_counter()
    command = [sys.executable, "-m", "gpuplane", "sim", "run", scenario, "-o", "json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert process.stdout
        output = process.stdout.read()
        usage = os.wait4(process.pid, 0)[2]
    seconds = time.perf_counter() - began
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return Run(msgspec.json.decode(output, type=Report), seconds, peak)


def real_write_cost() -> write_cost.WriteCost:
    print("measuring a real API server", file=sys.stderr)
    return write_cost.measure()


def figures() -> list[Figure]:
    # The machine's speed drifts, so the short measurements are made around the long one.
    before = real_write_cost()
    demo, first, second, full = map(simulate, ("demo", "scale-10k", "scale-10k", "scale-100k"))
    after, third = real_write_cost(), simulate("scale-10k")
    cost = write_cost.WriteCost(*map(mean, zip(before, after, strict=True)))
    tenth = sorted((first, second, third), key=lambda run: run.seconds)[1]
    writes = full.report.writes
    return [
        Figure("Real API server and etcd: CPU per write, ms", cost.cpu_seconds * 1000),
        Figure("Real API server and etcd: wall time per write, ms", cost.wall_seconds * 1000),
        Figure("demo: seconds", demo.seconds),
        Figure("scale-10k: seconds", tenth.seconds),
        Figure("scale-10k: peak GiB", tenth.peak_bytes / GIB),
        Figure("scale-100k: seconds", full.seconds),
        Figure("scale-100k: peak GiB", full.peak_bytes / GIB, at_most=3),
        Figure("scale-100k: violations", len(full.report.violations), at_most=0),
        Figure("scale-100k: GPUs assigned", full.report.assigned_devices, at_least=100_000),
        Figure("scale-100k: Pods running", full.report.pods.running, at_least=20_000),
        Figure(
            "Times faster than the real server's CPU time",
            FULL_SIZE_WRITES * cost.cpu_seconds / full.seconds,
            at_least=25,
        ),
        Figure(
            "Times faster than its wall time on all cores",
            FULL_SIZE_WRITES * cost.wall_seconds / full.seconds,
        ),
        # Without start-up, which would flatter the ratio.
        Figure("Ten times the fleet: time", full.report.wall_seconds / tenth.report.wall_seconds, at_most=12),
        Figure("Ten times the fleet: memory", full.peak_bytes / tenth.peak_bytes, at_most=12),
        Figure("Most writes to one GPUDevice", writes.most_per_device, at_most=4),
        Figure("Other writes per node", writes.others_per_node, at_most=8),
        Figure("Writes once settled, besides the Lease", writes.when_settled, at_most=0),
    ]


if __name__ == "__main__":
    conclude(figures())
