"""Jobs of many kinds, saved and restored by the real commands and the real CRIU."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from agent.checkpoint.keeper import keeping
from agent.checkpoint.processes import status, tree
from fakes.gpu.bench.rig import COMMAND
from tests.checkpoint.lab import QUIET, SMALL, until

pytestmark = pytest.mark.criu

# Answers each SIGUSR1 on both of its outputs.
ECHO = (
    sys.executable,
    "-uSc",
    "import signal, sys\n"
    "signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])\n"
    "print('ready')\n"
    "while signal.sigwait([signal.SIGUSR1]): print('out'); print('err', file=sys.stderr)",
)


def restore(rig, *arguments):
    return json.loads(rig.run("restore", *arguments, "-o", "json"))


def test_a_tree_on_several_gpus_resumes_on_others_with_the_same_result_in_both_modes(rig):
    """One buffer of each process is 5 GiB, and is used on both sides of 2 and 4 GiB."""
    job = "--processes", "3", "--gpus", "2", "--sparse-mib", "5120", "--host-mib", "3", "--device-mib", "3"
    job += "--steps", "400", "--pace", "0.001"
    gpu = rig.start_gpu("--name", "old")
    uninterrupted = rig.finish(rig.start_job(*job))
    saved = rig.folder / "saved"
    rig.run("save", str(rig.start_job(*job)), saved)
    rig.reap(gpu)
    assert rig.gpu()["used"] == {"old-0": 0, "old-1": 0}
    large = [file.stat() for file in (saved / "device").iterdir() if file.stat().st_size == 5 * 2**30]
    assert [file.st_blocks * 512 < 2**23 for file in large] == [True] * 3

    os.kill(gpu, signal.SIGTERM)
    rig.reap()
    rig.start_gpu("--name", "new", "--gpus", "3")
    restored = restore(rig, saved, "--gpu", "old-0=new-2")
    assert restored["placement"] == {"old-0": "new-2", "old-1": "new-0"}
    assert rig.gpu()["used"] == {"new-0": 9 * 2**20, "new-1": 0, "new-2": 9 * 2**20 + 15 * 2**30}
    assert rig.finish(restored["pid"]) == uninterrupted
    assert rig.finish(restore(rig, saved, "--sequential")["pid"]) == uninterrupted
    assert not list(rig.scratch.iterdir())


def test_a_job_that_is_left_running_and_one_that_is_saved_again_end_alike(rig):
    gpu = rig.start_gpu()
    first, second = rig.folder / "first", rig.folder / "the second's -- ü"
    pid = rig.start_job(*SMALL)
    rig.run("save", str(pid), first, "--leave-running")
    code, errors = rig.attempt("restore", first)
    assert code == 1
    assert f"needs process id {pid}" in errors
    result = rig.finish(pid)

    rig.run("save", str(restore(rig, first)["pid"]), second)
    assert "has not waited for it" in rig.attempt("restore", second)[1]
    rig.reap(gpu)
    assert rig.finish(restore(rig, second)["pid"]) == result


def test_a_job_with_its_own_pid_namespace_resumes_beside_its_original(rig):
    rig.start_gpu()
    outer = rig.start_job(*SMALL, "--processes", "2", launcher=("unshare", "-pf", "setsid", *COMMAND))
    _, pid, _ = tree(outer)
    rig.run("save", str(pid), rig.folder / "saved", "--leave-running")
    copy = restore(rig, rig.folder / "saved")["pid"]
    assert sorted(rig.gpu()["users"]) == sorted([*tree(pid), *tree(copy)])
    rig.hold.unlink()
    for each in outer, copy:
        os.waitpid(each, 0)
    # The two share the log, and their lines may run together.
    one, other = re.findall(r"result (\w{32})", rig.log.read_text())
    assert one == other


def answers(rig, pid):
    """Saves ECHO, restores it, and returns what its log has gained once it has answered and ended."""
    log = rig.folder / "restored.log"
    log.write_text("earlier\n")
    rig.run("save", str(pid), rig.folder / "saved")
    rig.reap()
    assert restore(rig, rig.folder / "saved", "--log", log)["pid"] == pid
    os.kill(pid, signal.SIGUSR1)
    until(lambda: "err" in log.read_text())
    os.kill(pid, signal.SIGKILL)
    # The relay ends with the job.
    rig.reap()
    return log.read_text().split()


@pytest.mark.parametrize("connect", [os.pipe, lambda: [end.detach() for end in socket.socketpair()]])
def test_output_to_a_pipe_or_a_journal_goes_to_the_log_after_a_restore(rig, connect):
    ours, its = connect()
    pid = rig.start_shell_job(*ECHO, stdin=subprocess.DEVNULL, stdout=its, stderr=its)
    os.close(its)
    with os.fdopen(ours) as output:
        assert output.readline() == "ready\n"
        assert answers(rig, pid) == ["earlier", "out", "err"]


def test_a_shells_job_with_a_terminal_resumes_without_one(rig):
    master, slave = os.openpty()
    shell = subprocess.Popen(
        ["setsid", "--ctty", "sh", "-mc", '"$@" & wait', "sh", *ECHO], stdin=slave, stdout=slave, stderr=slave
    )
    shell.returncode = 0
    os.close(slave)
    with os.fdopen(master) as screen:
        assert screen.readline() == "ready\n"
        _, pid = tree(shell.pid)
        assert answers(rig, pid) == ["earlier", "out", "err"]


def test_a_job_gets_back_a_terminal_of_its_own_and_outlives_the_outer_one(rig):
    """The relay ends with the outer one. Its own has a high number, which no other test will take."""
    script = (
        "import os, signal, sys\n"
        "signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1, signal.SIGHUP])\n"
        "*low, (master, slave) = [os.openpty() for _ in range(32)]\n"
        "[os.close(end) for pair in low for end in pair]\n"
        "print('ready')\n"
        "signal.sigwait([signal.SIGUSR1])\n"
        "os.closerange(0, 3)\n"
        "signal.sigwait([signal.SIGUSR1])\n"
        "os.write(slave, b'its own')\n"
        "open(sys.argv[1], 'w').write(f'{os.read(master, 99)} {signal.sigpending()}')"
    )
    master, slave = os.openpty()
    command = sys.executable, "-uSc", script, rig.log
    pid = rig.start_shell_job(*command, stdin=slave, stdout=slave, stderr=slave)
    os.close(slave)
    with os.fdopen(master) as screen:
        assert screen.readline() == "ready\n"
        rig.run("save", str(pid), rig.folder / "saved")
        rig.reap()
        restore(rig, rig.folder / "saved", "--log", os.devnull)
    # The keeper, the relay and the job.
    until(lambda: len(rig.living()) > 2)
    os.kill(pid, signal.SIGUSR1)
    until(lambda: len(rig.living()) <= 2)
    os.kill(pid, signal.SIGUSR1)
    rig.reap()
    assert rig.log.read_text() == "b'its own' set()"


def test_the_relay_takes_no_terminal_number_that_the_job_needs(rig):
    with keeping(ours=[]) as keeper:
        descriptor = keeper.open_relay(2, terminal=True, reserved=range(8))
        [pid] = rig.descendants()
        assert int(Path(f"/proc/{pid}/fd/{descriptor}").readlink().name) >= 8


def test_a_shells_stopped_job_comes_back_stopped(rig):
    """The kernel hangs up on a stopped group that loses the last parent in its session."""
    pid = rig.start_shell_job("sleep", "600", **QUIET)
    os.kill(pid, signal.SIGSTOP)
    until(lambda: status(pid)["State"][0] == "T")
    rig.run("save", str(pid), rig.folder / "saved")
    rig.reap()
    restore(rig, rig.folder / "saved")
    until(lambda: status(pid)["State"][0] in "TZ")
    assert status(pid)["State"][0] == "T"
    os.kill(pid, signal.SIGKILL)
    rig.reap()


def test_a_job_without_a_gpu_resumes_with_its_unread_input(rig):
    unread, feed = os.pipe()
    os.write(feed, b"not yet read")
    job = subprocess.Popen(
        ["sleep", "600"],
        stdin=unread,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    os.close(unread)
    rig.run("save", str(job.pid), rig.folder / "saved")
    os.close(feed)
    assert job.wait() == -signal.SIGKILL
    assert restore(rig, rig.folder / "saved")["placement"] == {}
    assert Path(f"/proc/{job.pid}/fd/0").read_bytes() == b"not yet read"


def test_a_pool_of_workers_resumes_with_its_locks_and_its_deleted_files(rig):
    script = (
        "import fcntl, multiprocessing, os, signal, sys, tempfile\n"
        "signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])\n"
        "file = tempfile.TemporaryFile(buffering=0, dir=sys.argv[1])\n"
        "file.write(b'x' * 2**21)\n"
        "fcntl.flock(file, fcntl.LOCK_EX)\n"
        "with multiprocessing.get_context('fork').Pool(2) as pool:\n"
        "    print('ready')\n"
        "    signal.sigwait([signal.SIGUSR1])\n"
        "    print(pool.map(len, [os.pread(file.fileno(), 2**22, 0), b'']))"
    )
    pid = rig.start(rig.log, sys.executable, "-uc", script, str(rig.folder))
    rig.run("save", str(pid), rig.folder / "saved")
    rig.reap()
    restore(rig, rig.folder / "saved")
    os.kill(pid, signal.SIGUSR1)
    os.waitpid(pid, 0)
    assert rig.log.read_text() == "ready\n[2097152, 0]\n"


def test_the_benchmark_reports_both_places_and_leaves_nothing(rig):
    # Not in pytest's folder, which may be on a tmpfs.
    with tempfile.TemporaryDirectory(dir="/var/tmp") as disk:
        report = json.loads(rig.run("bench", "--size-mib", "4", "--rounds", "1", "--dir", disk, "-o", "json"))
        assert not list(Path(disk).iterdir())
    for place in report["cache"], report["disk"]:
        assert place["sequentialSeconds"] == pytest.approx(place["hostSeconds"] + place["deviceSeconds"])
        assert min(place["parallelSeconds"], place["hostSeconds"], place["deviceSeconds"]) > 0
    small, large = report["coordinator"]
    assert small["checkpointBytes"] < large["checkpointBytes"]
    assert not list(rig.scratch.iterdir())
    assert not rig.living()
