"""The engine and its gRPC link, against the fake kubelet's sockets."""

import asyncio
import logging
import random
import shutil
import socket
from contextlib import asynccontextmanager, closing, suppress
from types import SimpleNamespace

import grpc
import pytest

from agent.engines.device_plugin import DevicePluginEngine
from agent.engines.injection import EnvironmentInjector
from agent.engines.interface import Serving
from agent.engines.plugin import AllocationRefused, HeldDevices
from agent.hardware.interface import Partition
from agent.kubelet import calls, link
from agent.kubelet.directory import LONGEST_SOCKET_PATH, KubeletDirectory
from agent.kubelet.wire import deviceplugin_pb2 as messages
from agent.kubelet.wire import methods
from agent.rpc.methods import address
from fakes.kubelet.devices import Booking, DeviceManager, Grant
from fakes.kubelet.grpc_front import GrpcFront
from gpuplane.tasks import TaskScope
from testbed.waiting import eventually
from tests.support.opener import Opener

pytestmark = pytest.mark.sockets

RESOURCE = "gpu.deckhouse.io/p"


def serving(uuid="GPU-a", resource=RESOURCE, slices=1, healthy=True):
    return Serving(uuid, "pool-uid", resource, (Partition(uuid),), slices, healthy)


@asynccontextmanager
async def both_sides(root):
    async with TaskScope() as scope:
        devices = DeviceManager(scope, rng=random.Random(1), on_change=lambda: None)
        async with GrpcFront(devices, root) as front:
            directory = KubeletDirectory(root)
            to_kubelet = link.GrpcKubeletLink(directory, scope)
            engine = DevicePluginEngine(to_kubelet, EnvironmentInjector(), on_offered=lambda: None)

            def allocatable(count, resource=RESOURCE):
                return eventually(lambda: sum(devices.devices.get(resource, {}).values()) == count)

            try:
                yield SimpleNamespace(
                    devices=devices,
                    front=front,
                    link=to_kubelet,
                    engine=engine,
                    directory=directory,
                    allocatable=allocatable,
                    sockets=lambda: sorted(directory.plugins.glob("gpuplane-*")),
                )
            finally:
                await engine.close()


@pytest.fixture
def node(kubelet_dir, caplog, monkeypatch):
    # These wait for what does come, and their two seconds are little on a busy machine.
    monkeypatch.setattr("agent.engines.device_plugin.FAREWELL_SECONDS", 5)
    monkeypatch.setattr("agent.engines.holders.REWRITE_SECONDS", 60)
    yield Opener(lambda: both_sides(kubelet_dir))
    assert [r.getMessage() for r in caplog.get_records("call") if r.levelno >= logging.ERROR] == []


def allocate(node, count=1, name="job"):
    booking = node.devices.bookings[name] = Booking("team-a", name, [])
    return asyncio.to_thread(node.devices.allocate, booking, RESOURCE, count, init=False)


async def test_each_resource_has_a_socket_and_its_list_follows_changes(node):
    other = "cluster.gpu.deckhouse.io/" + "q" * 63
    await node.engine.offer([serving(slices=2), serving("GPU-b", other)])
    await node.allocatable(2)
    await node.allocatable(1, other)
    await node.engine.offer([serving(slices=2, healthy=False), serving("GPU-b", other)])
    await node.allocatable(0)
    assert (len(node.devices.devices[RESOURCE]), len(node.sockets()), node.devices.registrations) == (2, 2, 2)


async def test_an_allocation_names_the_gpu_and_is_then_listed_as_held(node):
    await node.engine.offer([serving(slices=2)])
    await node.allocatable(2)
    grant = await allocate(node, 2)
    assert grant.envs == {"NVIDIA_VISIBLE_DEVICES": "GPU-a"}
    assert await node.link.held_devices() == [HeldDevices("team-a", "job", RESOURCE, grant.ids)]


async def test_a_refusal_is_a_grpc_error_that_names_the_device(node):
    await node.engine.offer([serving()])
    await node.allocatable(1)
    node.devices.devices[RESOURCE] = {"GPU-gone_0": True}
    with pytest.raises(
        AllocationRefused, match=r"FAILED_PRECONDITION: .* no longer offers the device GPU-gone"
    ):
        await allocate(node)


async def test_the_empty_list_arrives_before_the_socket_goes(node):
    for _ in range(20):
        await node.engine.offer([serving(slices=64)])
        await node.allocatable(64)
        await node.engine.offer([])
        await eventually(lambda: not node.devices.serving() and not node.sockets())
        assert node.devices.devices[RESOURCE] == {}


async def test_a_stop_withdraws_nothing_and_leaves_no_socket(node):
    await node.engine.offer([serving(slices=3)])
    await node.allocatable(3)
    await node.engine.close()
    await node.allocatable(0)
    assert (len(node.devices.devices[RESOURCE]), node.sockets()) == (3, [])


@pytest.mark.parametrize(
    "mishap",
    [
        lambda front: front.restart(),
        lambda front: front.restart(delete_sockets=False),
        lambda front: front.drop(RESOURCE),
    ],
    ids=["restart", "restart that keeps the sockets", "dropped stream"],
)
async def test_it_registers_again_with_the_same_ids_and_reports_no_trouble(node, mishap):
    await node.engine.offer([serving()])
    await node.allocatable(1)
    before = dict(node.devices.devices[RESOURCE])
    await mishap(node.front)
    await eventually(lambda: node.engine.hindrance(serving()) or node.devices.registrations == 2)
    await node.allocatable(1)
    assert (node.devices.devices[RESOURCE], len(node.sockets())) == (before, 1)
    assert node.engine.hindrance(serving()) is None
    assert (await allocate(node)).envs == {"NVIDIA_VISIBLE_DEVICES": "GPU-a"}


