import asyncio
import os
import signal
import sys

import psutil
import pytest

from agent.storage.host import Host, ProgramFailed, ProgramMissing, ProgramTimedOut
from agent.storage.lun.locks import Locks
from testbed.waiting import eventually

pytestmark = pytest.mark.sockets

# Like LVM, it closes what it inherits. It then waits for a line on a FIFO, speaks, and leaves a mark.
SLOW = 'exec 3>&- 4>&- 5>&- 6>&- 7>&- 8>&- 9>&-; : >"$0/started"; read _ <"$0/go"; echo said; : >"$0/ended"'
DRIVER = """
import asyncio, sys
from pathlib import Path
from agent.storage.host import Host
from agent.storage.lun.locks import Locks

async def main():
    async with Locks(Path(sys.argv[2], "locks")).holding("volume") as lock:
        assert lock <= 9
        await Host().run("sh", "-c", *sys.argv[1:], keep=[lock], lasting=True)

asyncio.run(main())
"""


def runs(process):
    try:
        return psutil.Process(process).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


async def test_arguments_stay_text(tmp_path):
    words = ["a b", "$HOME", "'", "*", "; true"]
    with (tmp_path / "kept").open("w") as kept:
        assert (await Host().run("printf", r"%s\n", *words, keep=[kept.fileno()])).splitlines() == words


async def test_a_failure_has_the_status_and_the_programs_words():
    script = "cat; printf out; echo no room >&2; exit 5"
    with pytest.raises(ProgramFailed, match="status 5: no room"):
        await Host().run("sh", "-c", script)
    assert await Host().run("sh", "-c", script, ok=[5]) == "out"


async def test_a_missing_program_is_named(tmp_path):
    with (tmp_path / "kept").open("w") as kept:
        for attempt in (
            Host().run("absent-program"),
            Host().run("absent-program", keep=[kept.fileno()]),
            Host().start_daemon("absent-program", log=tmp_path / "log"),
        ):
            with pytest.raises(ProgramMissing, match="absent-program is not installed"):
                await attempt


async def test_a_program_ends_at_its_deadline():
    with pytest.raises(ProgramTimedOut, match="sleep 600"):
        await Host().run("sleep", 600, timeout=0.01)


async def test_cancelling_ends_a_program_and_its_children(tmp_path):
    child = tmp_path / "child"
    task = asyncio.create_task(Host().run("sh", "-c", 'sleep 600 & echo $! >"$0"; wait', child))
    process = int(await eventually(lambda: child.exists() and child.read_text()))
    task.cancel()
    await asyncio.wait([task])
    await eventually(lambda: not runs(process))


async def test_cancelling_waits_for_a_lasting_program(tmp_path):
    os.mkfifo(tmp_path / "go")
    task = asyncio.create_task(Host().run("sh", "-c", SLOW, tmp_path, lasting=True))
    await eventually((tmp_path / "started").exists)
    task.cancel()
    await asyncio.to_thread((tmp_path / "go").write_text, "\n")
    await asyncio.wait([task])
    assert task.cancelled()
    assert (tmp_path / "ended").exists()


async def test_a_program_that_outlives_the_driver_finishes_and_holds_its_lock_until_then(tmp_path):
    async def ended_when_locked():
        async with Locks(tmp_path / "locks").holding("volume"):
            return (tmp_path / "ended").exists()

    os.mkfifo(tmp_path / "go")
    driver = await asyncio.create_subprocess_exec(sys.executable, "-c", DRIVER, SLOW, tmp_path)
    await eventually((tmp_path / "started").exists)
    driver.kill()
    await driver.wait()
    successor = asyncio.create_task(ended_when_locked())
    await asyncio.sleep(0)  # Its first try.
    await asyncio.to_thread((tmp_path / "go").write_text, "\n")
    assert await successor


async def test_a_daemon_is_not_our_child_and_has_a_log(tmp_path):
    log = tmp_path / "log"
    process = await Host().start_daemon("sh", "-c", "echo $$; exec sleep 600", log=log)
    try:
        assert int(await eventually(lambda: log.exists() and log.read_text())) == process
        assert os.getsid(process) == process
        assert psutil.Process(process).ppid() != os.getpid()
    finally:
        os.kill(process, signal.SIGKILL)
