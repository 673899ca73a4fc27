"""Whatever stops a save, the job carries on to the right result, and nothing half-written is left."""

import os
import signal
import socket
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

from agent.checkpoint.processes import status, tree
from fakes.gpu.bench.rig import COMMAND
from tests.checkpoint.lab import HERE, QUIET, SMALL, Lab, until

pytestmark = [pytest.mark.criu, pytest.mark.xdist_group("saves")]

JOB = *SMALL, "--processes", "2"
QUIESCE = "fakes.gpu.engine:FakeEngine.quiesce"
READ = "fakes.gpu.engine:FakeEngine.open_allocation"
DUMP = "agent.checkpoint.criu:Criu.dump"
PUBLISH = "agent.checkpoint.directory:Draft.publish"


class Running(NamedTuple):
    rig: Lab
    gpu: int
    pid: int

    def require_running(self):
        rig = self.rig
        rig.reap(self.gpu, *tree(self.pid))
        assert not rig.gpu()["parked"]
        for pid in tree(self.pid):
            assert status(pid)["TracerPid"] == ["0"]
            until(lambda pid=pid: "memfd:fake-gpu" in Path(f"/proc/{pid}/maps").read_text())
        ticks = rig.ticks()
        until(lambda: rig.ticks() > ticks)
        assert not list(rig.scratch.iterdir())


@pytest.fixture(scope="module")
def job(criu, tmp_path_factory):
    """One job lives through all the failures, and must then end as one that met none."""
    with Lab(tmp_path_factory.mktemp("saves"), criu) as rig:
        gpu = rig.start_gpu()
        uninterrupted = rig.finish(rig.start_job(*JOB))
        pid = rig.start_ticking_job(*JOB)
        yield Running(rig, gpu, pid)
        assert rig.finish(pid) == uninterrupted


@pytest.mark.parametrize(
    ("trip", "code"),
    [
        (f"before {QUIESCE} kill_group SIGKILL", -9),
        (f"after {QUIESCE} kill_group SIGKILL", -9),
        (f"after {READ} kill_group SIGKILL", -9),
        (f"before {PUBLISH} kill_group SIGKILL", -9),
        (f"before {DUMP} kill_group SIGINT", 130),
        (f"before {PUBLISH} kill_group SIGTERM", 143),
        (f"before {READ} fail EIO", 1),
        (f"before {PUBLISH} fail ENOSPC", 1),
        (f"before {DUMP} kill_descendant 2", 1),
        (f"before {DUMP} fail EIO;after {QUIESCE} kill_descendant 1", 1),
    ],
)
def test_the_job_carries_on_when_its_save_fails_or_is_killed(job, tmp_path, trip, code):
    assert job.rig.attempt("save", job.pid, tmp_path / "saved", trips=[trip])[0] == code
    job.require_running()
    assert not (tmp_path / "saved").exists()


def test_a_save_that_is_killed_once_it_is_durable_leaves_both_the_job_and_the_checkpoint(job, tmp_path):
    job.rig.attempt("save", job.pid, tmp_path / "saved", trips=[f"after {PUBLISH} kill_group SIGKILL"])
    job.require_running()
    assert job.rig.attempt("inspect", tmp_path / "saved") == (0, "")


def test_a_failure_after_the_checkpoint_is_durable_says_that_it_is_good(job, tmp_path):
    trip = f"after {PUBLISH} kill_descendant 2"
    code, errors = job.rig.attempt("save", job.pid, tmp_path / "saved", trips=[trip])
    assert code == 1
    assert "is complete, but CRIU could not" in errors
    job.require_running()


def test_the_job_carries_on_under_a_caller_that_ignores_children_and_has_a_large_environment(job, tmp_path):
    environment = job.rig.environment | {f"SERVICE_{number}": f"{number:060}" for number in range(2500)}
    command = "env", "--ignore-signal=CHLD", *COMMAND, "save", str(job.pid), tmp_path, "--leave-running"
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, "")
    job.require_running()


def test_a_process_that_takes_up_the_gpu_during_a_save_stops_it(job, tmp_path):
    rig, fifo = job.rig, tmp_path / "begin"
    os.mkfifo(fifo)
    script = f'"$@" & read line < {fifo}; "$@" & wait'
    log = tmp_path / "log"
    shell = rig.start(log, "sh", "-c", script, "sh", *COMMAND, "sample-job", *SMALL, "--hold", str(rig.hold))
    trips = [f"before {DUMP} wait_for joined", f"before {DUMP} mark quiet"]
    tool = rig.launch("save", shell, tmp_path / "saved", trips=trips)
    until((rig.folder / "quiet").exists)
    fifo.write_text("\n")
    until(lambda: log.read_text().count("ready") == 2)
    (rig.folder / "joined").touch()
    errors = tool.communicate()[1]
    os.killpg(shell, signal.SIGKILL)
    assert "began to use a GPU during the save" in errors
    job.require_running()


