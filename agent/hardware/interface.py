"""All that the rest of the agent knows about hardware. Every method blocks."""

from collections.abc import Callable, Collection, Sequence
from enum import Enum, auto
from typing import NamedTuple, Protocol

from gpuplane.api.device import Hardware, MigPlace
from gpuplane.api.node_state import Problem


class Locality(NamedTuple):
    """Where a GPU sits among the node's others."""

    numa_node: int | None = None
    # Other GPUs' UUIDs, each with how well the two are linked. More is closer.
    closeness: tuple[tuple[str, int], ...] = ()


class Gpu(NamedTuple):
    hardware: Hardware
    mig_enabled: bool = False
    fault: Problem | None = None
    # The N of /dev/nvidiaN.
    minor: int | None = None
    locality: Locality = Locality()
    # A damaged GPU may still answer, and can then be listened to and partitioned.
    answers: bool = True


class Survey(NamedTuple):
    boot_id: str = ""
    driver_version: str = ""
    driver_problem: Problem | None = None
    toolkit_problem: Problem | None = None
    unreadable: int = 0
    gpus: tuple[Gpu, ...] = ()
    # It rises each time the driver is opened. In between, anything may have happened to the GPUs.
    session: int = 0
    # Whether every GPU would tell of a fault by itself.
    all_heard: bool = False


class Kernel(NamedTuple):
    boot_id: str
    # The version of the driver's module, or "" if it is not loaded.
    module: str


class EventKind(Enum):
    XID = auto()
    DOUBLE_BIT_ECC = auto()
    UNAVAILABLE = auto()
    MIG_CHANGE = auto()
    # It says only that a survey is due.
    CHANGE = auto()


class HardwareEvent(NamedTuple):
    uuid: str = ""
    kind: EventKind = EventKind.CHANGE
    xid: int | None = None
    instance: MigPlace | None = None


class Partition(NamedTuple):
    """What one container can be given: a whole card, or a MIG instance."""

    uuid: str
    # A MIG instance's first memory slice. Unlike its UUID, this is the same each time it is made.
    start: int | None = None
    # What names its device files: the card's minor number, and the GPU instance and compute instance.
    minor: int | None = None
    instance_id: int | None = None
    compute_id: int | None = None
    profile: str = ""
    # A MIG instance's own memory. 0 for a card, and where NVML does not say.
    memory_mib: int = 0


class GpuHardware(Protocol):
    def listen(self, deliver: Callable[[HardwareEvent], None] | None) -> None:
        """From the next survey on, pass events to `deliver`, on any thread. This alone does not block."""

    def kernel(self) -> Kernel:
        """Found out without the driver."""

    def survey(self, boot_id: str = "", known: Sequence[Hardware] = ()) -> Survey:
        """Find and validate the GPUs. Changes nothing, and reports failures instead of raising them.

        `known` are cards that were seen in that boot. They tell which one a GPU is that no longer answers.
        """

    def partition(self, uuid: str, mig_profile: str) -> tuple[Partition, ...]:
        """Fill a GPU with instances of a profile or, given none, make it one whole card.

        Works from what the hardware shows, and applies only the difference. Raises `Obstacle`.
        """

    def mig_devices(self, uuid: str) -> Collection[str]:
        """The UUIDs of a GPU's MIG devices, whoever made them. Raises `Obstacle`."""

    def restore(self, uuid: str, *, mig_enabled: bool) -> None:
        """Remove a GPU's instances, and set its MIG mode. Raises `Obstacle`."""

    def close(self) -> None:
        """Let go of the driver, until the next survey."""
