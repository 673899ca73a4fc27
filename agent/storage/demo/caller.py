"""The CSI calls that Kubernetes makes for each thing that a user asks of it, in its order."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from agent.storage.csi import csi_pb2 as csi

Call = Callable[..., Awaitable[Any]]

_Mode = csi.VolumeCapability.AccessMode


@dataclass(frozen=True)
class Claim:
    id: str
    block: bool = False
    single_node: bool = False
    """Even in block mode."""

    @property
    def capability(self) -> csi.VolumeCapability:
        shared = self.block and not self.single_node
        mode = _Mode(mode=_Mode.MULTI_NODE_MULTI_WRITER if shared else _Mode.SINGLE_NODE_WRITER)
        if self.block:
            return csi.VolumeCapability(block=csi.VolumeCapability.BlockVolume(), access_mode=mode)
        return csi.VolumeCapability(mount=csi.VolumeCapability.MountVolume(), access_mode=mode)


@dataclass(frozen=True)
class Caller:
    """The sidecars, and the kubelet of one node, whose mounts go in `folder`."""

    controller: Call
    node: Call
    node_name: str
    folder: Path

    async def create(
        self, name: str, size: int, *, block: bool = False, snapshot: str = "", clone: str = ""
    ) -> Claim:
        source = {"snapshot": {"snapshot_id": snapshot}} if snapshot else {"volume": {"volume_id": clone}}
        answer = await self.controller(
            "create_volume",
            name=name,
            capacity_range={"required_bytes": size},
            volume_capabilities=[Claim("", block).capability],
            volume_content_source=source if snapshot or clone else None,
        )
        return Claim(answer.volume.volume_id, block)

    async def open(self, claim: Claim) -> Path:
        """The mounted folder, or the device."""
        use = {"volume_id": claim.id, "volume_capability": claim.capability}
        await self.controller("controller_publish_volume", node_id=self.node_name, **use)
        staging, target = self._paths(claim)
        staging.mkdir(parents=True, exist_ok=True)
        await self.node("node_stage_volume", staging_target_path=str(staging), **use)
        await self.node(
            "node_publish_volume", staging_target_path=str(staging), target_path=str(target), **use
        )
        return target

    async def close(self, claim: Claim) -> None:
        """Also after an `open` that stopped part way, or none."""
        staging, target = self._paths(claim)
        await self.node("node_unpublish_volume", volume_id=claim.id, target_path=str(target))
        await self.node("node_unstage_volume", volume_id=claim.id, staging_target_path=str(staging))
        await self.controller("controller_unpublish_volume", volume_id=claim.id, node_id=self.node_name)
        with suppress(FileNotFoundError):
            staging.rmdir()
            staging.parent.rmdir()

    async def expand(self, claim: Claim, size: int) -> None:
        """One that is open."""
        staging, target = self._paths(claim)
        wanted = {
            "volume_id": claim.id,
            "capacity_range": {"required_bytes": size},
            "volume_capability": claim.capability,
        }
        await self.controller("controller_expand_volume", **wanted)
        await self.node(
            "node_expand_volume", volume_path=str(target), staging_target_path=str(staging), **wanted
        )

    async def snapshot(self, name: str, claim: Claim) -> str:
        answer = await self.controller("create_snapshot", name=name, source_volume_id=claim.id)
        return str(answer.snapshot.snapshot_id)

    async def delete_snapshot(self, snapshot: str) -> None:
        await self.controller("delete_snapshot", snapshot_id=snapshot)

    async def delete(self, claim: Claim) -> None:
        await self.controller("delete_volume", volume_id=claim.id)

    async def volumes(self) -> list[str]:
        return [entry.volume.volume_id for entry in (await self.controller("list_volumes")).entries]

    async def free(self) -> int:
        return int((await self.controller("get_capacity")).available_capacity)

    def _paths(self, claim: Claim) -> tuple[Path, Path]:
        return self.folder / claim.id / "staging", self.folder / claim.id / "target"
