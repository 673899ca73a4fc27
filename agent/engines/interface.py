"""What the agent asks of a backend's engine."""

import hashlib
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple, Protocol

from agent.hardware.interface import Gpu, Locality, Partition
from gpuplane.api.node_state import Problem
from gpuplane.api.pool import Backend, PoolResource

KUBELET_UNAVAILABLE = "KubeletUnavailable"


class Serving(NamedTuple):
    """One GPU, ready to be offered under one pool."""

    gpu_uuid: str
    pool_uid: str
    resource_name: str
    partitions: tuple[Partition, ...]
    slices: int
    healthy: bool = True
    # The `start` of each MIG instance that has failed by itself.
    failed_starts: tuple[int, ...] = ()
    locality: Locality = Locality()
    # Under BinPack: fill one card before the next.
    pack: bool = False
    backend: Backend = Backend.DEVICE_PLUGIN
    pool_name: str = ""
    product: str = ""
    # The whole card's. 0 if NVML does not say.
    memory_mib: int = 0
    pci_address: str = ""
    # Empty for a ClusterGPUPool.
    pool_namespace: str = ""
    # Two of the reasons not to be `healthy`: a cordon and nothing else; and partitions that may not be there.
    cordoned: bool = False
    shaken: bool = False


class Holder(NamedTuple):
    """Something that has part of a GPU, and the pool under which it got it."""

    # The GPU's. Another device plugin's ids give a MIG device's instead.
    uuid: str
    pool_tag: str
    # A Pod's namespace/name, or a phrase such as "a Pod that is starting".
    name: str
    # The placement of the MIG instance, if it has one of ours.
    start: int | None = None
    # None under another device plugin, which keeps only this GPU from us.
    backend: Backend | None = None


@lru_cache(maxsize=64)
def pool_tag(pool_uid: str) -> str:
    """Short enough for a device id. A pool's slicing is immutable, so the tag stands for that as well."""
    return hashlib.sha256(pool_uid.encode()).hexdigest()[:8]


class Engine(Protocol):
    async def require_usable(self, gpu: Gpu, resource: PoolResource) -> None:
        """Raises `Obstacle` to keep a GPU from the kubelet, or to take it back.

        It is asked in each pass, before the GPU is touched, and polled for as long as it raises.
        """

    async def offer(self, servings: Sequence[Serving]) -> None:
        """Offer exactly these. From the moment it returns, no other GPU can be allocated."""

    def narrow(self, servings: Sequence[Serving]) -> None:
        """Like `offer`, for a change that only takes away: at once, also while an `offer` is under way."""

    def has_offered(self, serving: Serving) -> bool:
        """Whether the kubelet has been told of it."""

    def hindrance(self, serving: Serving) -> Problem | None:
        """What keeps it from the kubelet for more than a moment, if anything does."""

    async def holders(self) -> list[Holder]:
        """Who has a GPU now, or is about to. Raises `Obstacle` if that cannot be known."""

    async def close(self) -> None:
        """Stop serving without withdrawing anything, so that a restart disturbs no Pod."""
