import pytest

from agent.storage.export.fuse import Fuse
from agent.storage.qsd import chain, exports
from agent.storage.qsd.daemon import kill
from agent.storage.qsd.images import MIB, held_ranges
from agent.storage.qsd.streaming import stream
from tests.storage.qsd.bench import SIZE

pytestmark = pytest.mark.storage


@pytest.mark.parametrize("fuse", [False, True], ids=["job", "under-fuse"])
async def test_a_stream_keeps_every_byte_and_the_zeros_that_hide_the_base(bench, fuse):
    layers = [await bench.layer(name) for name in ("base", "lower", "upper", "head")]
    daemon = await bench.serve("owner", layers[0])
    for depth, commands in enumerate(
        (
            ["write -P 1 0 4M"],
            ["write -P 2 0 1540k", "write -z 2M 256k", "discard 3M 128k"],
            ["write -P 3 4k 8k"],
            ["write -P 4 8k 512"],
        )
    ):
        await chain.open_chain(daemon, layers[: depth + 1])
        await bench.io(daemon, *commands)
    if fuse:
        # A writable FUSE export takes the right to resize, which an NBD export would deny it.
        await exports.stop_serving_all(daemon)
        await Fuse(bench.host, daemon.folder, write_through=False).open(daemon, SIZE)

    await stream(bench.host, daemon, layers, 2)

    await kill(daemon.folder)
    held = await held_ranges(bench.host, layers[-1].device)
    assert held == [(0, 1540 * 1024), (2 * MIB, 256 * 1024), (3 * MIB, 128 * 1024)]
    await bench.io(
        await bench.serve("next", layers[0], layers[-1]),
        *(
            "read -P 2 0 4k",
            "read -P 3 4k 4k",
            "read -P 4 8k 512",
            "read -P 3 8704 3584",
            "read -P 2 12k 1528k",
        ),
        *("read -P 1 1540k 508k", "read -P 0 2M 256k", "read -P 0 3M 128k", "read -P 1 3200k 896k"),
    )
