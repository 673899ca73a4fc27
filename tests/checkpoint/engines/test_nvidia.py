"""The NVIDIA engine through the real cuda-bindings and pynvml, on a stand-in for the driver's libraries.

The case marked `gpu` has never run.
"""

import json
import os
import select
import signal
from types import SimpleNamespace

import psutil
import pytest

from agent.checkpoint.engines import nvidia as engine_module
from agent.checkpoint.engines.nvidia_cards import Card, Cards
from agent.checkpoint.errors import CheckpointError, Damaged, Incompatible
from agent.checkpoint.manifest import Gpu
from tests.checkpoint.engines.rigs import GPUPLANE, manifest_for, uuid
from tests.checkpoint.lab import until
from tests.checkpoint.samples import manifest_of

INVALID_VALUE, NOT_SUPPORTED = 1, 801


@pytest.mark.parametrize("rig", ["nvidia", pytest.param("real_nvidia", marks=pytest.mark.gpu)])
def test_a_job_moves_to_another_gpu_and_computes_there(request, rig):
    rig = request.getfixturevalue(rig)
    engine, pids = rig.open_engine(), rig.start_job([0])
    [old], gpus = rig.computes_rightly(), {gpu.id: gpu for gpu in engine.gpus()}
    alike = [gpu.id for gpu in gpus.values() if gpu.id != old and gpu.model == gpus[old].model]
    if not alike or "CUDA_VISIBLE_DEVICES" in os.environ:
        pytest.skip("it needs two GPUs of one model, and none hidden")
    usage = engine.quiesce(pids, 60)
    if int(json.loads(usage.state)["driver"].partition(".")[0]) < engine_module.FIRST_DRIVER_TO_MOVE:
        pytest.skip("the driver is too old to move a job")
    swap = {old: alike[-1], alike[-1]: old}
    rig.ask()
    engine.bring_back(manifest_for(usage, pids), {gpu.id: swap.get(gpu.id, gpu.id) for gpu in usage.gpus})
    assert rig.answer() == [alike[-1]]


def test_every_process_is_locked_before_any_loses_its_gpu_and_restored_before_any_runs(nvidia):
    # Ours must not hide a GPU from the driver.
    pids, nvidia.environment["CUDA_VISIBLE_DEVICES"] = nvidia.start_job([2, 0]), ""
    engine = nvidia.open_engine()
    usage = engine.quiesce([*pids, os.getpid()], 60)
    assert [gpu.id for gpu in usage.gpus] == [uuid(0), uuid(2)] and not list(nvidia.driver.glob("memory-*"))
    engine.bring_back(manifest_for(usage, pids), {uuid(0): uuid(0), uuid(2): uuid(2)})
    assert nvidia.calls() == [call for call in ("Lock", "Checkpoint", "Restore", "Unlock") for _ in pids]
    assert nvidia.computes_rightly() == [uuid(2), uuid(0)]


def test_a_job_carries_on_whichever_step_of_quiescing_fails(nvidia):
    engine, pids = nvidia.open_engine(), nvidia.start_job()
    for call in "Lock", "Checkpoint":
        for pid in pids:
            nvidia.set(f"fail-{call}-{pid}", NOT_SUPPORTED)
            with pytest.raises(
                CheckpointError, match=f"{call} failed for process {pid} with .*NOT_SUPPORTED"
            ):
                engine.quiesce(pids, 60)
            engine.resume(pids)
            (nvidia.driver / f"fail-{call}-{pid}").unlink()
            assert nvidia.computes_rightly() == [uuid(0), uuid(1)]

    nvidia.set("stall")
    nvidia.ask()
    until((nvidia.driver / "stalled").exists)
    with pytest.raises(CheckpointError, match=r"did not finish its work on the GPU within 0\.0001 s"):
        engine.quiesce(pids, 0.0001)
    engine.resume(pids)
    (nvidia.driver / "stalled").unlink()
    assert nvidia.answer()


def test_a_process_that_cannot_be_resumed_is_named_and_holds_up_no_other(nvidia):
    engine, pids = nvidia.open_engine(), nvidia.start_job()
    engine.quiesce(pids, 60)
    nvidia.set(f"fail-Restore-{pids[0]}", INVALID_VALUE)
    with pytest.raises(CheckpointError, match=f"Restore failed for process {pids[0]} with"):
        engine.resume(pids)
    assert (nvidia.driver / "calls").read_text().endswith(f"Restore {pids[1]}\nUnlock {pids[1]}\n")
    with pytest.raises(CheckpointError, match=f"process {pids[0]} was left checkpointed"):
        engine.quiesce(pids, 60)


def test_what_the_driver_cannot_checkpoint_is_refused_before_the_job_is_touched(nvidia):
    engine, pids = nvidia.open_engine(), nvidia.start_job([1])
    nvidia.install(0, 1, mig=[1])
    with pytest.raises(CheckpointError, match=f"{uuid(1)} is in MIG mode"):
        engine.quiesce(pids, 60)

    nvidia.install(0, 1)
    nvidia.set(f"holds-{pids[0]}", f"{uuid(1)} {2**50}")
    with pytest.raises(CheckpointError, match="1,073,741,824 MiB of device memory into host memory"):
        engine.quiesce(pids, 60)

    nvidia.install(1, lost=[1])
    with pytest.raises(CheckpointError, match="none of this machine's GPUs"):
        engine.quiesce(pids, 60)

    nvidia.set("version", "565.57.01")
    with pytest.raises(CheckpointError, match=r"driver 570 or later, and this is 565\.57\.01"):
        engine.quiesce(pids, 60)

    (nvidia.driver / "version").unlink()
    with pytest.raises(CheckpointError, match="NVML: Driver Not Loaded"):
        engine.quiesce(pids, 60)

    os.kill(pids[0], signal.SIGSTOP)
    until(lambda: psutil.Process(pids[0]).status() == psutil.STATUS_STOPPED)
    with pytest.raises(CheckpointError, match="send it SIGCONT"):
        engine.users(pids)
    assert nvidia.calls() == []


