"""Who has each GPU, as of one pass."""

from collections.abc import Collection, Iterable

from agent.engines.interface import Engine, Holder
from agent.hardware.bounded import BoundedHardware
from agent.hardware.interface import Gpu
from agent.obstacle import Obstacle
from gpuplane.api.node_state import BACKEND_CONFLICT
from gpuplane.api.pool import Backend

DRAINING = "Draining"
MOST_NAMED = 64


class Holding:
    """Ask only after withdrawing: then the list of a withdrawn GPU's holders is sure not to grow."""

    def __init__(
        self, engines: Collection[Engine], hardware: BoundedHardware | None, *, serving: Iterable[Backend]
    ) -> None:
        """Without `hardware`, another plugin's MIG devices cannot be traced to their GPU.

        `serving` are the backends that have a GPU on offer, and so may get more holders at any moment.
        """
        self._serving = list(serving)
        self._engines = engines
        self._hardware = hardware
        self._all: list[Holder] | Obstacle | None = None

    async def of(self, gpu: Gpu) -> list[Holder]:
        """Raises `Obstacle`."""
        holders = await self._everyone()
        uuids = {gpu.hardware.uuid}
        foreign = gpu.mig_enabled and any(holder.uuid.startswith("MIG-") for holder in holders)
        if foreign and self._hardware:
            uuids.update(await self._hardware.mig_devices(gpu.hardware.uuid))
        return [holder for holder in holders if holder.uuid in uuids]

    async def require_free(self, gpu: Gpu, *, unless_under: str | None, then: str) -> None:
        """The kubelet books each resource apart, so it is for us to keep two pools off one GPU."""
        if others := [holder for holder in await self.of(gpu) if holder.pool_tag != unless_under]:
            listed = _listed(others)
            raise Obstacle(DRAINING, f"still held from before this assignment by {listed}; {then} after that")

    async def take_node(self, backend: Backend) -> None:
        """Raises `Obstacle` while another backend offers or holds any of the node's GPUs."""
        rule = f"a node runs one backend, so this GPU joins its {backend} pool"
        if others := [holder for holder in await self._everyone() if holder.backend not in (None, backend)]:
            theirs = " and ".join(sorted({str(holder.backend) for holder in others}))
            raise Obstacle(
                BACKEND_CONFLICT,
                f"GPUs of the node are still held under {theirs} by {_listed(others)}; {rule} after that",
            )
        if other := next((other for other in self._serving if other is not backend), None):
            raise Obstacle(BACKEND_CONFLICT, f"the node still offers GPUs under {other}; {rule} after that")
        self._serving = [backend]

    async def names(self, gpu: Gpu, only_starts: Collection[int] = ()) -> tuple[str, ...]:
        """For people. An empty answer means that nothing holds it, so a failure has to say something."""
        try:
            holders = await self.of(gpu)
        except Obstacle:
            return ("any Pod, as the agent cannot find out which",)
        named = {h.name for h in holders if not only_starts or h.start is None or h.start in only_starts}
        return tuple(sorted(named)[:MOST_NAMED])

    async def _everyone(self) -> list[Holder]:
        """A failure is kept too, or a kubelet that hangs would cost its deadline once for each GPU."""
        if self._all is None:
            try:
                self._all = [holder for engine in self._engines for holder in await engine.holders()]
            except Obstacle as obstacle:
                self._all = obstacle
        if isinstance(self._all, Obstacle):
            raise self._all
        return self._all


def _listed(holders: Iterable[Holder]) -> str:
    names = sorted({holder.name for holder in holders})
    return ", ".join(names[:3]) + (" and others" if names[3:] else "")
