"""The Identity and Controller services, called as the sidecars call them."""

import asyncio
import time

import pytest

from agent.storage.catalog import owning, provisioning
from agent.storage.catalog.provisioning import Order
from agent.storage.csi import csi_pb2 as csi
from agent.storage.host import ProgramTimedOut
from agent.storage.lun.errors import LunError
from agent.storage.qsd.growth import Growth
from tests.storage.csi.rig import BLOCK, MIB, NODE, SHARED_BLOCK, SIZE, mount, refusal

pytestmark = pytest.mark.storage


async def listed(rig, kind, **filters):
    response = await rig.call(f"list_{kind}s", **filters)
    return [getattr(getattr(entry, kind), f"{kind}_id") for entry in response.entries], response.next_token


async def test_the_driver_says_what_it_is_and_whether_it_reaches_the_lun(rig, monkeypatch):
    info = await rig.call("get_plugin_info")
    assert info.name == "lun.gpu.deckhouse.io" and info.vendor_version
    service, expansion = (await rig.call("get_plugin_capabilities")).capabilities
    assert service.service.type == service.Service.CONTROLLER_SERVICE
    assert expansion.volume_expansion.type == expansion.VolumeExpansion.ONLINE
    offered = {each.rpc.type for each in (await rig.call("controller_get_capabilities")).capabilities}
    assert offered == set(csi.ControllerServiceCapability.RPC.Type.values()) - {0}
    assert (await refusal(rig.call("node_get_info"))).startswith("UNIMPLEMENTED")
    assert (await rig.call("probe")).ready.value

    async def cut_off():
        raise LunError("no path")

    monkeypatch.setattr(rig.lun.store, "read", cut_off)
    assert await refusal(rig.call("probe")) == "FAILED_PRECONDITION: cannot read the catalog: no path"


