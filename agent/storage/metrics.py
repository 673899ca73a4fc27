"""The volume group and the catalog as metrics. The sidecars and the kubelet count and time the calls."""

import asyncio
import logging
from collections import Counter
from collections.abc import Iterator, Sequence

from prometheus_client.core import GaugeMetricFamily, Metric

from agent.storage.catalog.keeper import Keeper
from agent.storage.catalog.model import Catalog
from agent.storage.host import HostError
from agent.storage.lun.errors import LunError
from agent.storage.lun.group import Capacity
from agent.storage.lun.opening import Lun
from agent.storage.node.service import VolumeState

log = logging.getLogger(__name__)

# Less than Prometheus waits for a scrape.
REFRESH_SECONDS = 8.0


class LunMetrics:
    def __init__(self, lun: Lun) -> None:
        self._group = lun.group
        self._keeper = Keeper(lun.store)
        self._seen: tuple[Capacity, Catalog] | None = None
        self._look: asyncio.Task[None] | None = None

    async def refresh(self) -> None:
        """Scrapes share one look, which a slow LUN may take longer over than any of them waits."""
        if self._look is None or self._look.done():
            self._seen, self._look = None, asyncio.create_task(self._read())
        await asyncio.wait([self._look], timeout=REFRESH_SECONDS)

    async def _read(self) -> None:
        try:
            self._seen = await self._group.capacity(), await self._keeper.read()
        except (LunError, HostError, OSError) as error:
            log.warning("no figures of the LUN in this scrape: %s", error)

    def collect(self) -> Iterator[Metric]:
        if self._seen is None:
            return
        capacity, catalog = self._seen
        promised = sum(volume.size for volume in catalog.volumes.values())
        depth = max((len(catalog.chain_of(volume)) for volume in catalog.volumes), default=0)
        for name, meaning, value in (
            ("gpuplane_csi_group_size_bytes", "The volume group's size.", capacity.total),
            ("gpuplane_csi_group_free_bytes", "What thin volumes can still grow into.", capacity.free),
            ("gpuplane_csi_provisioned_bytes", "The sum of the volumes' sizes.", promised),
            ("gpuplane_csi_volumes", "Volumes in the catalog.", len(catalog.volumes)),
            ("gpuplane_csi_snapshots", "Snapshots in the catalog.", len(catalog.snapshots)),
            ("gpuplane_csi_deepest_chain_layers", "The most layers that any volume has.", depth),
            ("gpuplane_csi_retired_layers", "Layers that are yet to be wiped.", len(catalog.retired)),
        ):
            yield GaugeMetricFamily(name, meaning, value)


def node_metrics(volumes: Sequence[VolumeState]) -> Iterator[Metric]:
    staged = GaugeMetricFamily("gpuplane_csi_staged_volumes", "On this node.", labels=["export", "role"])
    for labels, count in Counter((v.export, "owner" if v.owned else "peer") for v in volumes).items():
        staged.add_metric(labels, count)
    yield staged
    for name, meaning, counted in (
        ("gpuplane_csi_starved_volumes", "In need of room that the group lacks.", "short_of_room"),
        ("gpuplane_csi_paused_volumes", "With a write that has outrun their room.", "paused"),
        ("gpuplane_csi_troubled_volumes", "With an abnormal volume condition.", "trouble"),
    ):
        yield GaugeMetricFamily(name, meaning, sum(bool(getattr(volume, counted)) for volume in volumes))
