"""What save and restore ask of a make of GPU.

Device memory takes one of three ways. An engine that lists buffers lends their descriptors, and we copy
them. Or its driver moves it into host memory, which CRIU dumps. Or a plugin of CRIU's writes it.

Every method raises `CheckpointError`, with the reason in a user's words.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import cache
from importlib.metadata import EntryPoints, entry_points
from pathlib import Path
from typing import NamedTuple, Protocol

from agent.checkpoint.errors import BadInput
from agent.checkpoint.manifest import Buffer, Gpu, Manifest

GROUP = "gpuplane.checkpoint_engines"


class Allocation(NamedTuple):
    """Device memory that we are to copy. `handle` is unique within its process."""

    pid: int
    gpu: str
    handle: int
    size: int


class Usage(NamedTuple):
    """What a quiesced job has on the GPUs."""

    gpus: Sequence[Gpu]
    allocations: Sequence[Allocation] = ()
    # JSON, which comes back as the manifest's `engine_state`.
    state: bytes = b"null"


class Restoration(Protocol):
    """The device side of one restore."""

    def open_buffer(self, buffer: Buffer) -> int:
        """A descriptor of new device memory, all zeros, for the caller to `pwrite` and close.

        Called once for each buffer, from any thread, but never from two at once.
        """

    def bind(self, pids: Mapping[int, int]) -> None:
        """At the barrier: both memories are whole, and nothing has run yet.

        `pids` maps each saved user of the GPUs to its id now. They differ if the job has a PID namespace.
        """

    def resume(self, log: str) -> None:
        """After CRIU has let the threads go, with the errors it logged. A failure kills the job."""


class Engine(Protocol):
    def users(self, pids: Sequence[int]) -> list[int]:
        """Those that use this engine's GPUs. None on a machine without them.

        It changes nothing, and starts neither a driver nor a thread: a fork follows.
        """

    def plugin(self) -> Path | None:
        """The one plugin that CRIU is to load, if any."""

    def quiesce(self, pids: Sequence[int], timeout: float) -> Usage:
        """Ends the users' work on the GPUs, and leaves them so that CRIU can dump them."""

    def open_allocation(self, allocation: Allocation) -> int:
        """A descriptor of what `quiesce` listed, for the caller to `pread` and close."""

    def resume(self, pids: Sequence[int]) -> None:
        """Undoes as much of `quiesce` as was done, and passes over processes that have ended.

        It is called in another process, on another instance, so that it runs even if we are killed.
        """

    def gpus(self) -> list[Gpu]:
        """This machine's."""

    def check(self, manifest: Manifest, placement: Mapping[str, str]) -> Sequence[str]:
        """Raises `Incompatible` for any rule of its own, and returns notes for the user. Changes nothing.

        `placement` maps each saved GPU's id to one of `gpus`, of that model and no smaller.
        """

    def restoring(
        self, manifest: Manifest, placement: Mapping[str, str]
    ) -> AbstractContextManager[Restoration]:
        """Memory that is not bound is freed on exit, or if we die. Once bound, it goes with its process."""


@cache
def _engines() -> EntryPoints:
    """Each search reads every installed package's metadata."""
    return entry_points(group=GROUP)


def engine_names() -> list[str]:
    return sorted(_engines().names)


def open_engine(name: str) -> Engine:
    """Engines are entry points, so a restore imports only its own. Opening one touches no driver yet."""
    known = _engines()
    if name not in known.names:
        raise BadInput(f"{name!r} is no device engine; there are {', '.join(sorted(known.names))}")
    make: Callable[[], Engine] = known[name].load()
    return make()
