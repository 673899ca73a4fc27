"""Bad input to `gpuplane agent` and `gpuplane doctor`."""

import subprocess
import sys

import pytest
from typer.testing import CliRunner

from agent import cli as agent
from agent.doctor import cli as doctor


def refusal(app, arguments, **variables):
    result = CliRunner().invoke(app, arguments, env={"KUBERNETES_SERVICE_HOST": None, **variables})
    assert (result.exit_code, result.stdout) == (2, "")
    return " ".join(result.stderr.replace("│", " ").split())


@pytest.fixture(autouse=True)
def grpc_verbosity_is_put_back(monkeypatch):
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
        ("--driver-root", "opt", "'opt' is not an absolute path"),
    ],
)
def test_a_bad_flag_is_named_with_its_cause(app, kubelet_dir, flag, value, cause):
    told = refusal(app, [flag, value], GPUPLANE_NODE_NAME="n1", GPUPLANE_KUBELET_DIR=str(kubelet_dir))
    assert flag in told and cause in told


@pytest.mark.parametrize("name", ["", "Node", "a,b=c", "a..b", "x" * 254])
def test_the_agent_needs_a_nodes_name(name):
    assert "is not a Node's name" in refusal(agent.app, ["--node-name", name])


def test_driver_roots_in_a_variable_are_separated_by_spaces():
    assert "'opt' is not" in refusal(agent.app, ["--node-name", "n1"], GPUPLANE_DRIVER_ROOT="/a opt /b")


def test_help_and_a_simulation_load_no_grpc():
    code = "import sys, agent.cli, agent.doctor.cli, agent.run, agent.hardware.nvml; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert {"grpc", "prometheus_client"}.isdisjoint(loaded.split())
