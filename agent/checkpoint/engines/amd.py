"""AMD's GPUs. CRIU's amdgpu plugin pauses their queues and copies their memory; the coordinator does not."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec

from agent.checkpoint.engines import amd_plugin
from agent.checkpoint.engines.amd_plugin import Restores
from agent.checkpoint.engines.amd_topology import Node, read_nodes, require_match
from agent.checkpoint.engines.interface import Usage
from agent.checkpoint.engines.unbuffered import Unbuffered, saved_state
from agent.checkpoint.errors import CheckpointError, Incompatible
from agent.checkpoint.manifest import HOST, Gpu, Manifest
from agent.checkpoint.processes import GONE


class _Saved(msgspec.Struct):
    nodes: list[Node]


class AmdEngine(Unbuffered):
    def __init__(self, root: Path = Path("/")) -> None:
        self._device = root / "dev/kfd"
        self._topology = root / "sys/class/kfd/kfd/topology/nodes"

    def users(self, pids: Sequence[int]) -> list[int]:
        return [pid for pid in pids if self._device in _open_files(pid)]

    def plugin(self) -> Path:
        return amd_plugin.find()

    def quiesce(self, pids: Sequence[int], timeout: float) -> Usage:
        # A ROCm process holds every GPU that it can see.
        nodes = read_nodes(self._topology)
        if not nodes:
            raise CheckpointError(f"{self._topology} shows no AMD GPU")
        return Usage([node.gpu for node in nodes], state=msgspec.json.encode(_Saved(nodes)))

    def resume(self, pids: Sequence[int]) -> None:
        """The plugin undoes its own pause."""

    def gpus(self) -> list[Gpu]:
        return [node.gpu for node in read_nodes(self._topology)]

    def check(self, manifest: Manifest, placement: Mapping[str, str]) -> Sequence[str]:
        nodes = saved_state(manifest, _Saved).nodes
        require_match(nodes, read_nodes(self._topology))
        notes = [_manner(self.plugin(), manifest)]
        if len(nodes) > 1:
            notes.append("the plugin pairs old GPUs with new ones itself, whatever --gpu says")
        return notes

    @contextmanager
    def restoring(self, manifest: Manifest, placement: Mapping[str, str]) -> Iterator["_Restoration"]:
        yield _Restoration()


class _Restoration(Unbuffered):
    def bind(self, pids: Mapping[int, int]) -> None:
        """The plugin has made the GPUs' state within each process."""

    def resume(self, log: str) -> None:
        if failure := amd_plugin.late_failure(log):
            raise CheckpointError(f"CRIU's amdgpu plugin did not bring the GPU back: {failure}")


def _open_files(pid: int) -> Iterator[Path]:
    with suppress(*GONE):
        for descriptor in Path(f"/proc/{pid}/fd").iterdir():
            with suppress(*GONE):
                yield descriptor.readlink()


def _manner(plugin: Path, manifest: Manifest) -> str:
    restores = amd_plugin.how_it_restores(plugin)
    if restores is Restores.SEQUENTIALLY:
        return f"{plugin} has no parallel restore: it fills device memory before CRIU restores host memory"
    if len(manifest.processes) > 1:
        return f"{plugin} turns its parallel restore off for a job of several processes"
    size = sum(file.size for file in manifest.files if file.name.startswith(f"{HOST}/amdgpu-pages-"))
    if restores is Restores.IN_PARALLEL_BELOW_2_GIB and size >= 2**31:
        raise Incompatible(
            f"the parallel restore in {plugin} overflows at 2 GiB of device memory, and the job has "
            f"{size >> 20:,} MiB; install the plugin of a release, such as CRIU 4.2"
        )
    note = f"{plugin} restores device memory in parallel with host memory, by itself"
    if len(manifest.gpus) > 1:
        # It counts its offsets across all GPUs, though each has a file of its own.
        note += "; that may fail for a job with memory on several GPUs, which the plugin of CRIU 4.2 restores"
    return note
