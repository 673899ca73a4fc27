"""Converts and replays Alibaba's cluster-trace-gpu-v2023 (Weng et al., USENIX ATC 2023). Exits 1 on a miss.

python -m benchmarks.trace openb_pod_list_default.csv
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.figure import GIB, Figure, conclude
from benchmarks.scale import simulate

# Of openb_pod_list_default.csv.
JOBS, DAYS, PEAK_GPUS = 7064, 149, 71


def figures(pods: Path) -> list[Figure]:
    with tempfile.TemporaryDirectory(prefix="gpuplane-") as folder:
        convert = [
            sys.executable,
            "-m",
            "gpuplane",
            "sim",
            "convert",
            "alibaba",
            "--dir",
            folder,
            "--",
            str(pods),
        ]
        if status := subprocess.run(convert, stdout=sys.stderr, check=False).returncode:
            sys.exit(status)
        run = simulate(f"{folder}/scenario.yaml")
    report = run.report
    (pool,) = report.pools.values()
    return [
        Figure("Trace: violations", len(report.violations), at_most=0),
        Figure("Trace: jobs that ran to their end", report.pods.succeeded, at_least=JOBS),
        Figure("Trace: days", report.virtual_seconds / 86400, at_least=DAYS),
        # With room for all, a Pod only waits for the requests that place it.
        Figure("Trace: longest queue wait, seconds", report.queue_wait.max, at_most=1),
        Figure("Trace: peak GPUs in use, on the hardware", report.peak_gpus_in_use, PEAK_GPUS, PEAK_GPUS),
        Figure("Trace: peak GPUs in use, in the pool's status", pool.peak_used, PEAK_GPUS, PEAK_GPUS),
        Figure("Trace: seconds", run.seconds, at_most=60),
        Figure("Trace: peak GiB", run.peak_bytes / GIB),
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.trace", description=__doc__.split("\n")[0])
    parser.add_argument("pods", type=Path, help="your download of openb_pod_list_default.csv")
    conclude(figures(parser.parse_args().pods))
