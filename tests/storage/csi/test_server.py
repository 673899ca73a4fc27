"""The rules that hold for every call."""

import asyncio
import logging
from contextlib import asynccontextmanager

import pytest

from agent.storage.csi import csi_pb2 as csi
from agent.storage.csi.client import connect
from agent.storage.csi.server import log, serving
from agent.storage.errors import Refusal
from tests.storage.csi.rig import refusal
from tests.support.opener import Opener

pytestmark = pytest.mark.sockets


class Service:
    def __init__(self):
        self.entered, self.may_end, self.ended = asyncio.Event(), asyncio.Event(), asyncio.Event()
        self.failure = None

    async def delete_volume(self, request):
        if request.volume_id == "slow":
            self.entered.set()
            await self.may_end.wait()
            self.ended.set()
        return csi.DeleteVolumeResponse()

    async def controller_unpublish_volume(self, _):
        return csi.ControllerUnpublishVolumeResponse()

    async def probe(self, _):
        raise self.failure


@pytest.fixture
def served(tmp_path_factory):
    @asynccontextmanager
    async def opened():
        service, socket = Service(), tmp_path_factory.mktemp("csi") / "s"
        async with serving(socket, service), connect(socket) as call:
            yield service, call

    return Opener(opened)


async def test_a_call_outlives_its_caller_and_keeps_others_from_its_volume_alone(served):
    service, call = served
    first = asyncio.create_task(call("delete_volume", volume_id="slow"))
    await service.entered.wait()
    first.cancel()

    assert (await refusal(call("controller_unpublish_volume", volume_id="slow"))).startswith("ABORTED")
    await call("delete_volume", volume_id="another")

    service.may_end.set()
    await service.ended.wait()
    await call("controller_unpublish_volume", volume_id="slow")


async def test_only_a_bug_is_logged_with_a_traceback_and_each_refusal_has_a_code_of_its_own(
    served, caplog, monkeypatch
):
    # Kept out of pytest's report, since a worker cannot send one that is not UTF-8.
    monkeypatch.setattr(log, "propagate", False)
    monkeypatch.setattr(log, "handlers", [caplog.handler])
    service, call = served
    codes = []
    for kind in (*Refusal.__subclasses__(), KeyError):
        service.failure = kind("\udcff why")
        codes.append((await refusal(call("probe"))).partition(":")[0])

    assert len(set(codes)) == len(codes) and codes[-1] == "INTERNAL"
    assert [record.exc_info[0] for record in caplog.records if record.exc_info] == [KeyError]
    assert {record.levelno for record in caplog.records} == {logging.WARNING}
