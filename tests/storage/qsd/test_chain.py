import pytest

from agent.storage.catalog.model import MAX_DEPTH
from agent.storage.qsd import chain

pytestmark = pytest.mark.storage


async def test_a_merged_layer_is_closed_after_the_older_one_that_it_backs(bench):
    """As when the oldest snapshot is deleted twice over. The longest chain has QEMU's longest answers."""
    layers = [await bench.layer(f"layer-{number}") for number in range(MAX_DEPTH)]
    daemon = await bench.serve("owner", *layers)
    await bench.io(daemon, "write -P 7 0 4k")

    for merged in ("merged", "again"):
        layers[:2] = [await bench.layer(merged)]
        await chain.open_chain(daemon, layers)
        still_open = {name.split("-", 1)[1] for name in await chain.nodes(daemon) if name != chain.TOP}
        assert still_open == {layer.name for layer in layers}
    await bench.io(daemon, "read -P 7 0 4k")
