import asyncio
import random

from hypothesis import given
from hypothesis import strategies as st

from fakes.apiserver.admission import User
from fakes.apiserver.server import ApiServer
from gpuplane.api.core import NODE
from gpuplane.clock import Clock
from gpuplane.kube.client import Client, Scope
from gpuplane.kube.informer import Informer
from gpuplane.tasks import TaskScope
from simulator.loop import run_virtually
from testbed.waiting import eventually


def names_in(informer):
    return sorted(node.metadata.name for node in informer.values())


async def test_deletions_missed_while_history_was_lost_are_delivered(server, connect):
    (admin, _), (client, link) = connect(), connect()
    for name in ("kept", "deleted"):
        await admin.create(NODE, NODE.manifest(name))
    informer, changes = Informer(client, NODE), []
    async with TaskScope() as scope:
        scope.spawn(informer.run())
        await informer.wait_synced()
        informer.on_change(
            lambda old, new: changes.append((old and old.metadata.name, new and new.metadata.name))
        )
        changes.clear()
        link.disconnect()
        await admin.delete(NODE, "deleted")
        await admin.create(NODE, NODE.manifest("new"))
        server.compact()
        link.reconnect()
        await eventually(lambda: names_in(informer) == ["kept", "new"])
    assert changes == [(None, "new"), ("deleted", None)]


async def test_bookmarks_spare_a_quiet_informer_from_listing_again(server, connect, monkeypatch):
    monkeypatch.setattr("fakes.apiserver.table.HISTORY", 5)
    (admin, _), (client, link) = connect(), connect()
    lists, send = [], link.send
    link.send = lambda request: (lists.append(request), send(request))[1]
    async with TaskScope() as scope:
        scope.spawn(Informer(client, NODE, Scope(fields="metadata.name=quiet")).run())
        for number in range(100):
            await admin.create(NODE, NODE.manifest(f"other-{number}"))
            await asyncio.sleep(100)
    assert len(lists) == 1


async def test_the_late_answer_to_a_write_does_not_revive_a_deleted_object(connect):
    client, _ = connect()
    informer = Informer(client, NODE)
    async with TaskScope() as scope:
        scope.spawn(informer.run())
        await informer.wait_synced()
        written = await client.create(NODE, NODE.manifest("a"))
        await eventually(lambda: informer.get("a"))
        await client.delete(NODE, "a")
        await eventually(lambda: not informer.get("a"))
        informer.remember(written)
    assert informer.get("a") is None


async def test_an_unreadable_object_does_not_stop_the_others(connect, caplog):
    client, _ = connect()
    await client.create(NODE.view(dict), NODE.manifest("odd", spec={"taints": "none"}))
    await client.create(NODE, NODE.manifest("plain"))
    informer = Informer(client, NODE)
    async with TaskScope() as scope:
        scope.spawn(informer.run())
        await informer.wait_synced()
    assert names_in(informer) == ["plain"] and "skipping Node odd" in caplog.text


STEPS = st.tuples(
    st.sampled_from(["red", "blue", "delete", "cut", "join", "compact", "wait"]),
    st.sampled_from("abc"),
    st.booleans(),
)


@given(st.lists(STEPS, max_size=25))
def test_after_any_faults_cache_index_and_handlers_agree_with_the_server(steps):
    async def main():
        server = ApiServer(clock=Clock(), rng=random.Random(1))
        link = server.connect(User("watcher"))
        admin = Client(server.connect(User("admin")), clock=Clock())
        informer, mirror = Informer(Client(link, clock=Clock(rng=random.Random(1))), NODE), {}
        by_colour = informer.index(lambda node: node.metadata.labels.values())

        def handler(old, new):
            assert mirror.pop((old or new).metadata.name, None) == old
            mirror.update({new.metadata.name: new} if new else {})

        informer.on_change(handler)
        async with TaskScope() as scope:
            scope.spawn(informer.run())
            for step, name, remember in steps:
                exists = await admin.find(NODE, name)
                if step in ("red", "blue"):
                    manifest = NODE.manifest(name, metadata={"labels": {"colour": step}})
                    written = await (admin.update if exists else admin.create)(NODE, manifest)
                    if remember:
                        informer.remember(written)
                elif step == "delete" and exists:
                    await admin.delete(NODE, name)
                elif step == "wait":
                    await asyncio.sleep(5)
                else:
                    {"cut": link.disconnect, "join": link.reconnect}.get(step, server.compact)()
            link.reconnect()
            await asyncio.sleep(90)
        truth = {node.metadata.name: node for node in await admin.list(NODE)}
        assert mirror == truth == {node.metadata.name: node for node in informer.values()}
        assert sorted(n.metadata.name for n in by_colour["red"]) == [
            n for n in truth if truth[n].metadata.labels["colour"] == "red"
        ]

    run_virtually(main())


async def test_a_bookmark_from_an_older_server_moves_the_watch_on():
    asked = []

    class OlderServer:
        async def send(self, _):
            return b'{"metadata":{"resourceVersion":"1"},"items":[]}'

        async def watch(self, request):
            asked.append(request.query["resourceVersion"])
            yield [("BOOKMARK", b'{"metadata":{"resourceVersion":"5","creationTimestamp":null},"spec":{}}')]

    async with TaskScope() as scope:
        scope.spawn(Informer(Client(OlderServer(), clock=Clock()), NODE).run())
        await eventually(lambda: len(asked) == 2)
    assert asked == ["1", "5"]
