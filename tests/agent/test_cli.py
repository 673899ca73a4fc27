"""The flags of `gpuplane agent` and `gpuplane doctor`."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from agent import cli as agent
from agent.doctor import cli as doctor
from agent.health.xids import APPLICATION_XIDS
from agent.settings import Settings
from gpuplane.process.options import Address


def refusal(app, arguments, **variables):
    result = CliRunner().invoke(app, arguments, env=variables)
    assert (result.exit_code, result.stdout) == (2, "")
    return " ".join(result.stderr.replace("│", " ").split())


@pytest.fixture(autouse=True)
def nothing_starts(monkeypatch):
    monkeypatch.setattr(os, "execv", lambda _, command: print(command[-1]))
    monkeypatch.setenv("GRPC_VERBOSITY", "NONE")


@pytest.mark.parametrize("app", [agent.app, doctor.app], ids=["agent", "doctor"])
@pytest.mark.parametrize(
    ("flag", "value", "cause"),
    [
        ("--hardware", "rocm", "'rocm' is no hardware back end; there are fake, nvml"),
        ("--hardware", "nvml:2", "nvml takes no arguments"),
        ("--hardware", "fake", "write fake:MODEL:COUNT"),
        ("--hardware", "fake:[red]:1", "'[red]' is no GPU model"),
        ("--hardware", "fake:T4", "no count of GPUs"),
        ("--hardware", "fake:T4:0", "with 1 to 64"),
        ("--hardware", "fake:T4:65", "with 1 to 64"),
        ("--kubelet-dir", "/" + "x" * 69, "at most 105 bytes, which leaves 69"),
        ("--host-root", "/no/such/root", "does not exist"),
        ("--injection", "dra", "'dra' is not one of"),
        ("--cdi-dir", __file__, "is a file"),
        ("--hami-library", "libvgpu.so", "is not a plain, absolute path"),
        ("--hami-dir", "/", "is not a plain, absolute path"),
        ("--hami-dir", "/caf\udce9", "is not a plain, absolute path"),
        ("--driver-root", "opt", "'opt' is not an absolute path"),
    ],
)
def test_a_bad_flag_is_named_with_its_cause(app, kubelet_dir, flag, value, cause):
    told = refusal(app, [flag, value], GPUPLANE_NODE_NAME="n1", GPUPLANE_KUBELET_DIR=str(kubelet_dir))
    assert flag in told and cause in told


@pytest.mark.parametrize("name", ["", "Node", "a,b=c", "a..b", "x" * 254])
def test_the_agent_needs_a_nodes_name(name):
    assert "is not a Node's name" in refusal(agent.app, ["--node-name", name])


def test_flags_win_over_variables_and_both_reach_the_agent():
    flags = ["--node-name", "n1", "--kubelet-dir", "/caf\udce9", "--metrics-address", "[::1]:80"]
    variables = {
        "GPUPLANE_NODE_NAME": "other",
        "GPUPLANE_DRIVER_ROOT": "/a /b",
        "GPUPLANE_LOG_FORMAT": "text",
    }
    settings = Settings.decode(CliRunner().invoke(agent.app, flags, env=variables).stdout)
    assert settings.site == ("n1", Path("/"), (Path("/a"), Path("/b")))
    assert (settings.kubelet_dir, settings.metrics_address) == (Path("/caf\udce9"), Address("::1", 80))
    assert (settings.hardware, settings.log_format) == ("nvml", "text")


def settings_from(*flags, **variables):
    return Settings.decode(CliRunner().invoke(agent.app, ["--node-name", "n1", *flags], env=variables).stdout)


def test_there_is_no_hami_library_unless_one_is_named():
    assert settings_from(GPUPLANE_HAMI_LIBRARY="").hami_library is None
    settings = settings_from(GPUPLANE_HAMI_LIBRARY="/opt/libvgpu.so")
    assert (settings.hami_library, settings.hami_dir) == (
        Path("/opt/libvgpu.so"),
        Path("/var/lib/gpuplane/hami"),
    )


def test_injection_is_by_environment_unless_set():
    assert settings_from().injection == "env"
    chosen = settings_from("--cdi-dir", "specs", GPUPLANE_INJECTION="CDI")
    assert (chosen.injection, chosen.cdi_dir) == ("cdi", Path.cwd() / "specs")


@pytest.mark.parametrize(
    ("text", "xids"), [("31,13", (13, 31)), (" 13, 31;13 109,\r\n", (13, 31, 109)), ("", ()), ("None", ())]
)
def test_application_xids_replace_the_default_and_may_be_empty(text, xids):
    assert settings_from().application_xids == APPLICATION_XIDS
    assert settings_from("--application-xids", text).application_xids == xids
    assert settings_from(GPUPLANE_APPLICATION_XIDS=text).application_xids == xids


@pytest.mark.parametrize("text", ["13,x", "-1", "0", "13-31", "none,13", "[red]", "9" * 5000])
def test_what_is_no_xid_is_refused(text):
    told = refusal(agent.app, ["--node-name", "n1", f"--application-xids={text}"])
    assert "--application-xids" in told and "is no XID" in told


def test_bad_credentials_end_it_with_one_line(kubelet_dir):
    absent = kubelet_dir / "absent"
    flags = (
        "--node-name",
        "n1",
        "--hardware",
        "fake:T4:1",
        "--kubelet-dir",
        kubelet_dir,
        "--kubeconfig",
        absent,
    )
    command = [Path(sys.executable).with_name("gpuplane"), "agent", *flags]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr) == (
        2,
        f"error: the kubeconfig {absent}: No such file or directory\n",
    )


def test_help_and_a_simulation_load_no_grpc():
    code = "import sys, agent.cli, agent.doctor.cli, agent.run, agent.hardware.nvml; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert {"grpc", "prometheus_client"}.isdisjoint(loaded.split())
