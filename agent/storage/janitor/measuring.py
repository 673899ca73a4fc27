"""What qemu-img can tell of layers that nobody is writing."""

import json
from collections.abc import Sequence

from agent.storage.host import Host
from agent.storage.qsd.images import CLUSTER, Image, alone, stacked


async def virtual_size(host: Host, image: Image) -> int:
    report = await host.run("qemu-img", "info", "--output=json", alone(image.device, direct=True))
    return int(json.loads(report)["virtual-size"])


async def needless_to_copy(host: Host, layers: Sequence[Image], head: Image) -> int:
    """How much of the layers' data takes no more room in the head: it was copied before, or overwritten."""
    data = await virtual_size(host, layers[-1]) - await _without_data(host, layers)
    lacking = await _without_data(host, [head]) - await _without_data(host, [*layers, head])
    return data - lacking


async def _without_data(host: Host, chain: Sequence[Image]) -> int:
    """The bytes of all clusters that these layers, given from the bottom up, have no data for."""
    shape = ("-O", "qcow2", "-o", f"cluster_size={CLUSTER}")
    name = stacked((layer.device for layer in chain), direct=True)
    report = json.loads(await host.run("qemu-img", "measure", "--output=json", *shape, name, timeout=3600))
    return int(report["fully-allocated"] - report["required"])
