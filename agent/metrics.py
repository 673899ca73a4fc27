"""The node's GPUs as metrics, keyed by UUID so that they join with those of NVIDIA's DCGM exporter."""

import logging
from collections.abc import Iterator
from itertools import product

from prometheus_client.core import GaugeMetricFamily, Metric

from agent.configurator import Configurator
from agent.engines.dra import record
from agent.engines.dra.link import DraLink
from agent.engines.plugin import HeldDevices, KubeletLink, parse_device_id
from gpuplane.api import names

log = logging.getLogger(__name__)


class NodeMetrics:
    def __init__(self, node: str, kubelet: KubeletLink, dra: DraLink) -> None:
        # None until the first pass has run. Until then nothing is known, and so nothing is said.
        self.source: Configurator | None = None
        self._node = node
        self._kubelet = kubelet
        self._dra = dra
        self._held: list[HeldDevices] = []
        self._claims: tuple[record.Entry, ...] = ()

    async def refresh(self) -> None:
        try:
            self._held = await self._kubelet.held_devices()
        except OSError as error:
            log.debug("no Pods in this scrape: %s", error)
            self._held = []
        try:
            content = await self._dra.load()
            self._claims = record.decode(content) if content else ()
        except (OSError, ValueError) as error:
            log.debug("no claims in this scrape: %s", error)
            self._claims = ()

    def collect(self) -> Iterator[Metric]:
        if self.source is None:
            return
        report = self.source.report()
        yield GaugeMetricFamily(
            "gpuplane_agent_driver_ready", "1 if NVML works.", report.driver_problem is None
        )
        yield GaugeMetricFamily(
            "gpuplane_agent_toolkit_ready",
            "1 if the node has NVIDIA's container toolkit.",
            report.toolkit_problem is None,
        )
        info = GaugeMetricFamily(
            "gpuplane_gpu_info",
            "A GPU, its GPUDevice and its pool. Always 1.",
            labels=["uuid", "node", "device", "product", "pool", "pool_namespace"],
        )
        healthy = GaugeMetricFamily(
            "gpuplane_gpu_healthy", "0 if the GPU, or one of its MIG instances, has a fault.", labels=["uuid"]
        )
        for gpu in report.gpus:
            card, target = gpu.hardware, self.source.target_of(gpu.hardware.uuid)
            pool = (target.pool.name, target.pool.namespace) if target else ("", "")
            device = names.device_name(self._node, card.pci.address)
            info.add_metric([card.uuid, self._node, device, card.product, *pool], 1)
            healthy.add_metric([card.uuid], not gpu.faults)
        yield from (info, healthy, self._pod_units())

    def _pod_units(self) -> Metric:
        units: dict[tuple[str, ...], set[str]] = {}
        for held in self._held:
            # By the resource, since a GPU that has moved on still runs the Pods of its last pool.
            if held.resource_name.startswith((names.NAMESPACED_PREFIX, names.CLUSTER_PREFIX)):
                pool = held.resource_name.partition("/")[2]
                for unit in held.ids:
                    units.setdefault((parse_device_id(unit)[0], pool, held.namespace, held.pod), set()).add(
                        unit
                    )
        for entry in self._claims:
            for pod, grant in product(entry.pods, entry.grants):
                place = grant.key.place
                units.setdefault((place.gpu_uuid, place.pool_name, *pod.split("/", 1)), set()).add(
                    grant.device
                )
        metric = GaugeMetricFamily(
            "gpuplane_gpu_pod_units",
            "The units of a GPU that a Pod holds.",
            labels=["uuid", "pool", "pod_namespace", "pod"],
        )
        for labels, ids in sorted(units.items()):
            metric.add_metric(labels, len(ids))
        return metric
