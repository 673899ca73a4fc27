"""The fake GPU's checkpoint engine. It lends descriptors, so its memory goes through the coordinator."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress

from agent.checkpoint.engines.interface import Allocation, Usage
from agent.checkpoint.errors import Incompatible
from agent.checkpoint.manifest import Buffer, Gpu, Manifest
from fakes.gpu.wire import Connection, NoGpu, call, socket_path

_REMAP_SECONDS = 60


class FakeEngine:
    def __init__(self) -> None:
        self._path = socket_path()

    def users(self, pids: Sequence[int]) -> list[int]:
        with suppress(NoGpu):
            users = call(self._path, "status")["users"]
            return [pid for pid in pids if pid in users]
        return []

    def plugin(self) -> None:
        return None

    def quiesce(self, pids: Sequence[int], timeout: float) -> Usage:
        with Connection(self._path) as connection:
            connection.call("park", pids=pids, timeout=timeout)
            allocations = [
                Allocation(pid, *buffer)
                for pid in pids
                for buffer in connection.call("buffers", pid=pid)["buffers"]
            ]
        used = {allocation.gpu for allocation in allocations}
        return Usage([gpu for gpu in self.gpus() if gpu.id in used], allocations)

    def open_allocation(self, allocation: Allocation) -> int:
        descriptor: int = call(self._path, "export", pid=allocation.pid, handle=allocation.handle)["fd"]
        return descriptor

    def resume(self, pids: Sequence[int]) -> None:
        call(self._path, "unpark", pids=pids)

    def gpus(self) -> list[Gpu]:
        return [Gpu(*gpu) for gpu in call(self._path, "status")["gpus"]]

    def check(self, manifest: Manifest, placement: Mapping[str, str]) -> Sequence[str]:
        needed: Counter[str] = Counter()
        for buffer in manifest.buffers:
            needed[placement[buffer.gpu]] += buffer.size
        status = call(self._path, "status")
        for gpu, _, capacity in status["gpus"]:
            if needed[gpu] > (free := capacity - status["used"][gpu]):
                raise Incompatible(
                    f"the job needs {needed[gpu] >> 20:,} MiB on {gpu}, which has {free >> 20:,} MiB free; "
                    "name another GPU with --gpu"
                )
        return ()

    @contextmanager
    def restoring(self, manifest: Manifest, placement: Mapping[str, str]) -> Iterator["_Restoration"]:
        # The GPU frees what is not bound when this connection closes.
        with Connection(self._path) as connection:
            yield _Restoration(connection, placement)


class _Restoration:
    def __init__(self, connection: Connection, placement: Mapping[str, str]) -> None:
        self._connection, self._placement = connection, placement
        self._pids: list[int] = []

    def open_buffer(self, buffer: Buffer) -> int:
        gpu = self._placement[buffer.gpu]
        answer = self._connection.call(
            "create", pid=buffer.pid, handle=buffer.handle, gpu=gpu, size=buffer.size
        )
        descriptor: int = answer["fd"]
        return descriptor

    def bind(self, pids: Mapping[int, int]) -> None:
        for saved, pid in pids.items():
            self._connection.call("bind", saved=saved, pid=pid)
        self._pids = list(pids.values())

    def resume(self, log: str) -> None:
        self._connection.call("start", pids=self._pids, timeout=_REMAP_SECONDS)