async def test_each_bad_request_gets_its_code_and_its_cause_and_changes_nothing(rig):
    volume, other = await rig.volume("disk"), await rig.volume("other")
    await rig.keeper.change(lambda catalog: owning.filesystem_made(catalog, volume, "ext4"))
    await rig.keeper.change(lambda catalog: owning.register(catalog, "node-c"))
    await rig.attaching(volume, use=mount())
    snapshot = await rig.snapshot("snap", volume)
    before, call, new = await rig.lun.store.generation(), rig.call, rig.creating

    def expanding(volume, **sizes):
        return call("controller_expand_volume", volume_id=volume, capacity_range=sizes)

    cases = {
        "INVALID_ARGUMENT": [
            (new(""), "name is required"),
            (new("é" * 65), "at most 128 bytes"),
            (new("a\x1b"), "control characters"),
            (new("a", uses=[]), "volume_capabilities is required"),
            (new("a", uses=[{"block": {}}]), "needs an access mode"),
            (new("a", uses=[{"access_mode": {"mode": 1}}]), "either block or mount"),
            (new("a", uses=[mount(mode=99)]), "access mode 99"),
            (new("a", uses=[BLOCK, mount(mode="MULTI_NODE_MULTI_WRITER")]), "on one node only"),
            (new("a", uses=[mount("zfs")]), "use ext4 or xfs"),
            (new("a", -1), "negative"),
            (new("a", capacity_range={"required_bytes": 2, "limit_bytes": 1}), "below"),
            (new("a", parameters={"exprot": "nbd"}), "unknown parameter 'exprot'"),
            (new("a", parameters={"export": "iscsi"}), "none of auto, vduse"),
            (new("a", parameters={"export": "vhost-user"}), "use volumeMode Filesystem"),
            (new("a", mutable_parameters={"iops": "1"}), "no mutable parameters"),
            (new("a", volume_content_source={}), "neither a snapshot nor a volume"),
            (new("a", snapshot=snapshot, uses=[mount("xfs")]), "holds ext4"),
            (new("a", clone=volume, uses=[mount("xfs")]), "holds ext4"),
            (call("delete_volume"), "volume_id is required"),
            (rig.attaching(""), "volume_id is required"),
            (rig.attaching(other, ""), "node_id is required"),
            (rig.attaching(other, use=None), "volume_capability is required"),
            (rig.attaching(other, use=mount(mode="MULTI_NODE_READER_ONLY")), "on one node only"),
            (call("controller_unpublish_volume"), "volume_id is required"),
            (call("validate_volume_capabilities", volume_id=volume), "volume_capabilities is required"),
            (call("list_volumes", max_entries=-1), "negative"),
            (call("get_capacity", parameters={"a": "b"}), "unknown parameter"),
            (call("controller_expand_volume", volume_id=volume), "capacity_range is required"),
            (expanding(volume), "needs required_bytes"),
            (rig.snapshot("", volume), "name is required"),
            (rig.snapshot("a", ""), "source_volume_id is required"),
            (call("create_snapshot", name="a", source_volume_id=volume, parameters={"a": ""}), "takes none"),
            (call("delete_snapshot"), "snapshot_id is required"),
        ],
        "NOT_FOUND": [
            (new("a", snapshot=volume), "no snapshot"),
            (new("a", clone=snapshot), "no volume"),
            (rig.attaching("../" + "ü" * 100_000), "no volume '../üü"),
            (rig.attaching(other, "node-x"), "no driver has started on node 'node-x'"),
            (call("validate_volume_capabilities", volume_id="x", volume_capabilities=[BLOCK]), "no volume"),
            (expanding("x", required_bytes=1), "no volume"),
            (rig.snapshot("a", "x"), "no volume"),
        ],
        "ALREADY_EXISTS": [
            (new("disk", 2 * SIZE), f"with {SIZE} bytes"),
            (new("disk", parameters={"export": "nbd"}), "with export auto"),
            (new("disk", clone=other), "made from no source"),
            (new("disk", 0, uses=[mount("xfs")]), "holds ext4"),
            (rig.attaching(volume, use=mount(), readonly=True), "another capability"),
            (rig.snapshot("snap", other), f"of volume {volume}"),
        ],
        "FAILED_PRECONDITION": [
            (call("delete_volume", volume_id=volume), f"attached to {NODE}"),
            (rig.attaching(volume, "node-c", SHARED_BLOCK), f"attached to {NODE}"),
        ],
        "OUT_OF_RANGE": [
            (new("a", 2**63 - 1), "at most 64 TiB"),
            (new("a", capacity_range={"required_bytes": 1, "limit_bytes": 2}), "whole MiB"),
            (new("a", capacity_range={"limit_bytes": SIZE}, uses=[mount("xfs")]), "xfs needs 300 MiB"),
            (new("a", MIB, snapshot=snapshot), "smaller than its source"),
            (expanding(volume, required_bytes=2**47), "at most 64 TiB"),
            (expanding(volume, limit_bytes=MIB), "cannot shrink"),
        ],
        "ABORTED": [
            (call("list_volumes", starting_token="7"), "list from the start"),
            (call("list_snapshots", starting_token=volume), "list from the start"),
        ],
    }
    answers = [(code, cause, await refusal(made)) for code, some in cases.items() for made, cause in some]

    assert [each for each in answers if not (each[2].startswith(each[0]) and each[1] in each[2])] == []
    assert await rig.lun.store.generation() == before