async def test_it_waits_for_a_kubelet_whose_directory_is_missing(node):
    await node.front.stop()
    shutil.rmtree(node.directory.plugins)
    await node.engine.offer([serving()])
    problem = await eventually(lambda: node.engine.hindrance(serving()))
    assert problem.reason == "KubeletUnavailable"
    assert f"{node.directory.registration}: No such file" in problem.message
    await node.front.start()
    await eventually(lambda: node.engine.has_offered(serving()) and not node.engine.hindrance(serving()))


async def test_a_kubelet_that_stays_away_is_reported_and_logged_once(node, monkeypatch, caplog):
    monkeypatch.setattr(link, "PATIENCE_SECONDS", 0.5)
    await node.engine.offer([serving()])
    await node.allocatable(1)
    await node.front.stop()
    await eventually(lambda: node.engine.hindrance(serving()))
    assert sum("cannot register" in message for message in caplog.messages) == 1


async def test_a_refused_registration_is_reported_in_the_kubelets_words(node):
    refused = serving(resource="kubernetes.io/p")
    await node.engine.offer([refused])
    assert "is no extended resource" in (await eventually(lambda: node.engine.hindrance(refused))).message


async def test_a_registration_that_no_stream_follows_is_made_again(node, monkeypatch):
    async def ignore(plugin):
        del node.devices.open
        plugin.channel.close()

    node.devices.open = ignore
    monkeypatch.setattr(link, "WATCH_SECONDS", 0.5)
    await node.engine.offer([serving()])
    await node.allocatable(1)
    assert len(node.sockets()) == 1


async def test_only_dead_sockets_of_our_own_are_removed(node):
    dead, live, foreign = (
        node.directory.plugins / f"{n}.sock" for n in ("gpuplane-0", "gpuplane-1", "other")
    )
    for path in (dead, foreign):
        with socket.socket(socket.AF_UNIX) as crashed:
            crashed.bind(bytes(path))
    with socket.socket(socket.AF_UNIX) as running:
        running.bind(bytes(live))
        running.listen()
        await node.engine.offer([serving()])
        await node.allocatable(1)
    assert [path.exists() for path in (dead, live, foreign)] == [False, True, True]


async def test_the_longest_directory_that_is_accepted_works(kubelet_dir):
    room = LONGEST_SOCKET_PATH - len(bytes(KubeletDirectory(kubelet_dir).new_endpoint())) - 1
    with pytest.raises(ValueError, match="is too long"):
        KubeletDirectory(kubelet_dir / ("é" + "x" * (room - 1)))
    async with both_sides(kubelet_dir / ("x" * room)) as node:
        await node.engine.offer([serving()])
        await node.allocatable(1)
        assert [len(bytes(path)) for path in node.sockets()] == [LONGEST_SOCKET_PATH]


async def test_a_client_that_sends_the_sockets_path_as_authority_is_served(node):
    """As Go's client does, unless it is told otherwise."""
    await node.engine.offer([serving()])
    await node.allocatable(1)
    [path] = node.sockets()
    options = [("grpc.default_authority", f"/var/lib/kubelet/device-plugins/{path.name}")]
    async with grpc.aio.insecure_channel(address(path), options) as channel:
        assert len((await methods.LIST_AND_WATCH.on(channel)(messages.Empty()).read()).devices) == 1


async def test_a_silent_kubelet_gets_localhost_as_authority_and_a_deadline(kubelet_dir, monkeypatch):
    monkeypatch.setattr(calls, "LIST_SECONDS", 4)
    directory, heard = KubeletDirectory(kubelet_dir), bytearray()
    empty_settings_frame = bytes([0, 0, 0, 4, 0, 0, 0, 0, 0])

    async def listen(reader, writer):
        writer.write(empty_settings_frame)
        with suppress(ConnectionError), closing(writer):
            while chunk := await reader.read(4096):
                heard.extend(chunk)

    directory.pod_resources.parent.mkdir()
    async with await asyncio.start_unix_server(listen, directory.pod_resources):
        with pytest.raises(TimeoutError, match="no answer in 4 s"):
            await calls.list_pods(directory)
    assert b":authority\x09localhost" in heard and b"/v1.PodResourcesLister/List" in heard


async def test_a_list_of_pods_may_pass_grpcs_default_limit(node):
    ids = tuple(f"{n:063}" for n in range(70_000))
    node.devices.bookings["big"] = Booking("team-a", "big", [Grant("example.com/many", ids, {}, False)])
    assert (await node.link.held_devices())[0].ids == ids


async def test_a_refused_registration_keeps_no_other_pool_from_the_kubelet(node):
    await node.engine.offer([serving("GPU-b", "kubernetes.io/p"), serving()])
    await node.allocatable(1)
    assert node.engine.hindrance(serving()) is None


async def test_a_refused_registration_keeps_no_checkpoint_from_being_written(node):
    refused = serving("GPU-b", "kubernetes.io/p")
    await node.engine.offer([refused])
    await eventually(lambda: node.engine.hindrance(refused))
    node.directory.checkpoint.write_text("{")
    assert await node.engine.holders() == []


async def test_a_kubelet_that_never_had_a_plugin_is_not_asked_for_a_checkpoint(node):
    assert (await node.engine.holders(), node.devices.registrations) == ([], 0)
