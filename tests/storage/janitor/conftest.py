import asyncio

import pytest

from agent.storage.janitor import folding
from tests.storage.csi.rig import open_rig, rig

__all__ = ["open_rig", "rig"]


@pytest.fixture
def held_copy(monkeypatch):
    """Copies run to their end, and then never say so. The event tells of that."""
    copied, copy = asyncio.Event(), folding.stream_offline

    async def held(*arguments):
        try:
            await copy(*arguments)
        finally:
            monkeypatch.setattr(folding, "stream_offline", copy)
            copied.set()
        await asyncio.Future()

    monkeypatch.setattr(folding, "stream_offline", held)
    return copied