async def test_each_call_can_be_repeated_and_the_last_leaves_the_group_empty(rig):
    async def twice(method, **fields):
        first = await rig.call(method, **fields)
        generation = await rig.lun.store.generation()
        assert await rig.call(method, **fields) == first
        assert await rig.lun.store.generation() == generation
        return first

    name, started = "../$(a) 'b'\n\"ü\" --".ljust(127, "x"), time.time_ns()
    wish = {
        "volume_capabilities": [mount("xfs")],
        "capacity_range": {"required_bytes": 10**6},
        "parameters": {"csi.storage.k8s.io/pvc/name": "data", "export": "nbd"},
    }
    made = (await twice("create_volume", name=name, **wish)).volume
    volume = made.volume_id
    assert made.capacity_bytes == 300 * MIB and not made.HasField("content_source")

    await twice("controller_publish_volume", volume_id=volume, node_id=NODE, volume_capability=mount("xfs"))
    [entry] = (await rig.call("list_volumes")).entries
    assert (entry.volume, entry.status.published_node_ids) == (made, [NODE])

    snapshot = (await twice("create_snapshot", name=name, source_volume_id=volume)).snapshot
    assert (snapshot.source_volume_id, snapshot.size_bytes, snapshot.ready_to_use) == (
        volume,
        300 * MIB,
        True,
    )
    assert started <= snapshot.creation_time.ToNanoseconds() <= time.time_ns()

    source = csi.VolumeContentSource(volume={"volume_id": volume})
    clone = (await twice("create_volume", name="clone", volume_content_source=source, **wish)).volume
    assert clone.content_source == source
    source = csi.VolumeContentSource(snapshot={"snapshot_id": snapshot.snapshot_id})
    restored = (await twice("create_volume", name="restored", volume_content_source=source, **wish)).volume
    assert restored.content_source == source

    for wanted in (10**9, MIB):
        grown = await twice(
            "controller_expand_volume", volume_id=volume, capacity_range={"required_bytes": wanted}
        )
        assert (grown.capacity_bytes, grown.node_expansion_required) == (954 * MIB, True)

    await twice("controller_unpublish_volume", volume_id=volume, node_id=NODE)
    await twice("delete_volume", volume_id=volume)
    await twice("controller_unpublish_volume", volume_id=volume, node_id=NODE)
    assert [entry.snapshot for entry in (await rig.call("list_snapshots")).entries] == [snapshot]
    await twice("delete_snapshot", snapshot_id=snapshot.snapshot_id)
    assert (
        await twice("create_volume", name="restored", volume_content_source=source, **wish)
    ).volume == restored

    for each in (clone, restored):
        await twice("delete_volume", volume_id=each.volume_id)
    await rig.janitor.drain()
    assert await rig.group.volumes() == {}
    await rig.assert_tidy()


async def test_pages_keep_their_place_and_filters_and_capabilities_are_honoured(rig):
    first, second = await rig.volume("first"), await rig.volume("second")
    snapshots = [await rig.snapshot(f"snapshot-{number}", first) for number in range(12)]
    assert await listed(rig, "volume", max_entries=1) == ([first], second)
    assert await listed(rig, "volume", max_entries=1, starting_token=second) == ([second], "")
    page, token = await listed(rig, "snapshot", max_entries=3)
    for gone in snapshots[2:4]:
        await rig.call("delete_snapshot", snapshot_id=gone)
    assert (page, await listed(rig, "snapshot", starting_token=token)) == (snapshots[:3], (snapshots[4:], ""))
    assert await listed(rig, "snapshot", snapshot_id=snapshots[1], source_volume_id=first) == (
        [snapshots[1]],
        "",
    )
    for nothing in ({"snapshot_id": "x"}, {"source_volume_id": second}):
        assert await listed(rig, "snapshot", **nothing) == ([], "")

    def validating(*uses, **more):
        return rig.call("validate_volume_capabilities", volume_id=first, volume_capabilities=uses, **more)

    assert len((await validating(SHARED_BLOCK, mount())).confirmed.volume_capabilities) == 2
    for answer in (
        await validating(BLOCK, mount("zfs")),
        await validating(BLOCK, parameters={"export": "nbd"}),
    ):
        assert answer.message and not answer.HasField("confirmed")


async def test_a_snapshot_is_neither_returned_nor_listed_until_its_owner_has_switched(rig):
    volume = await rig.volume("disk")
    await rig.own(volume)

    assert (await refusal(rig.snapshot("snap", volume))).startswith(f"ABORTED: node {NODE} has not frozen")
    assert (await refusal(rig.creating("clone", clone=volume))).startswith("ABORTED")
    assert await listed(rig, "snapshot") == ([], "")

    await rig.own(volume)
    snapshot = await rig.snapshot("snap", volume)
    assert await listed(rig, "snapshot") == ([snapshot], "")
    assert await rig.depth(volume) == 2


