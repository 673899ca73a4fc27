"""An agent that is told to stop does so, whichever step of a call the request meets."""

import asyncio
from concurrent.futures import Future

import pytest

from agent.cdi import injector
from agent.engines.hami import folder
from fakes.nvml.cdi import FakeEdits


def prepare_hami(root):
    return folder.HamiFolder(root, library=root / "libvgpu.so").prepare()


def prepare_cdi(root):
    return injector.CdiInjector(FakeEdits(), root, marker=root / "marker").prepare({}, "570.1")


@pytest.mark.parametrize("steps", range(1, 4))
@pytest.mark.parametrize(("module", "prepare"), [(folder, prepare_hami), (injector, prepare_cdi)])
async def test_a_cancellation_is_kept_though_the_thread_has_just_finished(
    module, prepare, steps, tmp_path, monkeypatch
):
    work = Future()
    work.set_result({})
    monkeypatch.setattr(module, "on_own_thread", lambda call: work)

    async def passes():
        for _ in range(10):
            await prepare(tmp_path)

    task = asyncio.create_task(passes())
    for _ in range(steps):
        await asyncio.sleep(0)
    assert task.cancel()
    await asyncio.wait([task])
    assert task.cancelled()
