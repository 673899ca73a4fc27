"""What the demo does with a running driver."""

import asyncio
import hashlib
import os
from collections.abc import Callable
from pathlib import Path

from agent.storage.demo.caller import Caller
from agent.storage.qsd.images import MIB
from gpuplane.process.run import Failure

VOLUME_SIZE = 1024 * MIB
DATA_SIZE = 8 * MIB
_FILE = "data"


async def tour(caller: Caller, say: Callable[[str], None]) -> None:
    free = await caller.free()
    original = await caller.create("original", VOLUME_SIZE)
    folder = await caller.open(original)
    taken = free - await caller.free()
    say(f"Created a volume of {VOLUME_SIZE // MIB} MiB with ext4. It is thin, and takes {taken // MIB} MiB.")

    first = await asyncio.to_thread(_write, folder)
    say(f"Wrote {DATA_SIZE // MIB} MiB of random bytes: {first}")
    snapshot = await caller.snapshot("before", original)
    say("Took a snapshot, with the volume mounted.")
    second = await asyncio.to_thread(_write, folder)
    say(f"Overwrote them: {second}")

    restored = await caller.create("restored", VOLUME_SIZE, snapshot=snapshot)
    await _verify(await caller.open(restored), first, "the restored volume")
    say(f"Restored the snapshot as a second volume, and verified its bytes: {first}")

    # Or the bytes would come from the node's page cache.
    await caller.close(original)
    await _verify(await caller.open(original), second, "the first volume")
    say(f"Mounted the first volume again, and verified its bytes: {second}")


def _write(folder: Path) -> str:
    data = os.urandom(DATA_SIZE)
    (folder / _FILE).touch()
    # In place, so that only the snapshot can have kept the old bytes.
    with (folder / _FILE).open("r+b") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    return _digest(data)


async def _verify(folder: Path, expected: str, what: str) -> None:
    found = _digest(await asyncio.to_thread((folder / _FILE).read_bytes))
    if found != expected:
        raise Failure(f"{what} holds {found}, and not {expected}")


def _digest(data: bytes) -> str:
    return f"sha256 {hashlib.sha256(data).hexdigest()[:16]}"
