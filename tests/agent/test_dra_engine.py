"""The DRA engine by itself. The test plays the scheduler and the kubelet, in any order."""

import asyncio
import random
from contextlib import asynccontextmanager
from itertools import count
from types import SimpleNamespace

import pytest

from agent.engines.dra import engine as engine_module
from agent.engines.dra.claims import STALE_SECONDS, WAIT_SECONDS
from agent.engines.dra.engine import GRACE_SECONDS, MAY_BE_STARTING, DraEngine
from agent.engines.dra.link import ClaimRef, ClaimRefused
from agent.engines.dra.publisher import INHERITED_SECONDS
from agent.engines.dra.units import units_of
from agent.engines.interface import Serving, pool_tag
from agent.engines.plugin import Checkpoint
from agent.hardware.interface import Gpu, Locality, Partition, Survey
from agent.health.ledger import FaultLedger
from agent.obstacle import Obstacle
from fakes.apiserver.admission import User
from fakes.apiserver.dra import DraSupport
from fakes.apiserver.server import ApiServer
from gpuplane.api import dra
from gpuplane.api.core import NAMESPACE, NODE
from gpuplane.api.device import Fault, Hardware, Pci
from gpuplane.api.node_state import Report
from gpuplane.clock import Clock
from gpuplane.kube.client import Client
from gpuplane.kube.errors import api_error
from gpuplane.tasks import TaskScope
from testbed.waiting import eventually
from tests.support import manifests
from tests.support.claims import CLAIM, SLICE, resource_slice
from tests.support.opener import Opener

A, B = "GPU-aa", "GPU-bb"
DRIVER = "gpu.deckhouse.io/gpu=driver"


def serving(gpu=A, pool="p", *, slices=1, starts=(), **fields):
    partitions = tuple(Partition(f"MIG-{s}", s, profile="1g.10gb", memory_mib=9984) for s in starts)
    partitions = partitions or (Partition(gpu),)
    fields = {"pool_name": pool, "pci_address": gpu, **fields}
    return Serving(gpu, f"uid-{pool}", f"gpu.deckhouse.io/{pool}", partitions, slices, **fields)


CORDONED, FAULTED = serving(healthy=False, cordoned=True), serving(healthy=False)


class Link:
    def __init__(self):
        self.plugin = self.saved = self.disk_error = None
        self.answers = self.registers = True
        self.running, self.with_claims = [], False

    async def open(self, plugin):
        self.plugin = plugin
        plugin.set_registered(self.registers)

    async def close(self, plugin):
        self.plugin = None

    async def pods(self):
        if not self.answers:
            raise ConnectionRefusedError("no kubelet")
        return self.running

    async def lists_claims(self):
        await self.pods()
        return self.with_claims

    async def load(self):
        return self.saved

    async def save(self, content):
        if self.disk_error:
            raise self.disk_error
        self.saved = content


