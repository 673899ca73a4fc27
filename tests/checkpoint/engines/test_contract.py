"""What every engine owes. The cases marked `gpu` have never run; their code does, on the stand-in driver."""

import json
import os
import subprocess

import pytest

STAND_INS = "fake", "nvidia", "amd"
ALL = *STAND_INS, pytest.param("real_nvidia", marks=pytest.mark.gpu)


@pytest.fixture
def rig(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def with_criu(rig, criu):
    rig.environment["GPUPLANE_CRIU"] = str(criu)
    return rig


def succeeding(outcome):
    assert outcome.returncode == 0, outcome.stderr
    return json.loads(outcome.stdout)


@pytest.mark.parametrize("rig", ALL, indirect=True)
def test_a_quiesced_job_is_resumed_by_another_process_with_its_memory_whole(rig):
    engine, other, pids = rig.open_engine(), rig.open_engine(), rig.start_job()
    with subprocess.Popen(["true"]) as ended:
        pass
    assert engine.users([os.getppid(), *pids, ended.pid]) == pids
    # A save may fail before it has quiesced anything.
    other.resume(pids)

    usage = engine.quiesce(pids, 60)
    assert usage.gpus and set(usage.gpus) <= set(engine.gpus())
    assert len({(each.pid, each.handle) for each in usage.allocations}) == len(usage.allocations)
    assert all(each.pid in pids and each.gpu in {gpu.id for gpu in usage.gpus} for each in usage.allocations)
    json.loads(usage.state)

    other.resume([ended.pid, *pids])
    other.resume(pids)
    assert rig.computes_rightly()


@pytest.mark.criu
@pytest.mark.parametrize("rig", ALL, indirect=True)
def test_a_job_outlives_a_failed_save_and_then_a_save_and_a_restore(with_criu):
    rig, pids = with_criu, with_criu.start_job()
    # It fails as on a full disk, once the GPU is quiesced.
    failed = rig.run("save", str(pids[0]), rig.saved, before=("prlimit", "--fsize=65536"))
    assert (failed.returncode, rig.saved.exists()) == (1, False), failed.stderr
    assert "File too large" in failed.stderr or "could not dump the job" in failed.stderr

    saved = succeeding(rig.run("save", str(pids[0]), rig.saved, "-o", "json"))
    assert (
        saved["engine"] == rig.engine and [process["usesGpu"] for process in saved["processes"]] == [True] * 2
    )
    rig.wait_for_end()

    restored = succeeding(rig.run("restore", rig.saved, "-o", "json"))
    assert (restored["pid"], restored["placement"]) == (pids[0], {g["id"]: g["id"] for g in saved["gpus"]})
    assert rig.computes_rightly()


@pytest.mark.criu
@pytest.mark.parametrize("rig", STAND_INS, indirect=True)
def test_a_job_moves_to_other_gpus_of_its_model_and_to_no_others(with_criu):
    rig, pids = with_criu, with_criu.start_job()
    succeeding(rig.run("save", str(pids[0]), rig.saved, "-o", "json"))
    rig.wait_for_end()

    rig.swap_gpus(alike=False)
    refused = rig.run("restore", rig.saved)
    assert (refused.returncode, rig.job_processes()) == (1, [])
    assert "no GPU is left to take the place of" in refused.stderr

    rig.swap_gpus(alike=True)
    placement = succeeding(rig.run("restore", rig.saved, "-o", "json"))["placement"]
    assert placement and not placement.keys() & placement.values()
    assert rig.computes_rightly()
