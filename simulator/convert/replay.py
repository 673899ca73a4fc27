"""A scenario that replays a list of jobs on one pool of whole cards."""

import csv
import heapq
import io
from collections import Counter
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import yaml

from fakes.nvml.models import MODELS
from simulator.scenario.trace import COLUMNS, Job

POOL = "jobs"
TRACE_FILE = "jobs.csv"
NODE_GPUS = 8
# Whole cards are alike to a job, so the model changes nothing.
MODEL = "A100-80GB"


class NodeShape(NamedTuple):
    model: str
    gpus: int


def end_of(job: Job) -> float:
    return job.start + (job.duration or 0)


def peak_demand(jobs: Sequence[Job]) -> int:
    """The most GPUs in use at once if no job waits."""
    changes = sorted([*((job.start, job.units) for job in jobs), *((end_of(j), -j.units) for j in jobs)])
    return max(accumulate(change for _, change in changes))


def _node_size(jobs: Sequence[Job]) -> int:
    return max(NODE_GPUS, *(job.units for job in jobs))


def roomy_fleet(jobs: Sequence[Job]) -> Counter[NodeShape]:
    """More than the peak, as a job needs its GPUs on one node: what packing them takes, and a spare node."""
    size = _node_size(jobs)
    # By how many GPUs they have free, the nodes.
    nodes: list[dict[int, None]] = [{} for _ in range(size + 1)]
    free: list[int] = []
    running: list[tuple[float, int, int]] = []

    def change(node: int, by: int) -> None:
        nodes[free[node]].pop(node, None)
        free[node] += by
        nodes[free[node]][node] = None

    for job in sorted(jobs, key=lambda job: job.start):
        while running and running[0][0] < job.start:
            change(*heapq.heappop(running)[1:])
        fullest = next((node for alike in nodes[job.units :] for node in alike), len(free))
        if fullest == len(free):
            free.append(size)
        change(fullest, -job.units)
        heapq.heappush(running, (end_of(job), fullest, job.units))
    return Counter({NodeShape(MODEL, size): len(free) + 1})


def fleet_of(gpus: int, jobs: Sequence[Job]) -> Counter[NodeShape]:
    size = _node_size(jobs)
    return +Counter(
        {NodeShape(MODEL, size): gpus // size, NodeShape(MODEL, gpus % size): int(gpus % size > 0)}
    )


def scaled_down(fleet: Counter[NodeShape], gpus: int) -> Counter[NodeShape]:
    """Exactly `gpus`, with the kinds of node in about the same proportions. The last may be cut short."""
    turns = sorted(((n + 0.5) / count, shape) for shape, count in fleet.items() for n in range(count))
    smaller: Counter[NodeShape] = Counter()
    for _, shape in turns:
        if gpus > 0:
            smaller[shape._replace(gpus=min(shape.gpus, gpus))] += 1
        gpus -= shape.gpus
    return smaller


def gpus_in(fleet: Counter[NodeShape]) -> int:
    return sum(shape.gpus * count for shape, count in fleet.items())


def trace_text(jobs: Sequence[Job]) -> str:
    text = io.StringIO()
    rows = csv.writer(text, lineterminator="\n")
    rows.writerow(COLUMNS)
    rows.writerows((j.name, j.pool, j.units, f"{j.start:.15g}", f"{j.duration:.15g}") for j in jobs)
    return text.getvalue()


def scenario_text(fleet: Counter[NodeShape], *, description: str) -> str:
    own = dict.fromkeys(shape.model for shape in fleet if shape.model not in MODELS)
    body = {
        "description": description,
        **({"models": [{"name": name} for name in own]} if own else {}),
        "fleet": [{"model": s.model, "nodes": count, "gpusPerNode": s.gpus} for s, count in fleet.items()],
        "pools": [{"name": POOL, "gpus": gpus_in(fleet), "scheduling": {"strategy": "BinPack"}}],
        "workloads": [{"trace": TRACE_FILE}],
    }
    return (
        yaml.safe_dump(body, sort_keys=False, default_flow_style=None, width=200)
        + "# Or renewing the leader's Lease every two seconds would be most of the run's work.\n"
        + "settings: {leaseSeconds: 86400}\n"
    )