def test_a_job_that_does_not_come_to_rest_in_time_carries_on(job, tmp_path):
    _, child = tree(job.pid)
    os.kill(child, signal.SIGSTOP)
    code, errors = job.rig.attempt("save", job.pid, tmp_path / "saved", "--timeout", "1")
    os.kill(child, signal.SIGCONT)
    assert code == 1
    assert "did not answer the fake GPU within 1 s" in errors
    job.require_running()


def test_a_second_save_does_not_resume_the_gpu_under_the_first(job, tmp_path):
    rig = job.rig
    trips = [f"after {QUIESCE} mark parked", f"before {DUMP} wait_for go"]
    first = rig.launch("save", job.pid, tmp_path / "first", "--leave-running", trips=trips)
    until((rig.folder / "parked").exists)
    assert "another save of process" in rig.attempt("save", job.pid, tmp_path / "second")[1]
    assert len(rig.gpu()["parked"]) == 2
    (rig.folder / "go").touch()
    assert (first.communicate()[1], first.returncode) == ("", 0)
    job.require_running()


@pytest.mark.parametrize(
    ("script", "reason"),
    [
        ("sys.exit('libnet.so: cannot open')", "CRIU could not start: libnet.so: cannot open"),
        # An answer to the question of its version, as 3.17 gives it.
        ("os.read(rpc, 99); os.write(rpc, bytes.fromhex('080a1001520408031011'))", "is CRIU 3.17, and 4.0"),
    ],
    ids=["broken", "old"],
)
def test_a_criu_that_is_broken_or_too_old_is_named(job, tmp_path, script, reason):
    program = tmp_path / "criu"
    program.write_text(f"#!{sys.executable} -S\nimport os, sys\nrpc = int(sys.argv[-1])\n{script}\n")
    program.chmod(0o700)
    code, errors = job.rig.attempt("save", job.pid, tmp_path / "saved", "--criu", program)
    assert code == 1
    assert reason in errors
    job.require_running()


def test_criu_is_given_no_plugin_folder_that_another_user_could_swap(job, tmp_path, monkeypatch):
    theirs, program = tmp_path / "theirs", tmp_path / "criu"
    theirs.mkdir()
    os.chown(theirs, 65534, 65534)
    monkeypatch.setitem(job.rig.environment, "TMPDIR", str(theirs))
    program.write_text('#!/bin/sh\necho "$CRIU_LIBS_DIR"\n')
    program.chmod(0o700)
    _, errors = job.rig.attempt("save", job.pid, tmp_path / "saved", "--criu", program)
    assert ": /tmp/gpuplane-criu-" in errors


def test_a_job_that_criu_cannot_dump_is_refused_with_crius_reason(job, tmp_path):
    ours, its = socket.socketpair()
    options = {"pass_fds": [its.fileno()], "start_new_session": True, **QUIET}
    with ours, its, subprocess.Popen(["sleep", "600"], **options) as connected:
        code, errors = job.rig.attempt("save", connected.pid, tmp_path / "saved")
        alive = connected.poll() is None
        connected.kill()
    assert (code, alive) == (1, True)
    assert "socket" in errors
    assert not (tmp_path / "saved").exists()


def test_a_job_whose_session_began_outside_its_pid_namespace_is_told_how_to_start(job, tmp_path):
    command = ["unshare", "--pid", "--fork", "--kill-child", "sleep", "600"]
    with subprocess.Popen(command, **QUIET) as outer:
        [pid] = until(lambda: list(tree(outer.pid))[1:])
        until(lambda: status(pid)["Name"] == ["sleep"])
        code, errors = job.rig.attempt("save", pid, tmp_path / "saved")
        alive = outer.poll() is None
        os.kill(pid, signal.SIGKILL)
    assert (code, alive) == (1, True)
    assert "Start the job with `setsid`" in errors


def test_a_full_disk_stops_a_save_and_not_the_job(criu, tmp_path):
    """CRIU must share the job's mount namespace, so the whole of it runs in one of its own."""
    command = [sys.executable, "-m", "tests.checkpoint.full_disk", criu, tmp_path]
    done = subprocess.run(command, cwd=HERE.parents[1], capture_output=True, text=True, timeout=300)
    assert (done.returncode, done.stderr) == (0, "")
