"""The storage driver in the guests: `gpuplane csi node` in each, and the controller in `b`."""

import asyncio
import secrets
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import grpc

from agent.storage.catalog.model import Export
from agent.storage.csi.client import connect
from agent.storage.demo.caller import Caller, Claim
from testbed.guests import san
from testbed.guests.pair import Guest, GuestDown, Pair

MIB = 1 << 20
# Small, so that little writing takes a volume through several extensions.
GROWTH = 16 * MIB
# Emulated, on a loaded machine, one call can take minutes.
_PATIENCE = 300
_TRANSIENT = grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.ABORTED


class Driver:
    """One process. All that is known of it is in its guest, so another test run can find it."""

    def __init__(self, guest: Guest, role: str, *flags: str) -> None:
        self.guest = guest
        self.log = guest.log(role)
        self._role = role
        self._socket, self._pid_file = f"/run/csi-{role}.sock", f"/run/csi-{role}.pid"
        common = f"--socket={self._socket}", f"--volume-group={san.GROUP}", f"--growth={GROWTH}"
        self._command = "gpuplane", "csi", role, *common, "--log-format=text", *flags

    async def start(self) -> None:
        """Unless it runs. Returns once it answers."""
        if await self._answers():
            return
        await self.kill()
        process = await self.guest.start(*self._command, log=self._role)
        await self.guest.shell(f"echo {process} >{self._pid_file}")
        while not await self._answers():
            if not await self.signal("0"):
                raise RuntimeError(f"{self._role} in {self.guest.name} ended:\n{self.said()[-3000:]}")
            await asyncio.sleep(1)

    def said(self) -> str:
        return self.log.read_text(errors="replace") if self.log.exists() else ""

    async def signal(self, name: str) -> bool:
        """Whether there was a process to get it."""
        return not (await self.guest.attempt("sh", "-c", f'kill -{name} "$(cat {self._pid_file})"')).status

    async def kill(self) -> None:
        while await self.signal("KILL"):  # noqa: ASYNC110 - it is not our child
            await asyncio.sleep(0.1)
        await self.guest.run("rm", "-f", self._pid_file)

    async def once(self, method: str, /, **fields: Any) -> Any:
        if method == "node_stage_volume":
            await self.guest.run("mkdir", "-p", fields["staging_target_path"])
        async with connect(await self.guest.forward(self._socket), _PATIENCE) as call:
            return await call(method, **fields)

    async def __call__(self, method: str, /, **fields: Any) -> Any:
        """Calls again for as long as it is told to, as Kubernetes would."""
        deadline = asyncio.get_running_loop().time() + _PATIENCE
        while True:
            try:
                return await self.once(method, **fields)
            except grpc.aio.AioRpcError as error:
                if error.code() not in _TRANSIENT or asyncio.get_running_loop().time() > deadline:
                    raise
                if ending := await self.guest.ending():
                    raise GuestDown(f"guest {self.guest.name} has ended: {ending}") from error
            await asyncio.sleep(1)

    async def _answers(self) -> bool:
        try:
            await self.once("get_plugin_info")
        except grpc.aio.AioRpcError:
            return False
        return True


class Node:
    """A guest as a Kubernetes node. A volume has the same path on both."""

    def __init__(self, guest: Guest, controller: Driver) -> None:
        self.guest = guest
        self.driver = Driver(guest, "node", f"--node-name={guest.name}", f"--peer-address={guest.address}")
        self.caller = Caller(controller, self.driver, guest.name, guest.exchange / "pods")
        self.open, self.close, self.expand = self.caller.open, self.caller.close, self.caller.expand

    async def start(self) -> None:
        # The caller makes its folders on this machine. The guest's own lie over them.
        folder = self.caller.folder
        await self.guest.shell(f"mkdir -p {folder}; mountpoint -q {folder} || mount -t tmpfs tmpfs {folder}")
        await self.driver.start()


class Cluster:
    def __init__(self, pair: Pair) -> None:
        self.pair = pair
        self.controller = Driver(pair.b, "controller")
        self.a, self.b = self.nodes = [Node(guest, self.controller) for guest in pair]
        self.drivers = [self.controller, self.a.driver, self.b.driver]
        # For the calls that go to the controller alone.
        self.control = self.b.caller

    async def start(self) -> None:
        """Whichever drivers do not run."""
        await asyncio.gather(self.controller.start(), self.a.start(), self.b.start())

    async def stop(self) -> None:
        await asyncio.gather(*[each.kill() for each in self.drivers if not await each.guest.ending()])

    async def create(
        self, size: int, *, block: bool = False, export: Export = Export.AUTO, snapshot: str = ""
    ) -> Claim:
        of_class = replace(self.control, controller=partial(self.controller, parameters={"export": export}))
        return await of_class.create(f"pvc-{secrets.token_hex(4)}", size, block=block, snapshot=snapshot)

    async def move(self, claim: Claim, source: Node, target: Node) -> Path:
        """As when its Pod ends on one node and starts on the other."""
        await source.close(claim)
        return await target.open(claim)

    async def delete_everything(self) -> None:
        for entry in (await self.controller("list_snapshots")).entries:
            await self.control.delete_snapshot(entry.snapshot.snapshot_id)
        for entry in (await self.controller("list_volumes")).entries:
            claim = Claim(entry.volume.volume_id)
            for node in self.nodes:
                if node.guest.name in entry.status.published_node_ids:
                    await (self.force_detach(claim, node) if await node.guest.ending() else node.close(claim))
            await self.control.delete(claim)

    async def force_detach(self, claim: Claim, node: Node) -> None:
        """What Kubernetes does about a node that no longer answers."""
        await self.controller("controller_unpublish_volume", volume_id=claim.id, node_id=node.guest.name)
