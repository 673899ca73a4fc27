"""Runs in a guest: exports a plain logical volume over VDUSE and multipath, just as the driver does a volume.

python -m benchmarks.raw_export DEVICE COMMAND...    # runs COMMAND while the export is at /run/raw
"""

import asyncio
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from agent.storage.catalog.model import Export
from agent.storage.export.outlet import size_of
from agent.storage.export.plan import Plan
from agent.storage.export.stack import Stack
from agent.storage.host import Host
from agent.storage.node.flushing import follow_cache
from agent.storage.qsd import chain
from agent.storage.qsd.daemon import scratch_daemon
from agent.storage.qsd.images import Image

NAME = "raw"
EXPORTED = Path("/run", NAME)


async def run_exported(device: Path, folder: Path, command: Sequence[str]) -> str:
    host = Host()
    stack = Stack(host, folder, NAME, Plan(Export.VDUSE, multipath=True))
    try:
        async with scratch_daemon(host, folder) as daemon:
            options = chain.device_options(image := Image(NAME, device))
            await daemon.call("blockdev-add", options)
            await follow_cache(host, daemon, image)
            await chain.serve_from(daemon, str(options["node-name"]))
            try:
                await host.run("ln", "-sf", await stack.open(daemon, size_of(device)), EXPORTED)
                return await host.run(*command, timeout=None)
            finally:
                await stack.close()
    finally:
        await stack.clear()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        print(asyncio.run(run_exported(Path(sys.argv[1]), Path(scratch), sys.argv[2:])))