class Node:
    def __init__(self, scope, name="n1"):
        self.name, self.scope, self.link = name, scope, Link()
        self.server = ApiServer(clock=Clock(), rng=random.Random(1))
        self.admin = Client(self.server.connect(User("admin")), clock=Clock())
        self.wire = self.server.connect(User("agent"))
        self.traffic = self.server.traffic["agent"]
        self.monitor = SimpleNamespace(
            survey=Survey("boot-1", gpus=tuple(Gpu(Hardware(Pci(address=u), u)) for u in (A, B))),
            ledger=FaultLedger(Report(), (), ()),
            release=SimpleNamespace(halts_pods=False),
        )
        self.releases, self.plugin_resources = 0, {}
        self._numbers, self._life = count(), None

    async def restart(self, *servings, reboot=False):
        """An agent's first pass offers nothing, and then what it has configured."""
        if self._life:
            await self.engine.close()
            self._life.cancel()
        if reboot:
            self.monitor.survey = self.monitor.survey._replace(boot_id="boot-2")
        born = asyncio.Event()

        async def live():
            async with TaskScope() as scope:
                client = Client(self.wire, clock=Clock(rng=random.Random(1)))
                callbacks = {
                    "on_offered": lambda: None,
                    "on_release": self._on_release,
                    "checkpoint": self._checkpoint,
                }
                self.engine = DraEngine(self.link, client, self.name, self.monitor, scope=scope, **callbacks)
                born.set()
                await asyncio.Event().wait()

        self._life = self.scope.spawn(live())
        await born.wait()
        await self.offer()
        await self.offer(*servings)

    async def _checkpoint(self):
        return Checkpoint(offered=self.plugin_resources)

    def _on_release(self):
        self.releases += 1

    async def offer(self, *servings):
        await self.engine.offer(servings)
        await asyncio.sleep(1)

    async def slices(self):
        return sorted(await self.admin.list(SLICE), key=lambda one: one["metadata"]["name"])

    async def devices(self):
        return [device["name"] for one in await self.slices() for device in one["spec"]["devices"] or ()]

    async def allocate(self, *devices, pool="p", pod=None, namespace="a", device_class=None, **result):
        """A claim with one request, for a Pod that the kubelet lists."""
        name = f"claim-{next(self._numbers)}"
        pod = pod or name.replace("claim", "pod")
        request = {"name": "r", "exactly": {"deviceClassName": device_class or dra.class_name(pool)}}
        manifest = CLAIM.manifest(name, namespace=namespace, spec={"devices": {"requests": [request]}})
        claim = await self.admin.create(CLAIM, manifest)
        ours = {"request": "r", "driver": dra.DRIVER, "pool": f"n1/{pool}/{pool_tag(f'uid-{pool}')}"}
        results = [{**ours, "device": device, **result} for device in devices or ["gpu-aa"]]
        results.append({"request": "r", "driver": "example.com", "pool": "theirs", "device": "nic"})
        claim["status"] = {
            "allocation": {"devices": {"results": results}},
            "reservedFor": [{"resource": "pods", "name": pod, "uid": name}],
        }
        await self.admin.update(CLAIM, claim, subresource="status")
        self.link.running.append(f"{namespace}/{pod}")
        return ClaimRef(namespace, name, claim["metadata"]["uid"])

    async def prepare(self, claim):
        return [name for device in await self.link.plugin.prepare(claim) for name in device.cdi_devices]

    async def run(self, *devices, **how):
        await self.prepare(claim := await self.allocate(*devices, **how))
        return claim

    async def vanish(self, claim):
        """As after a forced deletion."""
        await self.admin.delete(CLAIM, claim.name, claim.namespace)
        self.link.running.clear()

    async def holders(self):
        return [holder.name for holder in await self.engine.holders()]


@pytest.fixture
def node():
    @asynccontextmanager
    async def running():
        async with TaskScope() as scope:
            node = Node(scope)
            await node.admin.create(NODE, NODE.manifest(node.name))
            for namespace in "ab":
                await node.admin.create(NAMESPACE, manifests.namespace(namespace))
            await node.restart()
            yield node

    return Opener(running)


async def test_a_node_that_never_had_a_dra_pool_asks_the_api_server_nothing_and_leaves_nothing(node):
    assert await node.holders() == []
    node.link.answers = False
    assert await node.holders() == []
    assert (node.link.plugin, node.link.saved) == (None, None)
    assert (node.traffic.reads, node.traffic.lists, node.traffic.watches, node.traffic.writes) == (0, 0, 0, 0)


async def test_a_slice_describes_its_units_and_belongs_to_the_node(node):
    await node.offer(serving(starts=[4], product="é" * 40, memory_mib=81920, locality=Locality(0)))
    [one] = await node.slices()
    assert one["spec"]["devices"] == [
        {
            "name": "gpu-aa-m4",
            "attributes": {
                "pool": {"string": "p"},
                "poolUID": {"string": "uid-p"},
                "uuid": {"string": A},
                "product": {"string": "é" * 32},
                "pciAddress": {"string": A},
                "profile": {"string": "1g.10gb"},
                "memoryMiB": {"int": 9984},
                "numaNode": {"int": 0},
            },
        }
    ]
    assert one["metadata"]["ownerReferences"] == [NODE.reference((await node.admin.get(NODE, "n1")).metadata)]


