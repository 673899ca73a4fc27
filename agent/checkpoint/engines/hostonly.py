"""For a job that uses no GPU, such as one that has not reached its first kernel yet."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext

from agent.checkpoint.engines.interface import Restoration, Usage
from agent.checkpoint.engines.unbuffered import Unbuffered
from agent.checkpoint.manifest import Gpu, Manifest


class HostOnly(Unbuffered):
    """Both the engine and its restoration, since neither has anything to do."""

    def users(self, pids: Sequence[int]) -> list[int]:
        return []

    def plugin(self) -> None:
        return None

    def quiesce(self, pids: Sequence[int], timeout: float) -> Usage:
        return Usage(())

    def resume(self, _: object, /) -> None:
        pass

    def gpus(self) -> list[Gpu]:
        return []

    def check(self, manifest: Manifest, placement: Mapping[str, str]) -> Sequence[str]:
        return ()

    def restoring(
        self, manifest: Manifest, placement: Mapping[str, str]
    ) -> AbstractContextManager[Restoration]:
        return nullcontext(self)

    def bind(self, pids: Mapping[int, int]) -> None:
        pass
