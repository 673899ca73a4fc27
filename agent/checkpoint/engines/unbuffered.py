"""What engines share whose device memory travels in CRIU's images, past the coordinator."""

from typing import TypeVar

import msgspec

from agent.checkpoint.engines.interface import Allocation
from agent.checkpoint.errors import Damaged
from agent.checkpoint.manifest import Buffer, Manifest

State = TypeVar("State")


class Unbuffered:
    """It lists no allocation, so only a manifest that is not its own can lead here."""

    def open_allocation(self, allocation: Allocation) -> int:
        raise Damaged(f"this engine has no allocation {allocation.handle}")

    def open_buffer(self, buffer: Buffer) -> int:
        raise Damaged(f"the manifest lists the buffer {buffer.file}, and its engine has none")


def saved_state(manifest: Manifest, kind: type[State]) -> State:
    try:
        return msgspec.json.decode(manifest.engine_state, type=kind)
    except msgspec.DecodeError as error:
        raise Damaged(f"the manifest's engineState is unreadable: {error}") from None