def test_where_nvml_does_not_know_the_jobs_ids_it_needs_every_gpu_that_it_could_be_on(nvidia):
    engine, pids = nvidia.open_engine(), nvidia.start_job([0])
    nvidia.install(0, 1, 2, 3, mig=[2], lost=[3])
    nvidia.set("other-pid-namespace")
    assert [gpu.id for gpu in engine.quiesce(pids, 60).gpus] == [uuid(0), uuid(1)]


def test_a_move_that_the_driver_accepts_but_does_not_make_is_a_failure(nvidia):
    engine, pids = nvidia.open_engine(), nvidia.start_job([0])
    manifest = manifest_for(engine.quiesce(pids, 60), pids)
    nvidia.set("ignore-moves")
    with pytest.raises(CheckpointError, match=f"put the job on {uuid(0)}"):
        engine.bring_back(manifest, {uuid(0): uuid(1)})
    assert "Unlock" not in nvidia.calls()


@pytest.mark.criu
def test_a_job_outlives_a_killed_save_and_its_checkpoint_a_restore_that_the_driver_fails(nvidia, criu):
    nvidia.environment["GPUPLANE_CRIU"] = str(criu)
    pids = nvidia.start_job()
    # The save blocks on opening this, with one process checkpointed and the other locked.
    os.mkfifo(nvidia.driver / f"fail-Checkpoint-{pids[1]}")
    saving = nvidia.spawn(GPUPLANE, "checkpoint", "save", str(pids[0]), nvidia.saved, log="save.log")
    until(lambda: nvidia.calls().count("Checkpoint") == 2)
    [keeper] = psutil.Process(saving.pid).children()
    nvidia.callback(os.close, keeper_ended := os.pidfd_open(keeper.pid))
    saving.kill()
    assert nvidia.computes_rightly()
    assert select.select([keeper_ended], [], [], 120)[0]
    (nvidia.driver / f"fail-Checkpoint-{pids[1]}").unlink()

    assert nvidia.run("save", str(pids[0]), nvidia.saved).returncode == 0
    nvidia.wait_for_end()
    nvidia.set(f"fail-Restore-{pids[1]}", INVALID_VALUE)
    failed = nvidia.run("restore", nvidia.saved)
    assert (failed.returncode, nvidia.job_processes()) == (1, [])
    assert f"Restore failed for process {pids[1]} with CUDA_ERROR_INVALID_VALUE" in failed.stderr

    (nvidia.driver / f"fail-Restore-{pids[1]}").unlink()
    moved = nvidia.run("restore", nvidia.saved, "--gpu", f"{uuid(0)}={uuid(2)}")
    assert f"Moved from {uuid(0)} to {uuid(2)}." in moved.stdout, moved.stderr
    assert nvidia.computes_rightly() == [uuid(2), uuid(1)]


def moves(monkeypatch, *, old, new, placement, driver="580.1", free=2**30):
    """A machine is a string with a model's letter for each GPU's number, and a dot where it has none."""

    def models(machine):
        return {uuid(number): model for number, model in enumerate(machine) if model != "."}

    cards = {id: Card(Gpu(id, model, 2**30), free, False, {}) for id, model in models(new).items()}
    monkeypatch.setattr(engine_module, "survey", lambda: Cards(driver, cards))
    saved = SimpleNamespace(
        driver=driver.replace("other", "1"), models=models(old), used_bytes={uuid(0): 2**29}
    )
    found = engine_module._moves(saved, {uuid(a): uuid(b) for a, b in placement.items()})
    return {int(a[4:6]): int(b[4:6]) for a, b in found.items()}


@pytest.mark.parametrize(
    ("old", "new", "placement", "expected"),
    [
        ("HH", "HHH", {0: 0}, {}),
        ("HHH", "HHH", {0: 2}, {0: 2, 1: 1, 2: 0}),
        ("HHH", "H.HH", {0: 0}, {0: 0, 1: 3, 2: 2}),
        ("HLH", "...LHH", {0: 5}, {0: 5, 1: 3, 2: 4}),
    ],
)
def test_each_unused_gpu_stays_or_takes_a_place_that_is_left(monkeypatch, old, new, placement, expected):
    assert moves(monkeypatch, old=old, new=new, placement=placement) == expected


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"new": ".H"}, rf"used or not, and none is left for {uuid(1)} \(H\)"),
        ({"driver": "570.1"}, "a move to another GPU needs NVIDIA's driver 580"),
        ({"driver": "580.other"}, r"driver 580\.1 in its memory, and this machine runs 580\.other"),
        ({"free": 2**28}, f"needs 512 MiB on {uuid(1)}, which has 256 MiB free"),
    ],
)
def test_a_machine_that_the_driver_would_fail_on_is_refused_with_the_reason(monkeypatch, changes, reason):
    with pytest.raises(Incompatible, match=reason):
        moves(monkeypatch, **{"old": "HH", "new": "HH", "placement": {0: 1}} | changes)


def test_a_manifest_without_the_engines_state_is_damaged():
    with pytest.raises(Damaged, match="engineState"):
        engine_module.NvidiaEngine().check(manifest_of(), {})
