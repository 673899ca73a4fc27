"""How GPUs reach a container. Engines share it."""

from collections.abc import Collection, Mapping, Sequence
from enum import StrEnum
from typing import NamedTuple, Protocol

from agent.hardware.interface import Partition
from gpuplane.api.node_state import Problem
from gpuplane.api.pool import Backend

VISIBLE_DEVICES = "NVIDIA_VISIBLE_DEVICES"
# Their protocol has no other way to give a container anything.
ALWAYS_BY_CDI = (Backend.DRA,)


class Injection(StrEnum):
    ENV = "env"
    CDI = "cdi"


class Part(NamedTuple):
    gpu_uuid: str
    partition: Partition


class Mount(NamedTuple):
    container_path: str
    host_path: str
    read_only: bool


class ContainerAllocation(NamedTuple):
    envs: dict[str, str]
    cdi_devices: tuple[str, ...] = ()
    mounts: tuple[Mount, ...] = ()


class Injector(Protocol):
    async def prepare(
        self,
        layouts: Mapping[str, Sequence[Partition] | None],
        driver_version: str,
        by_cdi: Collection[str] = (),
    ) -> dict[str, Problem]:
        """Make the node ready to inject these partitions, by GPU UUID. Called in each pass, before an offer.

        None keeps what was prepared for that GPU, by an earlier agent too: Pods may still hold it. What was
        prepared for a GPU that is not listed is removed. Returns why a GPU cannot be injected, if so.
        A problem under "" holds no GPU back, and only has the agent try again.
        `by_cdi` are the GPUs whose engine injects by CDI whatever the setting.
        """

    def inject(self, parts: Sequence[Part]) -> ContainerAllocation:
        """For one container. Never blocks."""


class EnvironmentInjector:
    """NVIDIA's container runtime reads the variable, and does the rest."""

    async def prepare(
        self,
        layouts: Mapping[str, Sequence[Partition] | None],
        driver_version: str,
        by_cdi: Collection[str] = (),
    ) -> dict[str, Problem]:
        return {}

    def inject(self, parts: Sequence[Part]) -> ContainerAllocation:
        return ContainerAllocation({VISIBLE_DEVICES: ",".join(part.partition.uuid for part in parts)})