@pytest.mark.parametrize(
    ("pack", "order"),
    [
        (False, "aa-m0-s0 bb-m0-s0 aa-m1-s0 bb-m1-s0 aa-m0-s1 bb-m0-s1 aa-m1-s1 bb-m1-s1"),
        (True, "aa-m0-s0 aa-m0-s1 aa-m1-s0 aa-m1-s1 bb-m0-s0 bb-m0-s1 bb-m1-s0 bb-m1-s1"),
    ],
)
def test_the_first_free_unit_is_the_one_that_the_strategy_wants(pack, order):
    units = units_of("n1", [serving(gpu, slices=2, starts=[0, 1], pack=pack) for gpu in (B, A)])
    assert [key.device.removeprefix("gpu-") for key in units] == order.split()


async def test_the_largest_node_with_the_longest_names_is_published_in_one_write_a_slice(node):
    node.name = ".".join(["n" * 62] * 4)
    await node.admin.create(NODE, NODE.manifest(node.name))
    uuids = [f"GPU-{n:08x}-0000-0000-0000-{'f' * 12}" for n in range(8)]
    servings = [serving(uuid, "p" * 63, slices=64, starts=range(7), pack=True) for uuid in uuids]
    servings = [one._replace(pool_uid="uid") for one in servings]
    await node.restart(*servings)

    async def headers():
        pools = [one["spec"]["pool"] for one in await node.slices()]
        return {(pool["generation"], pool["resourceSliceCount"]) for pool in pools}

    assert (len(set(await node.devices())), node.traffic.writes, await headers()) == (3584, 28, {(1, 28)})
    assert all(map(node.engine.has_offered, servings))

    await node.offer(servings[0]._replace(failed_starts=(0,)), *servings[1:])
    assert (len(await node.devices()), node.traffic.writes, await headers()) == (3520, 29, {(1, 28)})
    await node.offer(*servings[:2])
    assert (len(await node.devices()), await headers()) == (896, {(2, 7)})


async def test_nothing_is_offered_until_the_kubelet_has_the_plugin_and_the_slice_is_stored(node):
    node.link.registers = False
    await node.offer(serving())
    assert (await node.devices(), node.engine.has_offered(serving())) == ([], False)
    node.engine.set_registered(False, "no answer")
    assert node.engine.hindrance(serving()).reason == "KubeletUnavailable"
    node.wire.disconnect()
    node.engine.set_registered(True)
    await asyncio.sleep(60)
    assert (node.engine.has_offered(serving()), node.engine.hindrance(serving())) == (False, None)
    node.wire.reconnect()
    await asyncio.sleep(60)
    assert (await node.devices(), node.engine.has_offered(serving())) == (["gpu-aa"], True)


async def test_a_wiped_slice_returns_with_the_kubelet_and_a_fault_leaves_without_it(node):
    await node.offer(serving(), serving(B, "q"))
    node.engine.set_registered(False)
    await node.admin.delete(SLICE, f"n1-gpuplane-{pool_tag('uid-q')}-000")
    await node.offer(FAULTED, serving(B, "q"))
    assert await node.devices() == []
    node.engine.set_registered(True)
    await asyncio.sleep(1)
    assert await node.devices() == ["gpu-bb"]


async def test_a_restart_writes_nothing_but_to_remove_what_is_no_longer_wanted(node):
    await node.offer(serving(), serving(B, "q"))
    for stranger in (resource_slice("x", "n2"), resource_slice("y", "n1", driver="example.com")):
        await node.admin.create(SLICE, stranger)
    writes = node.traffic.writes
    await node.restart(serving())
    assert node.traffic.writes == writes and node.engine.has_offered(serving())
    await asyncio.sleep(INHERITED_SECONDS)
    assert (node.traffic.writes, await node.devices()) == (writes + 1, ["gpu-aa", "unit-0", "unit-0"])


async def test_the_watch_ends_with_the_last_slice_but_the_plugin_stays(node):
    await node.offer(serving())
    await node.offer()
    watches = node.traffic.watches
    await asyncio.sleep(3 * 3600)
    assert (await node.slices(), node.traffic.watches, node.link.plugin) == ([], watches, node.engine)
    await node.offer(serving())
    assert await node.devices() == ["gpu-aa"]


