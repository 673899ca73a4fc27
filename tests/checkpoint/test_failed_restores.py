"""Whichever side fails, and whenever: nothing resumes, nothing leaks, and the checkpoint is still good."""

import json
import os
import shutil
import signal
from pathlib import Path
from typing import NamedTuple

import pytest
from msgspec.structs import replace

from agent.checkpoint import manifest
from agent.checkpoint.checksum import checksum, piece_hash
from tests.checkpoint.lab import SMALL, Lab, until

pytestmark = [pytest.mark.criu, pytest.mark.xdist_group("restores")]

FILL = "fakes.gpu.engine:_Restoration.open_buffer"
BIND = "fakes.gpu.engine:_Restoration.bind"
RESUME = "fakes.gpu.engine:_Restoration.resume"
START = "agent.checkpoint.criu:Criu.restore"
BARRIER = "agent.checkpoint.restore:_HostHalf._barrier"


class Saved(NamedTuple):
    rig: Lab
    gpu: int
    path: Path
    pids: list[int]
    result: str

    def require_nothing_left(self):
        self.rig.reap(self.gpu)
        until(lambda: not any(self.rig.gpu()["used"].values()))
        assert not self.rig.gpu()["users"]
        assert not list(self.rig.scratch.iterdir())

    def refuse(self, *arguments, trips=(), status=1, path=None):
        """Returns the reason."""
        ticks = self.rig.ticks()
        code, errors = self.rig.attempt("restore", path or self.path, *arguments, trips=trips)
        assert code == status, errors
        self.require_nothing_left()
        assert self.rig.ticks() == ticks
        return errors


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def saved(criu, tmp_path_factory):
    """One checkpoint meets all the failures, and must then be unchanged, and restore."""
    with Lab(tmp_path_factory.mktemp("restores"), criu) as rig:
        gpu, path = rig.start_gpu(), rig.folder / "saved"
        pid = rig.start_ticking_job(*SMALL, "--processes", "2", "--gpus", "2")
        summary = json.loads(rig.run("save", str(pid), path, "--leave-running", "-o", "json"))
        before = contents(path)
        result = Saved(rig, gpu, path, [process["pid"] for process in summary["processes"]], rig.finish(pid))
        yield result
        assert contents(path) == before
        rig.run("restore", path)
        assert rig.finish(pid) == result.result


def test_criu_restores_while_the_gpu_is_filled_and_the_job_waits_for_both(saved):
    rig, ticks = saved.rig, saved.rig.ticks()
    tool = rig.launch(
        "restore", saved.path, trips=[f"before {FILL} wait_for go", f"before {BARRIER} mark host"]
    )
    until((rig.folder / "host").exists)
    assert rig.living() > set(saved.pids)
    assert rig.ticks() == ticks
    (rig.folder / "go").touch()
    assert tool.communicate()[1] == ""
    until(lambda: rig.ticks() > ticks)
    assert rig.finish(saved.pids[0]) == saved.result


@pytest.mark.parametrize(("mode", "filled_first"), [([], False), (["--sequential"], True)])
def test_only_a_sequential_restore_fills_the_gpu_before_it_starts_criu(saved, mode, filled_first):
    rig = saved.rig
    started, go = (f"{name}-{filled_first}" for name in ("started", "go"))
    trips = [f"before {START} wait_for {go}", f"before {START} mark {started}"]
    trips += [] if filled_first else [f"before {FILL} wait_for {go}"]
    tool = rig.launch("restore", saved.path, *mode, trips=trips)
    until((rig.folder / started).exists)
    assert sum(rig.gpu()["used"].values()) == (8 * 2**20 if filled_first else 0)
    (rig.folder / go).touch()
    assert tool.communicate()[1] == ""
    assert rig.finish(saved.pids[0]) == saved.result


@pytest.mark.parametrize(
    ("files", "mode"),
    [
        ("device/*", []),
        ("device/*", ["--sequential"]),
        ("host/pages-*", []),
        ("host/pages-*", ["--sequential"]),
        ("host/core-*", []),
    ],
)
def test_one_wrong_bit_is_refused_by_the_name_of_its_file(saved, tmp_path, files, mode):
    copy = shutil.copytree(saved.path, tmp_path / "copy")
    file = max(copy.glob(files))
    data = bytearray(file.read_bytes())
    data[-1] ^= 1
    file.write_bytes(data)
    # CRIU must not even start on an image that it would parse.
    trips = [f"before {START} kill_group SIGKILL"] if "core" in files else []
    assert f"{file} is damaged" in saved.refuse(*mode, path=copy, trips=trips)


