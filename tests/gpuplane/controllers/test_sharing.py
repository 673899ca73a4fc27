import msgspec

from gpuplane.api.device import GPU_DEVICE
from gpuplane.controllers.sharing import share_parts


async def test_neighbours_share_their_parts_and_stay_what_they_were(cluster):
    await cluster.add_node(gpus=3)
    await cluster.add_pool("p")
    await cluster.assign("p", 0, 1)
    stored = [msgspec.json.encode(cluster.device(slot)) for slot in range(3)]
    first, second, _ = devices = list(map(GPU_DEVICE.decode, stored))
    for device in devices:
        share_parts(device)
    assert list(map(msgspec.json.encode, devices)) == stored
    assert first.metadata.labels is second.metadata.labels
    assert first.status.pool_ref is second.status.pool_ref is second.status.last_pool_ref
