"""Alibaba's cluster-trace-gpu-v2023 (Weng et al., USENIX ATC 2023), which the user downloads."""

import re
from collections import Counter
from pathlib import Path

from fakes.nvml.machine import MAX_GPUS
from simulator.convert.replay import POOL, NodeShape
from simulator.scenario.source import ScenarioError, quoted
from simulator.scenario.table import Row, read_table
from simulator.scenario.trace import Job
from simulator.scenario.workloads import slug

CREDIT = "Alibaba's cluster-trace-gpu-v2023 (Weng et al., USENIX ATC 2023)"


def read_jobs(path: Path) -> tuple[list[Job], int]:
    """The Pods that ask for GPUs, and how many others there are."""
    rows = list(read_table(path, ("name", "num_gpu", "creation_time", "deletion_time"), _job))
    jobs = [job for job in rows if job]
    if not jobs:
        raise ScenarioError(f"{path}: no row has a num_gpu above 0")
    # Or a part of the trace would replay the idle months before it.
    first = min(job.start for job in jobs)
    return [job._replace(start=job.start - first) for job in jobs], len(rows) - len(jobs)


def _job(row: Row) -> Job | None:
    # A part of a GPU has num_gpu 1, and so becomes a whole card.
    if not (gpus := row.whole("num_gpu", 0, MAX_GPUS)):
        return None
    # Not from scheduled_time: Pods that never got a node lack it, and they are demand too.
    start, end = row.seconds("creation_time"), row.seconds("deletion_time")
    if end < start:
        raise ValueError("deletion_time: is before creation_time")
    return Job(row.line, slug(row.cells["name"]), POOL, gpus, start, end - start)


def read_nodes(path: Path) -> Counter[NodeShape]:
    nodes = Counter(filter(None, read_table(path, ("gpu", "model"), _node)))
    if not nodes:
        raise ScenarioError(f"{path}: no row has a gpu above 0")
    return nodes


def _node(row: Row) -> NodeShape | None:
    if not (gpus := row.whole("gpu", 0, MAX_GPUS)):
        return None
    model = row.cells["model"]
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9 ._-]{0,62}", model):
        raise ValueError(f"model: {quoted(model)} is not the name of a GPU model")
    return NodeShape(model.upper(), gpus)