async def test_a_cluster_without_dra_is_a_hindrance_that_costs_little_and_ends_by_itself(node):
    node.server.support_dra(DraSupport.NO_API)
    await node.offer(serving())
    await asyncio.sleep(600)
    problem = node.engine.hindrance(serving())
    assert problem.reason == "DRAUnavailable" and "resource.k8s.io/v1" in problem.message
    assert node.traffic.lists < 100 and await node.holders() == []
    node.server.support_dra(DraSupport.EXTENDED_RESOURCES)
    await asyncio.sleep(60)
    assert node.engine.hindrance(serving()) is None and node.engine.has_offered(serving())


async def test_a_role_that_is_too_old_is_named(node):
    await node.offer(serving())
    for _ in range(4):
        node.wire.fail_next(api_error(403, "Forbidden", "not you"))
    await node.offer(serving(), serving(B))
    assert "not you" in node.engine.hindrance(serving()).message
    await asyncio.sleep(60)
    assert (node.engine.hindrance(serving()), await node.devices()) == (None, ["gpu-aa", "gpu-bb"])


async def test_a_claim_gets_each_name_once_and_both_calls_can_be_repeated(node):
    await node.offer(serving(slices=2, starts=[0, 4]))
    claim = await node.allocate("gpu-aa-m0-s0", "gpu-aa-m0-s1", "gpu-aa-m4-s1")
    names = [DRIVER, *(f"gpu.deckhouse.io/gpu={A}_m{start}_1g.10gb" for start in (0, 4))]
    assert await asyncio.gather(node.prepare(claim), node.prepare(claim)) == [names, names]
    held = [(h.uuid, h.pool_tag, h.name, h.start, h.backend) for h in await node.engine.holders()]
    assert held == [(A, pool_tag("uid-p"), "a/pod-0", start, "DRA") for start in (0, 4)]
    for _ in range(2):
        await node.engine.unprepare(claim)
    assert await node.holders() == []


@pytest.mark.parametrize(
    ("how", "words"),
    [
        ({"device_class": "everything"}, "without naming the DeviceClass p.gpu.deckhouse.io"),
        ({"device_class": dra.class_name("q")}, "without naming the DeviceClass p.gpu.deckhouse.io"),
        ({"namespace": "b"}, "another namespace's"),
        ({"adminAccess": True}, "adminAccess"),
        ({"device": "nonsense"}, "no device of this node"),
        ({"device": "gpu-bb"}, "does not have gpu-bb ready"),
        ({"pool": "q"}, "does not have gpu-aa ready"),
    ],
)
async def test_a_claim_that_went_round_the_pool_is_refused_and_holds_nothing(node, how, words):
    await node.offer(serving(pool_namespace="a"))
    with pytest.raises(ClaimRefused, match=words):
        await node.run(**how)
    assert await node.holders() == []


async def test_a_claim_with_another_uid_is_refused_and_another_drivers_is_not_ours(node):
    await node.offer(serving())
    with pytest.raises(ClaimRefused, match="is gone"):
        await node.prepare((await node.allocate())._replace(uid="earlier"))
    assert await node.prepare(await node.allocate(driver="example.com")) == []
    assert await node.holders() == []


async def test_a_claim_that_cannot_be_recorded_is_refused_but_a_full_disk_keeps_no_pod_from_ending(node):
    await node.offer(serving())
    claim, node.link.disk_error = await node.allocate(), OSError("no space")
    for _ in range(2):
        with pytest.raises(ClaimRefused, match="no space"):
            await node.prepare(claim)
    await node.engine.unprepare(claim)
    assert await node.holders() == []


@pytest.mark.parametrize("now", [[CORDONED], [FAULTED], []], ids=["cordoned", "faulted", "moving"])
async def test_a_prepared_claim_is_answered_again_by_the_next_agent_without_the_api_server(node, now):
    await node.offer(serving())
    claim = await node.run()
    await node.restart(*now)
    node.wire.disconnect()
    assert await node.prepare(claim) == [DRIVER, f"gpu.deckhouse.io/gpu={A}"]
    assert await node.holders() == ["a/pod-0"]


