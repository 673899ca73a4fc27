"""The short cut for status writes gives what the general way gives, or leaves the write to it."""

import random
from dataclasses import replace

from hypothesis import example, given
from hypothesis import strategies as st

from fakes.apiserver.admission import User
from fakes.apiserver.record import decode, encode
from fakes.apiserver.server import ApiServer
from gpuplane.api.device import GPU_DEVICE
from gpuplane.clock import Clock
from gpuplane.kube.client import Client
from gpuplane.kube.errors import ApiError
from gpuplane.kube.transport import JSON, MERGE_PATCH, Request
from simulator.install import install
from simulator.loop import VirtualLoop


def some(**fields):
    return st.fixed_dictionaries(
        {}, optional={name: st.sampled_from(v) if isinstance(v, list) else v for name, v in fields.items()}
    )


HEALTHY = {"type": "Healthy", "status": "True", "reason": "R", "lastTransitionTime": "2026-01-01T00:00:00Z"}
CONDITIONS = [HEALTHY, HEALTHY | {"type": "B"}, HEALTHY | {"observedGeneration": -1}, {"type": "C"}]
STATUSES = some(
    nodeName=["a", "", None],
    managed=[True, False, 1],
    state=["Ready", "Assigned", "Bogus"],
    unknown=[{"a": None}],
    poolRef=st.none() | some(name=["p", "q"], namespace=["n", None]),
    hardware=some(pci=some(address=["0000:1a:00.0", "0000:1a:00.0\n"]), memoryMiB=[1, 1.5]),
    conditions=st.lists(st.sampled_from(CONDITIONS), max_size=2),
)
WRITES = st.tuples(
    st.sampled_from(["update", "patch"]), st.sampled_from(["current", "current", "1", ""]), STATUSES
)


async def device_server(*, short_cut):
    server = ApiServer(clock=Clock(now=lambda: 0), rng=random.Random(1))
    await install(Client(server.connect(User("admin")), clock=Clock()))
    table = server.storage.tables[GPU_DEVICE.plural]
    assert table.resource.decode_status
    if not short_cut:
        table.resource = replace(table.resource, decode_status=None)
    return server


async def play(server, writes):
    link, table = server.connect(User("admin")), server.storage.tables[GPU_DEVICE.plural]
    await link.send(Request("create", GPU_DEVICE, name="d", body=encode(GPU_DEVICE.manifest("d"))))
    outcomes = []
    for verb, version, status in writes:
        metadata = {"resourceVersion": str(table.records["d"].version) if version == "current" else version}
        body = {"metadata": metadata, "status": status}
        if verb == "update":
            body = GPU_DEVICE.manifest("d", **body)
        style = JSON if verb == "update" else MERGE_PATCH
        try:
            answer = await link.send(Request(verb, GPU_DEVICE, "", "d", "status", encode(body), style))
            outcomes.append((decode(answer), table.records["d"].attributes))
        except ApiError as error:
            outcomes.append(error.code)
    await link.send(Request("delete", GPU_DEVICE, name="d"))
    return outcomes


def test_the_short_cut_changes_no_outcome():
    loop = VirtualLoop()
    quick, general = (loop.run(device_server(short_cut=on)) for on in (True, False))

    @given(st.lists(WRITES, max_size=5))
    @example([("update", "current", {"state": "Ready", "nodeName": "a"}), ("patch", "", {"nodeName": "a"})])
    @example([("patch", "", {"conditions": [HEALTHY, HEALTHY]}), ("patch", "", {"poolRef": {"name": "p"}})])
    def compare(writes):
        assert loop.run(play(quick, writes)) == loop.run(play(general, writes))

    compare()
