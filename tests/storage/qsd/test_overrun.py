"""A writer that outruns its room gets an error from the daemon, and nothing worse."""

import os

import pytest

from agent.storage.export import loop
from agent.storage.host import ProgramFailed
from agent.storage.qsd.daemon import kill
from agent.storage.qsd.images import CLUSTER, MIB, Image, format_layer, used_bytes

pytestmark = pytest.mark.storage


@pytest.mark.parametrize("size", [2048 * MIB, 4 * 2**40], ids=["small", "larger-than-its-cache"])
async def test_a_table_that_found_no_room_is_not_written_over_later_data(bench, size):
    head = Image("head", bench.device("head"))
    await format_layer(bench.host, head.device, size)
    daemon = await bench.serve("owner", head)
    await bench.io(daemon, f"write -P 1 0 {CLUSTER}")

    async def set_room(room):
        os.truncate(bench.folder / "head", room)
        await loop.follow_size(bench.host, head.device)

    # The header, two for counts, two tables and the data.
    await set_room(6 * CLUSTER)
    with pytest.raises(ProgramFailed, match="No space"):
        # Each GiB has a table of its own.
        await bench.io(daemon, "write -P 2 1G 4k")
    await set_room(8 * MIB)
    # Waiting requests are sent again in any order, so data may get the cluster that the table had.
    await bench.io(daemon, f"write -P 3 1M {CLUSTER}", "write -P 2 1G 4k")

    await kill(daemon.folder)
    assert await used_bytes(bench.host, head.device) == 9 * CLUSTER
    await bench.io(await bench.serve("next", head), f"read -P 3 1M {CLUSTER}", "read -P 2 1G 4k")