async def test_after_a_reboot_a_claim_waits_for_its_instance_and_its_spec(node):
    instances = serving(starts=[0])
    await node.offer(instances)
    claim = await node.run("gpu-aa-m0")
    await node.restart(reboot=True)
    answer = asyncio.ensure_future(node.prepare(claim))
    await node.offer(instances._replace(healthy=False, shaken=True))
    assert not answer.done()
    await node.offer(instances._replace(healthy=False, cordoned=True))
    assert answer.result() == [DRIVER, f"gpu.deckhouse.io/gpu={A}_m0_1g.10gb"]
    assert await node.holders() == ["a/pod-0"]


async def test_a_reboot_frees_a_gpu_that_was_moving_and_its_claim_never_gets_it_back(node):
    await node.offer(serving())
    claim = await node.run()
    await node.restart(reboot=True)
    await asyncio.sleep(INHERITED_SECONDS + GRACE_SECONDS)
    assert await node.holders() == []
    await node.offer(serving(pool="q"))
    with pytest.raises(ClaimRefused, match="delete the Pod"):
        await node.prepare(claim)


async def test_a_unit_goes_to_the_next_claim_only_once_the_first_is_unprepared(node):
    await node.offer(serving())
    first = await node.run()
    await node.vanish(first)
    second = asyncio.ensure_future(node.run())
    await asyncio.sleep(WAIT_SECONDS - 1)
    assert not second.done()
    await node.engine.unprepare(first)
    await second
    assert await node.holders() == ["a/pod-1"]


async def test_a_claim_that_no_kubelet_unprepares_yields_even_to_a_pod_of_the_same_name(node):
    await node.offer(serving())
    await node.vanish(await node.run(pod="web-0"))
    second = await node.allocate(pod="web-0")
    with pytest.raises(ClaimRefused, match="still held"):
        await node.prepare(second)
    await asyncio.sleep(STALE_SECONDS)
    assert await node.prepare(second)


@pytest.mark.parametrize("doubt", [None, "Pod listed", "claim exists", "kubelet away", "API server away"])
async def test_a_claim_is_stale_only_once_both_the_kubelet_and_the_api_server_say_so(node, doubt):
    await node.offer(serving())
    claim = await node.run()
    if doubt != "claim exists":
        await node.vanish(claim)
    node.link.running = ["a/pod-0"] if doubt == "Pod listed" else []
    node.link.answers = doubt != "kubelet away"
    if doubt == "API server away":
        node.wire.disconnect()
    assert await node.holders() == ["a/pod-0"]
    await asyncio.sleep(STALE_SECONDS + 1)
    assert await node.holders() == (["a/pod-0"] if doubt else [])


@pytest.mark.parametrize("now", [[CORDONED], []], ids=["cordoned", "moving"])
class TestAWithdrawal:
    async def test_is_in_flight_until_its_write_has_landed_and_a_little_longer(self, node, now):
        await node.offer(serving())
        node.wire.disconnect()
        node.engine.narrow(now)
        await asyncio.sleep(300)
        assert await node.holders() == [MAY_BE_STARTING]
        node.wire.reconnect()

        async def landed():
            return not await node.devices()

        await eventually(landed)
        assert (await node.holders(), node.releases) == ([MAY_BE_STARTING], 0)
        await asyncio.sleep(GRACE_SECONDS + 1)
        assert (await node.holders(), node.releases) == ([], 1)
        with pytest.raises(ClaimRefused, match="delete the Pod"):
            await node.run()

    async def test_ends_beside_a_claim_that_requests_nothing(self, node, now):
        await node.offer(serving())
        await node.admin.create(CLAIM, CLAIM.manifest("empty", namespace="a", spec={}))
        node.link.running.append("a/bystander")
        await node.offer(*now)
        await asyncio.sleep(GRACE_SECONDS + 1)
        assert await node.holders() == []

    @pytest.mark.parametrize("delay", [0, 600], ids=["at once", "after its volume"])
    async def test_lets_a_pod_start_that_was_scheduled_just_before(self, node, now, delay):
        await node.offer(serving())
        claim = await node.allocate()
        await node.offer(*now)
        await asyncio.sleep(delay)
        assert await node.holders()
        assert await node.prepare(claim) == [DRIVER, f"gpu.deckhouse.io/gpu={A}"]
        await node.engine.unprepare(claim)
        await asyncio.sleep(GRACE_SECONDS + 1)
        assert await node.holders() == []


