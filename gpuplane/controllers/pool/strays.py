"""Pods that still wait for a GPUPool whose name has passed to another namespace.

A resource name carries no namespace, so the scheduler would put them on the new pool's GPUs.
"""

from collections.abc import Callable

from gpuplane.api.core import Pod
from gpuplane.api.node_state import Problem
from gpuplane.api.pod_requests import pool_requests
from gpuplane.api.pool import PoolRef
from gpuplane.controllers.cache import Cache


class StrayPods:
    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        # By the pool's name, then by namespace: how many Pods wait.
        self._waiting: dict[str, dict[str, int]] = {}
        self._on_gone: list[Callable[[str], None]] = []
        cache.pods.on_change(self._on_pod)

    def on_gone(self, callback: Callable[[str], None]) -> None:
        """It is called with a pool's name when another namespace's last stray Pod has gone."""
        self._on_gone.append(callback)

    def problem(self, ref: PoolRef) -> Problem | None:
        others = [name for name in self._waiting.get(ref.name, ()) if ref.namespace not in ("", name)]
        if not others:
            return None
        return Problem(
            "StrayPods",
            f"Pods in the namespace {min(others)} wait for an earlier pool named {ref.name}, and would get "
            "this GPU; delete them, or give the pool another name",
        )

    def _on_pod(self, old: Pod | None, new: Pod | None) -> None:
        for ref in _awaited(new):
            counts = self._waiting.setdefault(ref.name, {})
            counts[ref.namespace] = counts.get(ref.namespace, 0) + 1
        for ref in _awaited(old):
            self._waiting[ref.name][ref.namespace] -= 1
            if not self._waiting[ref.name][ref.namespace]:
                self._forget(ref)

    def _forget(self, ref: PoolRef) -> None:
        del self._waiting[ref.name][ref.namespace]
        if not self._waiting[ref.name]:
            del self._waiting[ref.name]
        if any(pool.ref != ref for pool in self._cache.pools.named(ref.name)):
            for callback in self._on_gone:
                callback(ref.name)


def _awaited(pod: Pod | None) -> list[PoolRef]:
    if pod is None or pod.spec.node_name or pod.status.finished or pod.metadata.deletion_timestamp:
        return []
    return [claim.seen_from(pod.metadata.namespace) for claim in pool_requests(pod.spec) if not claim.cluster]
