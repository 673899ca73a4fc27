"""Caching every device with its indexes: the leader's way, and as the official client's dicts.

Each runs in a process of its own, and lists from the API server's cache. CPU time leaves out the imports.
"""

import json
import os
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.cluster.usage import peak_bytes
from benchmarks.figure import MIB, Figure
from gpuplane.api import names

ROUNDS = 3


class Cost(NamedTuple):
    devices: int
    cpu_seconds: float
    peak_bytes: int


def measure(kubeconfig: Path) -> list[Figure]:
    def run(side: str) -> Cost:
        command = [sys.executable, "-m", __name__, side, str(kubeconfig)]
        return Cost(*json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout))

    pairs = [(run("ours"), run("official")) for _ in range(ROUNDS)]
    ours, official = (
        sorted(side, key=lambda cost: cost.cpu_seconds)[ROUNDS // 2] for side in zip(*pairs, strict=True)
    )
    assert ours.devices == official.devices
    return [
        Figure("Leader's device cache: CPU, s", ours.cpu_seconds),
        Figure("Official client's dicts: CPU, s", official.cpu_seconds),
        Figure("Leader's device cache: peak MiB", ours.peak_bytes / MIB),
        Figure("Official client's dicts: peak MiB", official.peak_bytes / MIB),
        Figure(
            "Cache against the official client: CPU", ours.cpu_seconds / official.cpu_seconds, at_most=0.5
        ),
        Figure(
            "Cache against the official client: memory", ours.peak_bytes / official.peak_bytes, at_most=0.5
        ),
    ]


def _ours(kubeconfig: Path) -> Cost:
    import uvloop

    from gpuplane.controllers.manager import Leadership
    from gpuplane.controllers.settings import ControllerSettings
    from gpuplane.kube.credentials import from_kubeconfig
    from gpuplane.tasks import TaskScope

    async def load() -> Cost:
        async with from_kubeconfig(kubeconfig).connect() as client, TaskScope() as scope:
            began = time.process_time()
            # With every controller's indexes and change handlers.
            devices = Leadership(client, ControllerSettings()).cache.devices
            scope.spawn(devices.run())
            await devices.wait_synced()
            return Cost(len(devices.values()), time.process_time() - began, peak_bytes(os.getpid()))

    return uvloop.run(load())


def _official(kubeconfig: Path) -> Cost:
    from kubernetes import client, config

    api = client.CustomObjectsApi(config.new_client_from_config(str(kubeconfig)))
    began = time.process_time()
    listed: Any = api.list_cluster_custom_object(
        names.GROUP, names.VERSION, "gpudevices", resource_version="0"
    )
    devices, by_node, by_pool = {}, defaultdict(list), defaultdict(list)
    for device in listed["items"]:
        devices[device["metadata"]["name"]] = device
        by_node[device["status"]["nodeName"]].append(device)
        by_pool[device["metadata"].get("annotations", {}).get(names.ASSIGNMENT)].append(device)
    return Cost(len(devices), time.process_time() - began, peak_bytes(os.getpid()))


if __name__ == "__main__":
    print(json.dumps({"ours": _ours, "official": _official}[sys.argv[1]](Path(sys.argv[2]))))
