"""The agent as a process: the real kubelet, probes, logs and metrics."""

from agent.configurator import Configurator
from agent.hardware.interface import GpuHardware
from agent.hardware.watched import STUCK_SECONDS, WatchedHardware
from agent.journal import Journal
from agent.kubelet.directory import KubeletDirectory
from agent.kubelet.link import GrpcKubeletLink
from agent.metrics import NodeMetrics
from agent.run import run_agent
from gpuplane.kube.errors import ApiError
from gpuplane.process.run import Process
from gpuplane.tasks import TaskScope


async def serve_node(
    process: Process,
    *,
    node: str,
    hardware: GpuHardware,
    directory: KubeletDirectory,
    own_pod: str = "",
    stuck_seconds: float = STUCK_SECONDS,
) -> None:
    status, watched, journal = (
        process.status,
        WatchedHardware(hardware, stuck_seconds=stuck_seconds),
        Journal(),
    )
    async with TaskScope() as scope:
        link = GrpcKubeletLink(directory, scope, own_pod=own_pod)
        metrics = NodeMetrics(node, link)

        def observe(configurator: Configurator) -> None:
            metrics.source = configurator
            journal.note(configurator)

        unready: str | None = "waiting for the API server, or for a first look at the GPUs"

        def on_report(error: ApiError | None) -> None:
            nonlocal unready
            if error is None:
                unready = None
            elif unready or error.code in (401, 403, 404):
                unready = f"its report is not stored: {error}; check --node-name and its credentials"

        # A missing driver or kubelet is for conditions to tell. As unreadiness it would halt a rollout.
        status.ready_unless(lambda: unready)
        status.alive_unless(watched.stuck)
        status.before_scrape(metrics.refresh)
        status.collect(metrics.collect)
        await run_agent(
            client=process.client,
            node=node,
            hardware=watched,
            kubelet=link,
            observer=observe,
            on_report=on_report,
        )
