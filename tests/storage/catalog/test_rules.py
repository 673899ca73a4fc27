import pytest
from hypothesis import given
from hypothesis import strategies as st

from agent.storage.catalog import attaching, layers, merging, owning, provisioning
from agent.storage.catalog.keeper import encode
from agent.storage.catalog.merging import Merge, Stream
from agent.storage.catalog.model import MAX_DEPTH, Attachment, Contents, Export, Link
from agent.storage.catalog.provisioning import MAX_SIZE, UNIT, SizeRange
from agent.storage.errors import NotFound, OutOfRange, Pending, Stale, WrongState
from agent.storage.lun.store import MAX_PAYLOAD
from tests.storage.catalog.world import MOVABLE, World

sizes = st.just(0) | st.integers(1, 4 * UNIT) | st.integers(1, 2 * MAX_SIZE)


@pytest.fixture
def world():
    return World()


@given(sizes, sizes)
def test_a_size_is_whole_mib_within_the_range_and_is_refused_only_if_there_is_none(required, slack):
    limit = required + slack if slack else 0
    smallest = max(1, -(-required // UNIT)) * UNIT
    if smallest > min(limit or MAX_SIZE, MAX_SIZE):
        with pytest.raises(OutOfRange):
            SizeRange(required, limit).choose()
    else:
        size = SizeRange(required, limit).choose()
        assert size % UNIT == 0 and smallest <= size <= (limit or MAX_SIZE)
        assert size == smallest or not required


def test_the_sixteenth_snapshot_in_a_chain_waits_for_a_deletion_and_its_merge(world):
    volume, snapshots = world.create(), []
    for number in range(15):
        world.touch(volume, number)
        snapshots.append(world.snapshot(volume))
    world.touch(volume)
    with pytest.raises(WrongState, match=r"limit of 16 layers.* hold 15: delete one$"):
        world.snapshot(volume)

    world.apply(provisioning.delete_snapshot, snapshots[3])
    with pytest.raises(WrongState, match="or wait"):
        world.snapshot(volume)
    world.settle()

    assert len(world.read(world.chain(world.snapshot(volume)))) == 15


def test_a_volume_that_is_written_and_cloned_without_end_stays_within_the_limit(world):
    volume, clones = world.create(), []
    for number in range(3 * MAX_DEPTH):
        world.touch(volume, value=number)
        clones.append(world.create(from_volume=volume))
        world.settle()

    assert [world.read(world.chain(clone)) for clone in clones] == [{0: n} for n in range(len(clones))]
    assert max(len(world.chain(each)) for each in (volume, *clones)) < merging.CROWDED
    assert len({world.chain(clone)[0] for clone in clones}) == 1, "the bottom layer is never copied"


@pytest.mark.parametrize("shared", [0, 7, 14])
def test_at_the_limit_even_a_layer_that_a_clone_shares_is_folded(world, shared):
    volume, snapshots = world.create(), []
    for number in range(MAX_DEPTH - 1):
        world.touch(volume, number)
        snapshots.append(world.snapshot(volume))
    world.touch(volume, "last")
    clone = world.create(from_snapshot=snapshots[shared])

    world.apply(provisioning.delete_snapshot, snapshots[shared])
    world.settle()

    assert len(world.read(world.chain(world.snapshot(volume)))) == MAX_DEPTH
    assert list(world.read(world.chain(clone))) == list(range(shared + 1))


def test_a_head_that_only_a_stream_has_written_is_frozen_by_a_snapshot(world):
    volume = world.create()
    world.snapshot(volume)
    world.touch(volume)
    world.apply(provisioning.delete_snapshot, world.snapshot(volume))
    world.settle()

    assert world.read(world.chain(world.snapshot(volume))) == {0: "data"}


def test_a_stream_that_a_merge_has_overtaken_is_called_off_and_skips_nothing(world):
    volume = world.create()
    for number in range(2):
        world.touch(volume, number)
        world.apply(provisioning.delete_snapshot, world.snapshot(volume))
    world.stage(volume)
    bottom, middle, head = world.chain(volume)
    stream, merge = Stream((bottom, middle), volume, head), Merge((middle,))
    world.apply(merging.order, stream, UNIT)

    world.finish(merge, copy := world.copy(merge))
    assert world.catalog.volume(volume).absorb == ()
    world.finish(stream, head)

    assert world.chain(volume) == (bottom, copy, head)
    assert layers.removable(world.catalog) == [], "its owner may need to open the old layer again"
    world.switch(volume)
    world.report(volume)
    assert layers.removable(world.catalog) == [middle]


def test_an_owner_is_given_one_new_head_at_a_time(world):
    world.stage(volume := world.create())
    world.snapshot(volume)
    with pytest.raises(Pending, match="has not finished the last snapshot"):
        world.snapshot(volume)


def test_a_vhost_user_volume_is_a_whole_disk_that_two_nodes_may_have(world):
    volume = world.create(export=Export.VHOST_USER)
    for node in "ab":
        world.apply(attaching.attach, volume, node, Attachment(block=False, multi_node=True, fs_type="ext4"))

    assert world.catalog.volume(volume).contents.raw


def test_clones_of_a_volume_that_nobody_writes_add_no_depth_and_cause_no_copying(world):
    image = world.create()
    world.touch(image)
    clones = [world.create(from_volume=image) for _ in range(2 * MAX_DEPTH)]

    assert {len(world.chain(each)) for each in (image, *clones)} == {2}
    assert merging.folds(world.catalog) == []


def test_a_clone_cannot_be_opened_while_its_source_still_writes_beneath_it(world):
    world.stage(volume := world.create())
    clone = world.create(from_volume=volume)
    with pytest.raises(Pending, match="not been frozen"):
        world.stage(clone)

    world.switch(volume)
    world.report(volume)
    world.stage(clone)
    assert world.catalog.volume(clone).owner.chain == world.chain(clone)


def test_two_nodes_share_a_movable_volume_and_a_third_waits(world):
    volume = world.create()
    world.apply(owning.register, "c")
    world.apply(attaching.attach, volume, "a", MOVABLE)
    with pytest.raises(WrongState, match="ReadWriteMany"):
        world.apply(attaching.attach, volume, "b", Attachment(block=True))
    world.apply(attaching.attach, volume, "b", MOVABLE)
    with pytest.raises(WrongState, match="2 nodes are the limit"):
        world.apply(attaching.attach, volume, "c", MOVABLE)

    world.apply(attaching.detach, volume, "a")
    world.apply(attaching.attach, volume, "c", MOVABLE)
    assert list(world.catalog.volume(volume).attachments) == ["b", "c"]


def test_replacing_nodes_for_ever_stops_growing_the_catalog_and_disturbs_no_attachment(world):
    volume, sizes = world.create(), []
    world.stage(volume, "a")
    for batch in range(2):
        for number in range(owning.REMEMBERED_NODES):
            world.catalog = owning.register(world.catalog, f"{batch}-{number:04}".rjust(253, "n"))
        sizes.append(len(encode(world.catalog)))

    assert sizes[0] == sizes[1] < MAX_PAYLOAD // 16
    world.apply(attaching.attach, volume, "a", MOVABLE)
    world.report(volume)
    with pytest.raises(NotFound, match="no driver has started"):
        world.apply(attaching.attach, volume, "b", MOVABLE)


def test_a_replaced_owner_can_change_nothing(world):
    world.stage(volume := world.create(), "a")
    world.stage(volume, "b")
    catalog, chain = world.catalog, world.chain(volume)

    assert owning.release(catalog, volume, "a") == catalog
    with pytest.raises(Stale):
        owning.applied(catalog, volume, "a", chain, UNIT)
    with pytest.raises(Stale):
        owning.set_link(catalog, volume, "a", Link("b", "host", 1, "key"))
    with pytest.raises(WrongState, match="not attached"):
        owning.claim(attaching.detach(catalog, volume, "a"), volume, "a", chain)


def test_a_node_that_leased_an_outdated_chain_cannot_claim_it(world):
    volume = world.create()
    outdated = world.chain(volume)
    world.snapshot(volume)
    world.apply(attaching.attach, volume, "a", MOVABLE)
    with pytest.raises(Stale):
        world.apply(owning.claim, volume, "a", outdated)


def test_copies_inherit_what_keeps_a_volume_from_being_formatted(world):
    volume = world.create()
    world.apply(owning.filesystem_made, volume, "xfs")
    world.touch(volume)
    copies = world.create(from_volume=volume), world.create(from_snapshot=world.snapshot(volume))

    assert {world.catalog.volume(copy).contents for copy in copies} == {Contents("xfs", raw=True)}