async def test_a_dead_owner_holds_things_up_until_its_lease_has_expired_and_no_longer(rig):
    kept, unwanted = await rig.volume("kept"), await rig.volume("unwanted")
    for volume in (kept, unwanted):
        await rig.own(volume)
        await rig.call("controller_unpublish_volume", volume_id=volume, node_id=NODE)
    deleting = await refusal(rig.call("delete_volume", volume_id=unwanted))
    assert deleting.startswith("FAILED_PRECONDITION") and "its lease has not expired" in deleting

    for volume in (kept, unwanted):
        await rig.lose_leases(volume)
    await rig.call("delete_volume", volume_id=unwanted)
    await rig.snapshot("snap", kept)

    assert [volume.owner for volume in (await rig.keeper.read()).volumes.values()] == [None]


async def test_a_refusal_at_the_limit_of_layers_is_one_that_the_sidecars_take_as_final(rig, monkeypatch):
    """After any other, Kubernetes keeps a deleted VolumeSnapshot until it has been made."""
    monkeypatch.setattr(provisioning, "MAX_DEPTH", 2)
    volume = await rig.volume("deep")
    first = await rig.snapshot("first", volume)
    await rig.write(volume, "write 0 4k")

    for call in (rig.snapshot("second", volume), rig.volume("clone", clone=volume)):
        assert (await refusal(call)).startswith(f"FAILED_PRECONDITION: volume {volume} has reached the limit")
    # Final means that nothing of that name exists, so the retry of one that does must not get it.
    assert await rig.snapshot("first", volume) == first
    assert await listed(rig, "snapshot") == ([first], "")
    await rig.assert_tidy()


async def test_a_full_group_refuses_new_layers_and_takes_them_after_a_deletion(open_rig):
    async with open_rig(capacity=40 * MIB, growth=Growth(16 * MIB)) as rig:
        room = await rig.call("get_capacity", parameters={"csi.storage.k8s.io/fstype": "ext4"})
        assert (room.available_capacity, room.maximum_volume_size.value) == (40 * MIB, 64 * 2**40)
        assert (await rig.call("get_capacity", volume_capabilities=[mount("zfs")])).available_capacity == 0
        large, other = await rig.volume("large", 64 * 2**40), await rig.volume("other", 2**30)

        for call in (rig.volume("third", 2**30), rig.snapshot("snap", large)):
            assert (await refusal(call)).startswith("RESOURCE_EXHAUSTED: the volume group has 8 MiB free")
        largest = (await rig.call("get_capacity")).maximum_volume_size.value
        assert (await refusal(rig.volume("last", largest + MIB))).startswith("RESOURCE_EXHAUSTED")
        await rig.volume("last", largest)
        await rig.assert_tidy()

        await rig.call("delete_volume", volume_id=other)
        assert "as deleted layers are wiped" in await refusal(rig.snapshot("snap", large))
        await rig.janitor.drain()
        await rig.snapshot("snap", large)
        assert (await rig.call("get_capacity")).available_capacity == 12 * MIB, (
            "a frozen layer has no spare room"
        )


async def test_a_failure_part_way_is_not_final_and_two_retries_at_once_make_one_volume(rig, monkeypatch):
    run = rig.host.run

    async def failing(program, *arguments, **options):
        if program == "qemu-img":
            raise ProgramTimedOut("too slow")
        return await run(program, *arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(rig.host, "run", failing)
        assert await refusal(rig.volume("disk")) == "UNAVAILABLE: too slow"
    # Past the server, which would refuse the second: two controllers get the same request.
    volumes = await asyncio.gather(*(rig.provisioner.create_volume(Order("disk")) for _ in range(2)))
    await rig.janitor.drain()

    assert volumes[0] == volumes[1]
    assert len(await rig.group.volumes()) == 1
    await rig.assert_tidy()
