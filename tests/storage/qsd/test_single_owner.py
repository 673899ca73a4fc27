"""Why a second node goes through the owner, and does not open the image with `cache.direct` itself."""

import pytest

from agent.storage.host import ProgramFailed
from agent.storage.qsd import chain, exports
from agent.storage.qsd.daemon import kill, scratch_daemon
from agent.storage.qsd.images import Image, used_bytes

pytestmark = pytest.mark.storage

BEFORE = ("write -P 1 0 128k", "flush")
ON_THE_FIRST = ("write -P 2 1M 128k", "flush")
ON_THE_SECOND = ("write -P 3 2M 128k", "flush")


async def test_two_daemons_on_one_image_lose_flushed_data_although_both_bypass_the_cache(bench):
    image = await bench.layer("head")
    first = await bench.serve("first", image)
    await bench.io(first, *BEFORE)
    second = await bench.serve("second", Image("head", bench.device("head")))
    for daemon in (first, second):
        assert all(node["cache"]["direct"] for node in (await chain.nodes(daemon)).values())
    await bench.io(second, "read -P 1 0 128k")

    await bench.io(first, *ON_THE_FIRST)
    await kill(first.folder)
    await bench.io(second, *ON_THE_SECOND)
    await kill(second.folder)

    # The image passes its check, and so nothing would ever tell.
    await used_bytes(bench.host, image.device)
    later = await bench.serve("later", image)
    await bench.io(later, "read -P 1 0 128k", "read -P 3 2M 128k")
    with pytest.raises(ProgramFailed, match="Pattern verification failed"):
        await bench.io(later, "read -P 2 1M 128k")


async def test_the_same_sequence_loses_nothing_through_the_owner_and_a_close_before_the_open(bench):
    image = await bench.layer("head")
    first = await bench.serve("first", image)
    await bench.io(first, *BEFORE)
    async with scratch_daemon(bench.host, first.folder / "second") as second:
        await exports.connect_to_parent(second, "owner", "test")
        await chain.serve_from(second, "owner")
        await exports.serve(second, "test")
        await bench.io(second, "read -P 1 0 128k")
        await bench.io(first, *ON_THE_FIRST)
        await kill(first.folder)

    second = await bench.serve("second", Image("head", bench.device("head")))
    await bench.io(second, *ON_THE_SECOND)
    await kill(second.folder)

    later = await bench.serve("later", image)
    await bench.io(later, "read -P 1 0 128k", "read -P 2 1M 128k", "read -P 3 2M 128k")
