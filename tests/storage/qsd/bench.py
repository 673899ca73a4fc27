"""Daemons and layers with no LVM and no driver. A layer is a loop device, and qemu-io is the tenant."""

from contextlib import AsyncExitStack

from agent.storage.lun import loops
from agent.storage.qsd import chain, exports
from agent.storage.qsd.daemon import scratch_daemon
from agent.storage.qsd.images import MIB, Image, format_layer, full_size

SIZE = 8 * MIB


class Bench(AsyncExitStack):
    def __init__(self, host, folder):
        super().__init__()
        self.host, self.folder = host, folder

    def device(self, name):
        """The same name again is another host's view of the same bytes."""
        file = self.folder / name
        with file.open("ab") as made:
            made.truncate(full_size(SIZE))
        return loops.attach(file, offset=0, size=0, label=name)

    async def layer(self, name):
        image = Image(name, self.device(name))
        await format_layer(self.host, image.device, SIZE)
        return image

    async def serve(self, name, *images):
        daemon = await self.enter_async_context(scratch_daemon(self.host, self.folder / name))
        await chain.open_chain(daemon, images)
        await exports.serve(daemon, "test")
        return daemon

    async def io(self, daemon, *commands):
        """Raises if a `read -P` finds another pattern."""
        address = f"nbd+unix:///test?socket={daemon.folder / exports.SOCKET}"
        await self.host.run(
            "qemu-io", "-f", "raw", "-d", "unmap", *(f"--cmd={each}" for each in commands), address
        )
