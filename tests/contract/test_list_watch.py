"""Selectors, paging, watches, bookmarks and 410."""

from contextlib import aclosing

import msgspec
import pytest

from gpuplane.api.device import GPU_DEVICE
from gpuplane.api.meta import Object
from gpuplane.api.pool import GPU_POOL
from gpuplane.kube.client import Scope
from gpuplane.kube.errors import ApiError, Gone
from gpuplane.kube.informer import Informer
from gpuplane.tasks import TaskScope
from testbed.waiting import eventually
from tests.support import manifests


async def add(api, name, **labels):
    manifest = manifests.pool(name, api.name)
    manifest["metadata"]["labels"] = labels
    return await api.client.create(GPU_POOL, manifest)


async def label(api, name, **labels):
    return await api.client.patch(GPU_POOL, name, {"metadata": {"labels": labels}}, namespace=api.name)


async def take(stream, wanted):
    """The first changes of a watch, as type, name and version."""
    seen = []
    async with aclosing(stream):
        async for events in stream:
            for type, raw in events:
                metadata = msgspec.json.decode(raw, type=Object).metadata
                if type != "BOOKMARK":
                    seen.append((type, metadata.name, int(metadata.resource_version)))
            if len(seen) >= wanted:
                break
    return seen


@pytest.mark.parametrize(
    ("labels", "fields", "expected"),
    [
        ("", "", "abc"),
        ("tier=gold", "", "a"),
        ("tier==gold", "", "a"),
        ("tier!=gold", "", "bc"),
        ("tier", "", "ab"),
        ("!tier", "", "c"),
        ("tier in (gold, tin)", "", "ab"),
        ("tier notin (gold,tin)", "", "c"),
        ("tier in (gold,tin),big", "", "b"),
        ("", "metadata.name=b", "b"),
        ("tier", "metadata.name!=b", "a"),
    ],
)
async def test_selectors_choose_what_is_listed(api, labels, fields, expected):
    await add(api, "c")
    await add(api, "a", tier="gold")
    await add(api, "b", tier="tin", big="yes")
    pools = await api.client.list(GPU_POOL, Scope(api.name, labels, fields))
    assert "".join(pool.metadata.name for pool in pools) == expected


@pytest.mark.parametrize(
    "scope", [Scope(labels="a b"), Scope(labels="a in b"), Scope(fields="spec.backend=DRA")]
)
async def test_a_bad_selector_is_a_bad_request(api, scope):
    with pytest.raises(ApiError) as refusal:
        await api.client.list(GPU_POOL, scope)
    assert refusal.value.code == 400


async def test_devices_are_selectable_by_their_status(api):
    await api.client.create(GPU_DEVICE, GPU_DEVICE.manifest(api.name))
    scope = Scope(fields=f"status.poolRef.name={api.name},status.state=Faulted")
    assert not await api.client.list(GPU_DEVICE, scope)
    status = {"state": "Faulted", "poolRef": {"name": api.name}}
    await api.client.patch(GPU_DEVICE, api.name, {"status": status}, subresource="status")
    assert [device.metadata.name for device in await api.client.list(GPU_DEVICE, scope)] == [api.name]


async def test_all_pages_of_a_list_show_one_moment(api):
    for name in "abcde":
        await add(api, name)
    pages = []
    async for page in api.client.pages(GPU_POOL, Scope(api.name), size=2):
        if not pages:
            await api.client.delete(GPU_POOL, "e", api.name)
            await add(api, "f")
        pages.append(page)
    assert ["".join(GPU_POOL.decode(i).metadata.name for i in page.items) for page in pages] == [
        "ab",
        "cd",
        "e",
    ]
    assert len({page.metadata.resource_version for page in pages}) == 1


async def test_a_watch_replays_what_followed_its_version_in_order(api):
    start = (await add(api, "before")).metadata.resource_version
    await add(api, "a")
    await label(api, "a", x="1")
    await api.client.delete(GPU_POOL, "a", api.name)
    seen = await take(api.client.watch(GPU_POOL, Scope(api.name), after=start, seconds=30), 3)
    assert [event[:2] for event in seen] == [("ADDED", "a"), ("MODIFIED", "a"), ("DELETED", "a")]
    assert int(start) < seen[0][2] < seen[1][2] < seen[2][2]


async def test_entering_and_leaving_a_selector_are_addition_and_deletion(api):
    start = (await add(api, "a")).metadata.resource_version
    async with TaskScope() as scope:
        stream = api.client.watch(GPU_POOL, Scope(api.name, "tier=gold"), after=start, seconds=30)
        watching = scope.spawn(take(stream, 3))
        await label(api, "a", tier="tin")
        await label(api, "a", tier="gold")
        await label(api, "a", other="1")
        left = await label(api, "a", tier="tin")
        seen = await watching
    assert [type for type, _, _ in seen] == ["ADDED", "MODIFIED", "DELETED"]
    assert seen[2][2] == int(left.metadata.resource_version)


async def test_a_bookmark_carries_a_quiet_watch_past_other_changes(api):
    start = (await add(api, "a")).metadata.resource_version
    await label(api, "a", x="1")
    only_a, events, version, unseen = Scope(api.name, fields="metadata.name=a"), [], start, None

    async def carried_past():
        """The real server sends one about two seconds before a stream's end, unless it is too busy."""
        nonlocal version, unseen
        async for batch in api.client.watch(GPU_POOL, only_a, after=version, seconds=6):
            unseen = unseen or await add(api, "b")
            for type, raw in batch:
                events.append(type)
                version = msgspec.json.decode(raw, type=Object).metadata.resource_version
        return unseen and int(version) >= int(unseen.metadata.resource_version)

    await eventually(carried_past)
    assert events == ["MODIFIED"] + ["BOOKMARK"] * max(1, len(events) - 1)


async def test_a_watch_from_forgotten_history_is_gone(api):
    await add(api, "a")
    api.expire_history()
    with pytest.raises(Gone):
        await take(api.client.watch(GPU_POOL, after="1", seconds=30), 1)


@pytest.mark.parametrize("from_server_cache", [False, True])
async def test_an_informer_follows_the_server(api, from_server_cache):
    await add(api, "a", tier="gold")
    informer = Informer(api.client, GPU_POOL, Scope(api.name), from_server_cache=from_server_cache)
    by_tier = informer.index(lambda pool: pool.metadata.labels.values())
    async with TaskScope() as scope:
        scope.spawn(informer.run())
        await eventually(lambda: by_tier["gold"])
        await add(api, "b", tier="gold")
        await label(api, "a", tier="tin")
        await api.client.delete(GPU_POOL, "b", api.name)
        await eventually(lambda: by_tier["tin"] and not by_tier["gold"])
    assert [pool.metadata.name for pool in informer.values()] == ["a"]


async def test_a_page_says_how_many_objects_follow_unless_it_has_a_selector(api):
    for name in "abc":
        labelled = {"metadata": {"name": name, "namespace": api.name, "labels": {"a": "b"}}}
        await api.client.create(GPU_POOL, manifests.pool(name, api.name) | labelled)
    for scope, counts in ((Scope(api.name), [2, 1, None]), (Scope(api.name, labels="a"), [None] * 3)):
        pages = api.client.pages(GPU_POOL, scope, size=1)
        assert [page.metadata.remaining_item_count async for page in pages] == counts
