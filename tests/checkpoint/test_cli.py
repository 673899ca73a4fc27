"""The commands' input and output. Nothing here reaches CRIU."""

import json
import os
import subprocess
import sys

import pytest
from msgspec.structs import replace
from typer.testing import CliRunner

from agent.checkpoint.cli import app
from agent.checkpoint.manifest import Gpu, Machine
from fakes.gpu.engine import FakeEngine
from tests.checkpoint.samples import process, write_checkpoint


def run(*arguments):
    result = CliRunner().invoke(
        app, list(map(str, arguments)), catch_exceptions=False, env={"COLUMNS": "200"}
    )
    return result.exit_code, result.stdout, result.stderr


@pytest.fixture
def saved(tmp_path, monkeypatch):
    """On a machine with one other GPU of its model."""
    monkeypatch.setattr(FakeEngine, "gpus", lambda _: [Gpu("GPU-1", "Fake", 2**30)])
    monkeypatch.setattr(FakeEngine, "check", lambda *_: ["mind the gap"])
    return write_checkpoint(tmp_path / "saved")


@pytest.mark.parametrize("command", [[], ["save"], ["restore"], ["inspect"], ["bench"]])
def test_each_help_has_examples(command):
    status, output, _ = run(*command, "--help")
    assert status == 0 and " ".join(["gpuplane checkpoint", *command]) in output.partition("Examples:")[2]


def test_inspect_tells_what_is_held_and_where_it_would_go(saved):
    status, output, _ = run("inspect", saved)
    lines = [" ".join(line.split()) for line in output.splitlines()]
    assert status == 0
    assert {
        "CRIU's images 409 bytes",
        "Device memory 63 bytes in 1 buffer",
        "State sound",
        "Fits here yes",
        "Note mind the gap",
        "7 yes train",
        "GPU-0 Fake 1.0 GiB GPU-1",
    } <= set(lines)


@pytest.mark.parametrize("name", ["host/core-7.img", "device/7-1"])
def test_inspect_finds_one_changed_bit_unless_told_to_be_quick(saved, name):
    data = (saved / name).read_bytes()
    (saved / name).write_bytes(bytes([data[0] ^ 1]) + data[1:])
    status, output, errors = run("inspect", saved, "-o", "json")
    assert (status, json.loads(output)["ok"]) == (1, False)
    assert errors.startswith(f"error: {saved / name} is damaged: its checksum is")

    status, output, _ = run("inspect", saved, "--quick", "-o", "json")
    assert (status, json.loads(output)["checksumsRead"]) == (0, False)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"engine": "tpu"}, "needs the device engine 'tpu'"),
        ({"machine": replace(Machine.here(), architecture="s390x")}, "ran on s390x"),
        ({}, "no fake GPU at"),
    ],
)
def test_a_sound_checkpoint_for_another_machine_is_no_error_to_inspect(
    tmp_path, monkeypatch, changes, reason
):
    monkeypatch.setenv("GPUPLANE_FAKE_GPU", str(tmp_path / "none"))
    status, output, _ = run("inspect", write_checkpoint(tmp_path / "saved", **changes), "-o", "json")
    report = json.loads(output)
    assert (status, report["ok"], report["fitsHere"]) == (0, True, False) and reason in report["misfit"]


@pytest.mark.parametrize("output", ["table", "json"])
def test_names_and_commands_stay_text(saved, output):
    odd = saved.with_name(os.fsdecode(b"[bold] $x \xff"))
    write_checkpoint(odd, processes=(process(7, "train \x1b[2J[/red]"),))
    status, text, _ = run("inspect", odd, "-o", output)
    assert status == 0 and "[bold] $x" in text and "[/red]" in text and "\x1b" not in text


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (["save", "train", "x"], "valid integer"),
        (["save", "0", "x"], "Invalid value for 'PID'"),
        (["save", "4194304", "x"], "there is no process 4194304"),
        (["save", "4194304", ""], "the path is empty"),
        (["save", "4194304", "x", "--timeout", "0"], "Invalid value for '--timeout'"),
        (["restore", "missing"], "missing: No such file or directory"),
        (["restore", "saved", "--criu", "missing"], "--criu: missing is not a program"),
        (["restore", "saved", "--gpu", "GPU-1"], "is not OLD=NEW"),
        (["restore", "saved", "--gpu", "a=b", "--gpu", "a=c"], "names a twice"),
        (["inspect", "saved", "--gpu", "a=GPU-1"], "the job did not use a"),
        (["inspect", "saved/manifest.json"], "is not a directory"),
    ],
)
def test_bad_input_exits_2_with_its_cause(saved, monkeypatch, arguments, reason):
    monkeypatch.chdir(saved.parent)
    status, output, errors = run(*arguments)
    assert (status, output) == (2, "") and reason in errors
    assert list(saved.parent.iterdir()) == [saved]


@pytest.mark.parametrize("command", ["restore", "inspect"])
def test_a_checkpoint_that_others_may_write_exits_1(saved, command):
    saved.chmod(0o777)
    status, output, errors = run(command, saved)
    assert (status, output) == (1, "") and "writable by other users" in errors


def test_a_restore_loads_neither_the_fakes_nor_a_vendors_library(tmp_path):
    script = (
        "import atexit, sys; from gpuplane.cli.main import main;"
        "atexit.register(lambda: print(*{name.partition('.')[0] for name in sys.modules})); main()"
    )
    command = sys.executable, "-c", script, "checkpoint", "restore", tmp_path
    loaded = set(subprocess.run(command, capture_output=True, text=True).stdout.split())
    assert "xxhash" in loaded and not loaded & {"fakes", "cuda", "pynvml", "grpc", "aiohttp"}
