"""The GPUs that are ready for the kubelet, and what the engines are told of them."""

from collections.abc import Mapping
from dataclasses import dataclass

from agent.assignments import Target, Wish
from agent.engines.interface import Engine, Serving
from agent.hardware.interface import Gpu, Partition
from agent.health.monitor import Monitor
from gpuplane.api.node_state import Offer
from gpuplane.api.pool import Backend, Strategy


@dataclass(slots=True)
class Served:
    gpu: Gpu
    target: Target
    partitions: tuple[Partition, ...]
    # Its partitions are to be read again.
    unverified: bool = False
    # It has been out of order, and takes no Pod until they have been.
    shaken: bool = False


class Offers:
    def __init__(self, engines: Mapping[Backend, Engine], monitor: Monitor) -> None:
        self.served: dict[str, Served] = {}
        self.engines = engines
        self._monitor = monitor

    def follow(self, wishes: Mapping[str, Wish]) -> dict[str, None]:
        """Drop each GPU that is no longer wanted in its pool, and return their UUIDs."""
        dropped: dict[str, None] = {}
        for uuid, served in list(self.served.items()):
            target = wishes[uuid].target if uuid in wishes else None
            if target and target.pool_uid == served.target.pool_uid:
                served.target = target
            else:
                del self.served[uuid]
                dropped[uuid] = None
        return dropped

    def backends(self) -> dict[Backend, None]:
        return {served.target.layout.backend: None for served in self.served.values()}

    def narrow(self) -> None:
        for backend, engine in self.engines.items():
            engine.narrow(self._servings(backend))

    async def publish(self) -> None:
        for backend, engine in self.engines.items():
            await engine.offer(self._servings(backend))

    def delivery(self, served: Served) -> Offer | None:
        """None while the kubelet is about to be told."""
        target, serving = served.target, self._serving(served)
        engine = self.engines[target.layout.backend]
        if hindrance := engine.hindrance(serving):
            return Offer(target.pool_uid, hindrance)
        return Offer(target.pool_uid, cordoned=target.cordoned) if engine.has_offered(serving) else None

    def _servings(self, backend: Backend) -> list[Serving]:
        return [
            self._serving(s) for _, s in sorted(self.served.items()) if s.target.layout.backend is backend
        ]

    def _serving(self, served: Served) -> Serving:
        gpu, target, monitor = served.gpu, served.target, self._monitor
        resource = target.layout.resource
        health = monitor.ledger.health(gpu, resource.mig_profile)
        broken = served.shaken or health.failure or monitor.survey.toolkit_problem
        return Serving(
            gpu.hardware.uuid,
            target.pool_uid,
            target.resource_name,
            served.partitions,
            resource.slices_per_unit,
            healthy=not (broken or target.cordoned),
            failed_starts=health.failed_starts,
            locality=gpu.locality,
            pack=target.layout.scheduling.strategy is Strategy.BIN_PACK,
            backend=target.layout.backend,
            pool_name=target.pool.name,
            product=gpu.hardware.product,
            memory_mib=gpu.hardware.memory_mib,
            pci_address=gpu.hardware.pci.address,
            pool_namespace=target.pool.namespace,
            cordoned=target.cordoned and not broken,
            shaken=served.shaken,
        )
