"""The story of docs/checkpoint-move.md: a job leaves one node, and its volume takes it to the other."""

import asyncio
import json
from contextlib import AsyncExitStack, asynccontextmanager

import pytest

from simulator.live.binaries import Unavailable
from testbed.criu import program
from testbed.guests.cluster import MIB
from testbed.waiting import eventually

pytestmark = pytest.mark.guest

CHECKPOINT = "gpuplane", "checkpoint"
JOB = *CHECKPOINT, "sample-job", "--host-mib=2", "--device-mib=2", "--gpus=2", "--steps=20", "--pace=0"
# Its place on both nodes, since a job's open files must keep their paths.
VOLUME = "/mnt/job"
SAVED, LOG, HOLD = f"{VOLUME}/saved", f"{VOLUME}/job.log", f"{VOLUME}/hold"
PATIENCE = 300


@pytest.fixture(scope="session")
def criu():
    try:
        return program()
    except Unavailable as reason:
        pytest.skip(str(reason))


async def printed(guest, log, words):
    async def read():
        text = (await guest.attempt("cat", log)).stdout
        assert "error" not in text.lower(), text
        return words in text

    await eventually(read, within=PATIENCE, every=1)


async def ended(guest, pid):
    async def gone():
        return (await guest.attempt("test", "-e", f"/proc/{pid}")).status

    await eventually(gone, within=PATIENCE, every=1)


@asynccontextmanager
async def fake_gpus(guest):
    """They are named after their guest."""
    guest.log("gpu").unlink(missing_ok=True)
    pid = await guest.start(*CHECKPOINT, "fake-gpu", f"--name={guest.name}", log="gpu")
    try:
        await printed(guest, guest.log("gpu"), "ready")
        yield
    finally:
        await guest.attempt("sh", "-c", f"kill {pid}")
        await ended(guest, pid)


@asynccontextmanager
async def attached(node, claim):
    await node.guest.run("mount", "--mkdir", "--bind", await node.open(claim), VOLUME)
    try:
        yield
    except BaseException:
        # A job that is left waiting would keep the volume busy for the tests that follow.
        await node.guest.run("rm", "-f", HOLD)
        await node.guest.run("umount", "--lazy", VOLUME)
        raise
    await node.guest.run("umount", VOLUME)
    await node.close(claim)


async def start_job(guest):
    """The ids of `unshare` and of the job, which waits before its last step."""
    await guest.run("touch", HOLD)
    command = f"unshare --pid --fork setsid {' '.join(JOB)} --hold={HOLD}"
    outer = int(await guest.shell(f"{command} >>{LOG} 2>&1 & echo $!"))
    await printed(guest, LOG, "step 18 of 20")
    return outer, int(await guest.run("cat", f"/proc/{outer}/task/{outer}/children"))


async def checkpoint(guest, *arguments):
    return json.loads(await guest.run(*CHECKPOINT, *arguments, "-o", "json"))


async def test_a_job_saved_on_one_node_ends_on_the_other_with_the_result_of_an_uninterrupted_run(criu, csi):
    a, b = csi.pair
    async with AsyncExitStack() as gpus:
        claim, *_ = await asyncio.gather(
            csi.create(256 * MIB), *(gpus.enter_async_context(fake_gpus(guest)) for guest in (a, b))
        )
        async with attached(csi.a, claim):
            (outer, pid), uninterrupted = await asyncio.gather(start_job(a), b.run(*JOB))
            saved = await checkpoint(a, "save", pid, SAVED, "--criu", criu)
            await ended(a, outer)
            before = (await a.run("cat", LOG)).splitlines()
        assert [gpu["id"] for gpu in saved["gpus"]] == ["a-0", "a-1"]
        assert "step 20 of 20" not in before

        async with attached(csi.b, claim):
            restored = await checkpoint(b, "restore", SAVED, "--criu", criu)
            await b.run("rm", HOLD)
            await ended(b, restored["pid"])
            after = (await b.run("cat", LOG)).splitlines()

    print(saved, restored, sep="\n")
    assert restored["placement"] == {"a-0": "b-0", "a-1": "b-1"}
    result = uninterrupted.splitlines()[-1]
    assert result.startswith("result ")
    # It went on from where it was, and did not start again.
    assert after == [*before, "step 20 of 20", result]
