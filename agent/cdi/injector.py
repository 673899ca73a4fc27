"""The injector that answers with CDI names, and keeps the specs behind them true."""

import asyncio
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from agent.cdi.folder import SpecFolder
from agent.cdi.names import DRIVER, device_name, qualified
from agent.cdi.source import CDI_UNAVAILABLE, EditSource
from agent.cdi.spec import Device, Edits
from agent.engines.injection import VISIBLE_DEVICES, ContainerAllocation, Part
from agent.hardware.interface import Partition
from agent.obstacle import Obstacle
from agent.own_thread import on_own_thread
from gpuplane.api.node_state import Problem

PREPARE_SECONDS = 10.0
# Tells NVIDIA's runtime, where a Pod runs under it, to add nothing of its own.
_NOTHING = "void"

Layouts = Mapping[str, Sequence[Partition] | None]


class CdiInjector:
    def __init__(self, source: EditSource, folder: Path, *, marker: Path | None) -> None:
        """`marker` is a directory that exists while a device plugin's Pods may hold our names."""
        self._source = source
        self._folder = SpecFolder(folder)
        self._marker = marker
        self._work: Future[dict[str, Problem]] | None = None
        self._problems: dict[str, Problem] = {}

    async def prepare(
        self, layouts: Layouts, driver_version: str, by_cdi: Collection[str] = ()
    ) -> dict[str, Problem]:
        wanted = dict(layouts)
        if not driver_version:
            # With NVML closed, nothing is known that could prove a spec wrong, or a GPU gone.
            return {uuid: problem for uuid, problem in self._problems.items() if wanted.get(uuid)}
        # A call that has not returned may yet write, so no second one is started beside it.
        if self._work is None or self._work.done():
            work = self._work = on_own_thread(lambda: self._write(wanted, driver_version))
            with suppress(TimeoutError):
                async with asyncio.timeout(PREPARE_SECONDS):
                    self._problems = await asyncio.wrap_future(work)
                return self._problems
        stuck = f"writing CDI specs in {self._folder.path} hangs; check the node's file systems"
        self._problems = {uuid: Problem(CDI_UNAVAILABLE, stuck) for uuid, parts in wanted.items() if parts}
        return self._problems

    def inject(self, parts: Sequence[Part]) -> ContainerAllocation:
        names = dict.fromkeys((DRIVER, *map(device_name, parts)))
        # Here as well as in the spec: a runtime with CDI off would leave an image's `all` in force.
        return ContainerAllocation({VISIBLE_DEVICES: _NOTHING}, tuple(map(qualified, names)))

    def _write(self, layouts: Layouts, version: str) -> dict[str, Problem]:
        # The marker serves only a later change of setting, so failing to keep it stops nothing.
        with suppress(OSError):
            if self._marker and any(layouts.values()):
                self._marker.mkdir(exist_ok=True)
            elif self._marker and not layouts:
                self._marker.rmdir()
        problems = {}
        for uuid, partitions in layouts.items():
            if partitions:
                try:
                    self._folder.write(uuid, self._devices(uuid, partitions))
                except Obstacle as obstacle:
                    problems[uuid] = obstacle.problem
        # What could not be renewed goes too: its old numbers may open something else by now.
        kept = [uuid for uuid, parts in layouts.items() if (parts is None or parts) and uuid not in problems]
        self._folder.keep_only([DRIVER, *kept])
        if not any(layouts.values()) and not any(map(self._folder.has, kept)):
            self._folder.keep_only(())
            return {}
        try:
            edits = self._source.driver(version)
            edits = replace(edits, env=(*edits.env, f"{VISIBLE_DEVICES}={_NOTHING}"))
            self._folder.write(DRIVER, [Device(DRIVER, edits)])
        except Obstacle as obstacle:
            # The old file stays. It opens no GPU, and containers can restart while its paths exist.
            return {uuid: obstacle.problem for uuid, parts in layouts.items() if parts} | problems
        return problems

    def _devices(self, uuid: str, partitions: Sequence[Partition]) -> list[Device]:
        return [
            Device(device_name(Part(uuid, partition)), Edits(env=(_label(partition),), device_nodes=nodes))
            for partition, nodes in zip(partitions, self._source.nodes(partitions), strict=True)
        ]


def _label(partition: Partition) -> str:
    """Lets a container tell what it has. One variable each, as the runtime does not join values."""
    place = "" if partition.start is None else f"_{partition.start}"
    return f"GPUPLANE_DEVICE_{partition.minor}{place}={partition.uuid}"
