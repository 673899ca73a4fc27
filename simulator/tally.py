"""What a run notes of pools and Pods as they change."""

import asyncio
from collections import Counter

from fakes.dra.kinds import ClaimingPod
from fakes.kubelet.claims import NOT_PREPARED
from fakes.kubelet.runtime import RUN_SECONDS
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

    def on_pod(self, old: ClaimingPod | None, new: ClaimingPod | None) -> None:
        self.finite_pods += _is_finite(new) - _is_finite(old)
        if not self.finite_pods:
            self._none_left.set()

    async def finite_pods_ended(self) -> None:
        if self.finite_pods:
            self._none_left.clear()
            await self._none_left.wait()


def _is_finite(pod: ClaimingPod | None) -> bool:
    if pod and pod.status.reason == NOT_PREPARED:  # It may never start.
        return False
    return bool(
        pod and pod.spec.node_name and not pod.status.finished and RUN_SECONDS in pod.metadata.annotations
    )