async def test_what_an_earlier_agent_offered_holds_a_moved_gpu_until_it_is_gone_and_its_pod_starts(node):
    await node.offer(serving(starts=[4], pool_namespace="a"))
    await node.restart()
    assert await node.holders() == [MAY_BE_STARTING]
    with pytest.raises(ClaimRefused, match="another namespace's"):
        await node.run("gpu-aa-m4", namespace="b")
    node.link.running.clear()
    claim = await node.allocate("gpu-aa-m4")
    await asyncio.sleep(INHERITED_SECONDS + GRACE_SECONDS + 1)
    assert (await node.slices(), await node.holders()) == ([], ["a/pod-1"])
    assert await node.prepare(claim) == [DRIVER, f"gpu.deckhouse.io/gpu={A}_m4_1g.10gb"]


async def test_a_slice_from_before_a_reboot_starts_no_pod_and_holds_its_gpu_only_while_it_is_there(node):
    await node.offer(serving(starts=[4]))
    await node.restart(reboot=True)
    assert await node.holders() == [MAY_BE_STARTING]
    with pytest.raises(ClaimRefused, match="does not have gpu-aa-m4 ready"):
        await node.run("gpu-aa-m4")
    assert await node.holders() == []


async def test_no_gpu_counts_as_free_before_the_earlier_agents_slices_are_listed(node):
    await node.offer(serving())
    node.wire.disconnect()
    await node.restart()
    with pytest.raises(Obstacle, match="has not listed"):
        await node.holders()


async def test_a_pool_is_held_back_while_the_kubelet_takes_its_name_for_a_device_plugins(node):
    node.plugin_resources[serving().resource_name] = []
    await node.offer(serving(), serving(B, "q"))
    assert (await node.devices(), node.engine.hindrance(serving()).reason) == (
        ["gpu-bb"],
        "StaleDevicePlugin",
    )
    node.plugin_resources.clear()
    await asyncio.sleep(10)
    assert node.engine.has_offered(serving()) and node.engine.hindrance(serving()) is None


async def test_a_fault_stops_the_next_claim_at_once(node):
    await node.offer(serving())
    claim = await node.allocate()
    node.engine.narrow([FAULTED])
    with pytest.raises(ClaimRefused, match="out of order"):
        await node.prepare(claim)
    assert await node.holders() == []


async def test_a_gpu_that_was_found_free_is_not_given_out_again_when_its_fault_clears(node):
    await node.offer(serving())
    claim = await node.allocate()
    node.engine.narrow([])
    node.monitor.ledger.enter(A, Fault("XID", "it fell off", "then"), "")
    assert await node.holders() == []
    node.monitor.ledger.recheck(A, "again", passed=True)
    with pytest.raises(ClaimRefused):
        await node.prepare(claim)


@pytest.mark.parametrize(
    "damage",
    [
        lambda _: None,
        lambda content: content[:-9],
        lambda content: content.replace(b'"version":1', b'"version":2'),
        lambda content: content.replace(b"gpu-aa", b"\xff"),
        lambda content: content.replace(b"gpu-aa", b"other"),
        lambda _: b'{"x":' + b"[" * 100_000,
    ],
    ids=["lost", "cut", "newer", "no text", "no device", "deep"],
)
async def test_a_record_is_made_anew_from_the_api_server_and_no_gpu_counts_as_free_before(node, damage):
    await node.offer(serving())
    claim = await node.run()
    node.link.saved, node.link.with_claims = damage(node.link.saved), True
    node.wire.disconnect()
    await node.restart()
    began = asyncio.get_running_loop().time()
    with pytest.raises(Obstacle, match="cannot read ResourceClaims"):
        await node.holders()
    assert asyncio.get_running_loop().time() - began == pytest.approx(engine_module.RECOVERY_SECONDS)
    node.wire.reconnect()
    await asyncio.sleep(30)
    await node.restart()
    assert await node.holders() == ["a/pod-0"]
    await node.engine.unprepare(claim)
    assert await node.holders() == []
