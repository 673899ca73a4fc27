"""The AMD engine on a made-up /sys, with a stand-in for CRIU's plugin. None of it has met an AMD GPU."""

import pytest

from agent.checkpoint.engines.amd import AmdEngine
from agent.checkpoint.errors import CheckpointError, Incompatible
from agent.checkpoint.manifest import File, Gpu
from tests.checkpoint.engines.rigs import manifest_for

GIB = 2**30


@pytest.fixture
def engine(amd, monkeypatch):
    monkeypatch.setenv("CRIU_LIBS_DIR", amd.environment["CRIU_LIBS_DIR"])
    return AmdEngine(amd.folder)


def move(amd, engine, old, new):
    amd.install(*old)
    manifest = manifest_for(engine.quiesce([7], 1), [7])
    amd.install(*new, first_id=0x2000)
    return engine.check(manifest, {})


def test_a_job_needs_every_gpu_of_its_machine_and_no_cpu(engine):
    assert engine.quiesce([7], 1).gpus == [Gpu(id, "AMD 1002:740f", 64 * GIB) for id in ("0x1001", "0x1002")]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ([{}], [{"vram": 128 * GIB, "fw_version": 71, "drm_render_minor": 130}]),
        # The first would take the only GPU that will do for the second.
        ([{}, {"fw_version": 80}], [{"fw_version": 80}, {}]),
        ([{}, {}], [{"peer": 2}, {"peer": 1}]),
        # A link to a GPU that the job could not see.
        ([{"peer": 9}], [{}]),
    ],
)
def test_gpus_that_are_alike_or_better_will_do(amd, engine, old, new):
    assert "in parallel" in move(amd, engine, old, new)[0]


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ([{}], [{}, {}], "when it was saved: 1, not 2"),
        ([{}], [{"simd_count": 440}], "replace 0x1001. On 0x2001, simd_count is 440, not 416$"),
        ([{}], [{"vram": GIB}], f"vram_size is {GIB}, below {64 * GIB}"),
        ([{}], [{"heap_type": 2}], "vram_public is 0, not 1"),
        ([{}, {}], [{"fw_version": 69}, {}], "On 0x2001, fw_version is 69, below 70"),
        ([{"peer": 2}, {"peer": 1}], [{}, {}], "xgmi_peers is 0, below 1"),
    ],
)
def test_gpus_that_the_plugin_would_refuse_are_refused_with_the_property(amd, engine, old, new, reason):
    with pytest.raises(Incompatible, match=reason):
        move(amd, engine, old, new)


def test_a_rule_that_is_turned_off_for_the_plugin_is_off_for_us(amd, engine, monkeypatch):
    monkeypatch.setenv("KFD_FW_VER_CHECK", "No")
    assert move(amd, engine, [{}], [{"fw_version": 1}])


@pytest.fixture
def notes(amd, engine, amd_plugin, monkeypatch):
    def of(seek, pids, *sizes):
        monkeypatch.setenv("CRIU_LIBS_DIR", str(amd_plugin(seek)))
        amd.install(*[{}] * len(sizes))
        files = tuple(File(f"host/amdgpu-pages-9-{n}.img", size, "0" * 16) for n, size in enumerate(sizes))
        return engine.check(manifest_for(engine.quiesce(pids, 1), pids, files=files), {})[0]

    return of


@pytest.mark.parametrize(
    ("seek", "pids", "sizes", "note"),
    [
        (None, [7], [8 * GIB], "before CRIU restores host memory"),
        ("fseek", [7], [2 * GIB - 1], "in parallel with host memory, by itself"),
        ("fseek", [7, 8], [8 * GIB], "off for a job of several processes"),
        ("fseeko64", [7], [8 * GIB], "in parallel with host memory, by itself"),
        ("fseeko64", [7], [GIB, GIB], "on several GPUs, which the plugin of CRIU 4.2 restores"),
    ],
)
def test_the_user_is_told_whether_the_installed_plugin_restores_in_parallel(notes, seek, pids, sizes, note):
    assert notes(seek, pids, *sizes).endswith(note)


def test_the_plugin_whose_offsets_overflow_is_refused_for_a_job_that_would_overflow_them(notes):
    with pytest.raises(Incompatible, match="overflows at 2 GiB of device memory, and the job has 2,048 MiB"):
        notes("fseek", [7], GIB, GIB)


def test_a_missing_plugin_is_named_with_the_remedy(engine, monkeypatch, tmp_path):
    monkeypatch.setenv("CRIU_LIBS_DIR", str(tmp_path))
    with pytest.raises(CheckpointError, match=rf"amdgpu_plugin\.so is not in {tmp_path}; build it"):
        engine.plugin()


@pytest.mark.criu
def test_a_failure_in_the_plugins_last_hook_which_criu_ignores_ends_the_job(amd, criu):
    amd.environment["GPUPLANE_CRIU"] = str(criu)
    assert amd.run("save", str(amd.start_job()[0]), amd.saved).returncode == 0
    amd.wait_for_end()
    (amd.folder / "fail").touch()
    failed = amd.run("restore", amd.saved)
    assert failed.stderr == "error: CRIU's amdgpu plugin did not bring the GPU back: Parallel restore fail\n"
    assert (failed.returncode, amd.job_processes()) == (1, [])
    assert (amd.folder / "calls").read_text().split() == ["dump", "restore"]
