"""What DRA needs of a node's files and sockets: the link, CDI under either setting, doctor and metrics."""

import asyncio
import json
import socket
from contextlib import asynccontextmanager

import grpc
import pytest

from agent.cdi.choice import MARKER
from agent.engines.dra.link import ClaimRef, ClaimRefused, PreparedDevice
from agent.engines.dra.record import Entry, Grant, Record
from agent.engines.injection import Injection
from agent.hardware.interface import Partition
from agent.kubelet import dra_link
from agent.kubelet.directory import KubeletDirectory
from agent.kubelet.dra_link import GrpcDraLink
from agent.kubelet.link import GrpcKubeletLink
from agent.metrics import NodeMetrics
from agent.rpc.methods import CHANNEL_OPTIONS, address
from agent.rpc.server import serving
from gpuplane.tasks import TaskScope
from testbed.waiting import eventually
from tests.agent.test_cdi import CARD, NVIDIA_SPEC, OLD, Node
from tests.agent.test_doctor import doctor
from tests.agent.test_wire import field
from tests.support.opener import Opener

pytestmark = pytest.mark.sockets

BOTH = {"GPU-a": (CARD,), "GPU-b": (Partition("GPU-b", minor=1),)}


class Plugin:
    def __init__(self):
        self.state, self.unprepared = None, []

    async def prepare(self, claim):
        if claim.name == "bad":
            raise ClaimRefused("no")
        return [PreparedDevice("r", claim.namespace, claim.name, ("cdi",))]

    async def unprepare(self, claim):
        self.unprepared.append(claim)

    def set_registered(self, registered, trouble=""):
        self.state = registered, trouble


@pytest.fixture
def directory(kubelet_dir):
    directory = KubeletDirectory(kubelet_dir)
    directory.plugins.mkdir()
    return directory


@pytest.fixture
def link(directory):
    @asynccontextmanager
    async def opened():
        async with TaskScope() as scope:
            yield GrpcDraLink(directory, scope)

    return Opener(opened)


async def call(directory, path, request=b""):
    """In bytes, so that the names and field numbers are the test's and not those of our `.proto` files."""
    [found] = directory.registry.iterdir()
    async with grpc.aio.insecure_channel(address(found), CHANNEL_OPTIONS) as channel:
        return await channel.unary_unary(path)(request, timeout=10)


async def notify(directory, status):
    await call(directory, "/pluginregistration.Registration/NotifyRegistrationStatus", status)


async def test_the_link_speaks_the_kubelets_protocol_and_says_what_keeps_it_from_one(
    link, directory, monkeypatch
):
    monkeypatch.setattr(dra_link, "PATIENCE_SECONDS", 0.1)
    await link.open(plugin := Plugin())

    async def troubled_by(words):
        await eventually(lambda: plugin.state and not plugin.state[0] and words in plugin.state[1])

    await troubled_by("kubelet.sock: No such file")
    async with serving(directory.registration, {}):
        await troubled_by("there is no directory")
        directory.registry.mkdir()
        with socket.socket(socket.AF_UNIX) as crashed:
            crashed.bind(bytes(directory.new_registry_socket()))
        await troubled_by("has not asked")
        info = await call(directory, "/pluginregistration.Registration/GetInfo")
        assert info == field(1, b"DRAPlugin") + field(2, b"gpu.deckhouse.io") + field(4, b"v1.DRAPlugin")
        await notify(directory, field(2, b"too old"))
        await troubled_by("too old")
        await notify(directory, b"\x08\x01")
        await eventually(lambda: plugin.state == (True, ""))

        service = "/k8s.io.kubelet.pkg.apis.dra.v1.DRAPlugin"
        good, bad = (
            field(1, field(1, b"ns"), field(2, b"uid"), field(3, name)) for name in (b"good", b"bad")
        )
        device = field(1, field(1, b"r"), field(2, b"ns"), field(3, b"good"), field(4, b"cdi"))
        for method, request, result in (
            ("NodePrepareResources", good + good, device),
            ("NodePrepareResources", bad, field(2, b"no")),
            ("NodeUnprepareResources", good, b""),
        ):
            answer = await call(directory, f"{service}/{method}", request)
            assert answer == field(1, field(1, b"uid"), field(2, result))
        assert plugin.unprepared == [ClaimRef("ns", "good", "uid")]
    await troubled_by("kubelet.sock")
    assert list(directory.registry.iterdir()) == []


