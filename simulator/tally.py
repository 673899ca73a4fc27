"""What a run notes of pools and Pods as they change."""

import asyncio
from collections import Counter

from fakes.kubelet.runtime import RUN_SECONDS
from gpuplane.api.core import Pod
from gpuplane.api.pool import Pool


class Tally:
    def __init__(self) -> None:
        # By pool name: the most that `used` has shown.
        self.peaks: Counter[str] = Counter()
        # Pods that are on a node and will end by themselves.
        self.finite_pods = 0
        self._none_left = asyncio.Event()

    def on_pool(self, _: Pool | None, pool: Pool | None) -> None:
        if pool:
            self.peaks[pool.metadata.name] = max(self.peaks[pool.metadata.name], pool.status.capacity.used)

    def on_pod(self, old: Pod | None, new: Pod | None) -> None:
        self.finite_pods += _is_finite(new) - _is_finite(old)
        if not self.finite_pods:
            self._none_left.set()

    async def finite_pods_ended(self) -> None:
        if self.finite_pods:
            self._none_left.clear()
            await self._none_left.wait()


def _is_finite(pod: Pod | None) -> bool:
    return bool(
        pod and pod.spec.node_name and not pod.status.finished and RUN_SECONDS in pod.metadata.annotations
    )
