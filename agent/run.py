"""One node's agent, put together."""

import asyncio
from collections.abc import Callable, Collection

from agent.assignments import Assignments, Wish
from agent.configurator import Configurator
from agent.debounce import Debouncer
from agent.engines.device_plugin import DevicePluginEngine
from agent.engines.dra.engine import DraEngine
from agent.engines.dra.link import DraLink
from agent.engines.hami.engine import HamiEngine
from agent.engines.hami.files import HamiFiles
from agent.engines.injection import EnvironmentInjector, Injector
from agent.engines.interface import Engine
from agent.engines.plugin import KubeletLink
from agent.hardware.bounded import CALL_SECONDS, BoundedHardware
from agent.hardware.interface import Gpu, GpuHardware, HardwareEvent
from agent.health.monitor import Monitor
from agent.health.store import FaultStore
from agent.health.xids import APPLICATION_XIDS
from agent.reporter import Reporter
from gpuplane.api import names
from gpuplane.api.pool import Backend
from gpuplane.kube.client import Client
from gpuplane.kube.errors import ApiError
from gpuplane.tasks import TaskScope, run_together

# Longer than the gap between a busy controller's writes to one node, so that they make one pass.
QUIET_SECONDS = 0.3
LONGEST_WAIT_SECONDS = 3.0
CLOSE_SECONDS = 2.0


async def run_agent(
    *,
    client: Client,
    node: str,
    hardware: GpuHardware,
    kubelet: KubeletLink,
    dra: DraLink | None = None,
    injector: Injector | None = None,
    hami_files: HamiFiles | None = None,
    fault_store: FaultStore | None = None,
    application_xids: Collection[int] = APPLICATION_XIDS,
    call_seconds: float = CALL_SECONDS,
    observer: Callable[[Configurator], None] | None = None,
    on_report: Callable[[ApiError | None], None] | None = None,
) -> None:
    """Runs until cancelled. Serving never waits on a write, so it goes on while the API server is away.

    `observer` is called after each pass, and whenever the kubelet has been told something. `on_report` is
    called with the result of each attempt to report.
    """
    loop = asyncio.get_running_loop()
    changes = Debouncer(quiet=QUIET_SECONDS, at_most=LONGEST_WAIT_SECONDS)
    running: Configurator | None = None

    def on_change() -> None:
        changes.poke()
        if running:
            running.reconsider()

    def on_event(event: HardwareEvent) -> None:
        if running and running.hear(event):
            changes.poke()

    def on_any_thread(event: HardwareEvent) -> None:
        loop.call_soon_threadsafe(on_event, event)

    async with TaskScope() as scope:
        assignments = Assignments(client, node, scope=scope, on_change=on_change)
        reporter = Reporter(client, node, scope=scope, on_change=changes.poke)
        await assignments.wait_synced()
        await reporter.wait_synced()

        def wish_for(gpu: Gpu) -> Wish:
            return assignments.wish(names.device_name(node, gpu.hardware.pci.address), gpu.hardware.uuid)

        def on_outcome() -> None:
            reporter.poke()
            if observer:
                observer(configurator)

        bounded = BoundedHardware(hardware, call_seconds=call_seconds)
        monitor = Monitor(
            bounded,
            node=node,
            clock=client.clock,
            previous=reporter.stored(),
            store=fault_store,
            application_xids=application_xids,
            tokens=assignments.recheck_tokens,
            request=reporter.release_request,
        )
        injector = injector or EnvironmentInjector()
        claims = dra and DraEngine(
            dra,
            client,
            node,
            monitor,
            checkpoint=kubelet.checkpoint,
            scope=scope,
            on_offered=on_outcome,
            on_release=changes.poke,
        )
        endpoints = DevicePluginEngine(
            kubelet,
            injector,
            on_offered=on_outcome,
            is_foreign=lambda name: bool(claims and claims.serves(name)),
        )
        engines: dict[Backend, Engine] = {
            Backend.DEVICE_PLUGIN: endpoints,
            Backend.HAMI: HamiEngine(endpoints, injector, hami_files, scope=scope, on_change=changes.poke),
            **({Backend.DRA: claims} if claims else {}),
        }
        running = configurator = Configurator(
            bounded,
            monitor,
            engines,
            injector,
            wish_for=wish_for,
            previous=reporter.stored(),
            recorded_modes=lambda: reporter.stored().original_mig_modes,
        )
        hardware.listen(on_any_thread)
        try:
            again_in = await configurator.reconcile()
            scope.spawn(reporter.run(configurator, on_report))
            while True:
                on_outcome()
                await changes.wait(again_in)
                again_in = await configurator.reconcile()
        finally:
            await run_together(*(engine.close() for engine in engines.values()))
            await bounded.close_within(CLOSE_SECONDS)
            hardware.listen(None)