def test_damage_is_the_reason_given_when_criu_trips_over_it_first(saved, tmp_path):
    copy = shutil.copytree(saved.path, tmp_path / "copy")
    file = max(copy.glob("host/pages-*"))
    file.write_bytes(bytes(file.stat().st_size))
    assert f"{file} is damaged" in saved.refuse(path=copy, trips=[f"before {START} kill_descendant 2"])


@pytest.mark.parametrize(
    ("trips", "reason"),
    [
        ([f"before {FILL} fail EIO"], "to the GPU: Input/output error"),
        (
            [f"before {BARRIER} mark late", f"before {FILL} fail EIO", f"before {FILL} wait_for late"],
            "to the GPU: Input/output error",
        ),
        ([f"after {BIND} fail ENOMEM"], "Cannot allocate memory"),
        ([f"before {BARRIER} kill_descendant 2"], "CRIU could not restore the job"),
        ([f"before {BARRIER} kill_descendant 1"], "keeper"),
    ],
    ids=["gpu at once", "gpu after criu", "binding", "criu killed", "keeper killed"],
)
def test_a_failure_on_either_side_resumes_nothing(saved, trips, reason):
    assert reason in saved.refuse(trips=trips)


@pytest.mark.skipif(os.uname().machine != "x86_64", reason="edits the record of an x86 CPU")
def test_a_checkpoint_of_another_cpu_is_refused(saved, tmp_path):
    copy = shutil.copytree(saved.path, tmp_path / "copy")
    data = bytearray((copy / "host/cpuinfo.img").read_bytes())
    # Its last field is the size of the CPU's registers.
    data[-1] ^= 1
    (copy / "host/cpuinfo.img").write_bytes(data)
    old = manifest.decode((copy / "manifest.json").read_bytes())
    files = [
        replace(file, checksum=checksum([piece_hash(data, 0)])) if "cpuinfo" in file.name else file
        for file in old.files
    ]
    (copy / "manifest.json").write_bytes(manifest.encode(replace(old, files=tuple(files))))
    assert "CPU must have the old one's" in saved.refuse(path=copy)


def test_a_missing_file_of_the_jobs_fails_the_host_side_and_frees_the_gpu(saved):
    away = saved.rig.log.rename(saved.rig.folder / "away")
    try:
        reason = saved.refuse()
    finally:
        away.rename(saved.rig.log)
    assert "job.log" in reason
    assert "same paths" in reason


@pytest.mark.parametrize(
    ("step", "name", "status"),
    [
        (f"before {START}", "SIGKILL", -9),
        (f"after {FILL}", "SIGKILL", -9),
        (f"before {BARRIER}", "SIGKILL", -9),
        (f"after {BIND}", "SIGKILL", -9),
        (f"before {BARRIER}", "SIGINT", 130),
        (f"after {BIND}", "SIGTERM", 143),
    ],
)
def test_a_restore_that_is_killed_leaves_nothing(saved, step, name, status):
    saved.refuse(trips=[f"{step} kill_group {name}"], status=status)


@pytest.mark.parametrize(("action", "status"), [("fail EIO", 1), ("kill_group SIGKILL", -9)])
def test_a_job_that_criu_has_let_go_is_killed_unless_it_gets_its_gpu(saved, action, status):
    assert saved.rig.attempt("restore", saved.path, trips=[f"before {RESUME} {action}"])[0] == status
    saved.require_nothing_left()


def test_a_gpu_that_dies_or_does_not_fit_resumes_nothing(saved, criu, tmp_path):
    ticks = saved.rig.ticks()
    other = Lab(tmp_path, criu)
    assert "no fake GPU at" in other.attempt("restore", saved.path)[1]

    gpu = other.start_gpu("--model", "Another")
    assert "this machine has fake-0 (Another" in other.attempt("restore", saved.path)[1]
    os.kill(gpu, signal.SIGKILL)
    saved.rig.reap(saved.gpu)

    gpu = other.start_gpu()
    assert "has gone away" in other.attempt("restore", saved.path, trips=[f"before {BIND} kill {gpu}"])[1]
    saved.require_nothing_left()
    assert saved.rig.ticks() == ticks
