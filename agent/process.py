"""The agent as a process: the real kubelet, probes, logs and metrics."""

import asyncio
from collections.abc import Collection

from agent.configurator import Configurator
from agent.engines.hami.files import HamiFiles
from agent.engines.injection import Injector
from agent.hardware.bounded import CALL_SECONDS
from agent.hardware.interface import GpuHardware
from agent.health.store import FaultFile
from agent.health.xids import APPLICATION_XIDS
from agent.journal import Journal
from agent.kubelet.directory import KubeletDirectory
from agent.kubelet.dra_link import GrpcDraLink
from agent.kubelet.link import GrpcKubeletLink
from agent.metrics import NodeMetrics
from agent.obstacle import NOT_RESPONDING
from agent.run import run_agent
from gpuplane.kube.errors import ApiError
from gpuplane.process.run import Process
from gpuplane.tasks import TaskScope

# How many times a call's own limit the whole driver may hang, before a restart of the agent is worth a try.
STUCK_CALLS = 4


async def serve_node(
    process: Process,
    *,
    node: str,
    hardware: GpuHardware,
    directory: KubeletDirectory,
    injector: Injector | None = None,
    hami_files: HamiFiles | None = None,
    application_xids: Collection[int] = APPLICATION_XIDS,
    call_seconds: float = CALL_SECONDS,
) -> None:
    status, journal, loop = process.status, Journal(), asyncio.get_running_loop()
    stuck_since: float | None = None

    def stuck() -> str | None:
        """One GPU that hangs is its own fault. A restart for its sake would only disturb the others."""
        if stuck_since is not None and loop.time() - stuck_since >= STUCK_CALLS * call_seconds:
            return "the driver does not return from a call; see the kernel log"
        return None

    async with TaskScope() as scope:
        link, dra = GrpcKubeletLink(directory, scope), GrpcDraLink(directory, scope)
        metrics = NodeMetrics(node, link, dra)

        def observe(configurator: Configurator) -> None:
            nonlocal stuck_since
            problem = configurator.report().driver_problem
            stuck_since = (
                (stuck_since or loop.time()) if problem and problem.reason == NOT_RESPONDING else None
            )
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
        status.alive_unless(stuck)
        status.before_scrape(metrics.refresh)
        status.collect(metrics.collect)
        await run_agent(
            client=process.client,
            node=node,
            hardware=hardware,
            kubelet=link,
            dra=dra,
            injector=injector,
            hami_files=hami_files,
            fault_store=FaultFile(directory.plugins),
            application_xids=application_xids,
            call_seconds=call_seconds,
            observer=observe,
            on_report=on_report,
        )