async def test_the_record_is_replaced_whole_and_in_order_even_when_a_call_is_given_up(link, directory):
    assert await link.load() is None
    first = asyncio.ensure_future(link.save(b"first" * 100_000))
    await asyncio.sleep(0)
    first.cancel()
    await link.save(b"second")
    assert (await link.load(), list(directory.claims.parent.iterdir())) == (b"second", [directory.claims])


async def test_the_metrics_count_the_units_of_a_claim(link, directory):
    record = Record(link)
    grants = tuple(Grant("r", "n1/p/tag", f"gpu-aa-m4-s{n}") for n in range(2))
    record.entries["uid"] = Entry(ClaimRef("a", "claim", "uid"), ("a/job",), "boot", grants)
    await record.save()
    metrics = NodeMetrics("n1", GrpcKubeletLink(directory, TaskScope()), link)

    async def samples():
        await metrics.refresh()
        return [(sample.labels, sample.value) for sample in metrics._pod_units().samples]

    assert await samples() == [({"uuid": "GPU-aa", "pool": "p", "pod_namespace": "a", "pod": "job"}, 2)]
    directory.claims.write_text("{")
    assert await samples() == []


@pytest.fixture
def node(tmp_path, kubelet_dir):
    node = Node(tmp_path, kubelet_dir)
    node.start_agent(Injection.ENV)
    return node


async def test_under_env_only_dras_gpus_get_specs_which_a_later_agent_keeps_and_removes(node):
    async def specs(layouts, by_cdi=()):
        assert await node.injector.prepare(layouts, OLD, by_cdi) == {}
        return sorted(node.files())

    assert await specs(BOTH) == []
    ours = ["gpuplane-GPU-a.json", "gpuplane-driver.json"]
    assert await specs(BOTH, ["GPU-a"]) == ours
    assert not (node.kubelet.plugins / MARKER).exists()
    node.kubelet.claims.parent.mkdir()
    node.kubelet.claims.touch()
    node.start_agent(Injection.ENV)
    assert await specs({**BOTH, "GPU-a": None}) == ours
    assert await specs(BOTH) == []


@pytest.mark.parametrize("after_cdi", [False, True])
async def test_under_env_trouble_with_cdi_holds_back_only_dras_gpus(node, after_cdi):
    if after_cdi:
        (node.kubelet.plugins / MARKER).mkdir()
        node.start_agent(Injection.ENV)
    node.write(NVIDIA_SPEC, "rubbish")
    problems = await node.injector.prepare(BOTH, OLD, ["GPU-a"])
    assert {uuid: problem.reason for uuid, problem in problems.items() if uuid} == {"GPU-a": "CDIUnavailable"}


@pytest.mark.parametrize("asked", [True, False], ids=["by its flag", "by the record"])
def test_doctor_checks_cdi_and_the_registry_for_dra(directory, tmp_path, asked):
    if not asked:
        directory.claims.parent.mkdir()
        directory.claims.touch()
    flags = "--hardware", "fake:T4:1", "--kubelet-dir", directory.root, "--cdi-dir", tmp_path, "-o", "json"
    found = {c["check"]: c["result"] for c in json.loads(doctor(*flags, *["--dra"] * asked).stdout)["checks"]}
    assert [found[check] for check in ("cdi-source", "cdi-directory", "dra-registry")] == [
        "ok",
        "ok",
        "missing",
    ]
