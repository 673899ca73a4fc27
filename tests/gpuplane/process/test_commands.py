"""`gpuplane controller` and `gpuplane webhook` up to their first request: flags, start-up and signals."""

import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import trustme
import typer
from typer.testing import CliRunner

from gpuplane.cli import controller, webhook
from gpuplane.process.options import Address, parse_address
from simulator.live.programs import Program, free_port
from testbed.waiting import eventually

pytestmark = pytest.mark.sockets

APPS = {"controller": controller.app, "webhook": webhook.app}
NEEDED = {"controller": [], "webhook": ["--listen", "127.0.0.1:0", "--cert-dir", "."]}
SELECTOR = "--approval-mode", "Selector", "--approval-selector"


@pytest.fixture(autouse=True)
def outside_any_cluster(monkeypatch):
    for name in [name for name in os.environ if name.startswith(("GPUPLANE_", "KUBE"))]:
        monkeypatch.delenv(name)


@pytest.fixture
def start(tmp_path):
    """In a folder with a certificate, and a kubeconfig whose server is a closed port."""
    leaf = trustme.CA().issue_cert("127.0.0.1")
    leaf.cert_chain_pems[0].write_to_path(tmp_path / "tls.crt")
    leaf.private_key_pem.write_to_path(tmp_path / "tls.key")
    started = []

    def start(command, *flags, user=None, **variables):
        config = {
            "current-context": "a",
            "contexts": [{"name": "a", "context": {"cluster": "a", "user": "a"}}],
            "clusters": [{"name": "a", "cluster": {"server": f"https://127.0.0.1:{free_port()}"}}],
            "users": [{"name": "a", "user": user}],
        }
        (tmp_path / "config").write_text(json.dumps(config))
        line = [sys.executable, "-m", "gpuplane", command, *NEEDED[command], *flags]
        environment = os.environ | {"GPUPLANE_KUBECONFIG": "config"} | variables
        started.append(Program(f"{command}-{len(started)}", line, folder=tmp_path, env=environment))
        return started[-1]

    yield start
    for program in started:
        program.kill()
        assert "Traceback" not in program.log.read_text()


def refusal(command, *flags, **variables):
    result = CliRunner().invoke(APPS[command], [*NEEDED[command], *flags], env=variables)
    assert result.exit_code == 2, result.exception
    return " ".join(result.output.replace("│", " ").split())


@pytest.mark.parametrize(
    ("command", "flags", "cause"),
    [
        ("controller", ["--namespace", "Not_One"], "is not a namespace"),
        ("controller", ["--approval-namespace", "a,b"], "is not a namespace"),
        ("controller", ["--taint-key", "a b"], "is not a taint key"),
        ("controller", ["--metrics-address", "8080"], "is not HOST:PORT"),
        ("controller", ["--log-level", "loud"], "'loud' is not one of"),
        ("controller", ["--concurrency", "0"], "--concurrency"),
        ("controller", ["--qps", "nan"], "--qps"),
        ("controller", ["--qps", "inf"], "--qps"),
        ("controller", ["--burst", "-1"], "--burst"),
        ("controller", ["--lease-seconds", "0"], "--lease-seconds"),
        ("controller", ["--lease-seconds", "15s"], "--lease-seconds"),
        ("controller", ["--approval-mode", "Selector"], "go together"),
        ("controller", ["--approval-selector", '{"matchLabels": {"a": "b"}}'], "go together"),
        ("controller", [*SELECTOR, "rack=a"], "give JSON such as"),
        ("controller", [*SELECTOR, '{"matchLabel": {}}'], "unknown field"),
        ("controller", [*SELECTOR, '{"matchLabels": {"a b": "c"}}'], "not a valid label key"),
        ("controller", ["--kubeconfig", "/nonexistent"], "/nonexistent: No such file"),
        ("controller", [], "this is not a Pod"),
        ("webhook", ["--listen", "127.0.0.1:65536"], "is not HOST:PORT"),
        ("webhook", ["--drain-seconds", "-1"], "--drain-seconds"),
        ("webhook", ["--certificate-secret", "namespace/name"], "is not a Secret's name"),
    ],
)
def test_a_bad_value_is_named(command, flags, cause):
    assert cause in refusal(command, *flags)


def test_a_variable_is_checked_like_its_flag_and_a_flag_wins():
    assert "'B' is not a namespace" in refusal("controller", GPUPLANE_APPROVAL_NAMESPACE="a B")
    assert "not a Pod" in refusal(
        "controller", "--qps", "5", GPUPLANE_QPS="many", GPUPLANE_METRICS_ADDRESS=""
    )


@pytest.mark.parametrize("command", APPS)
def test_each_flag_has_its_variable_and_is_documented(command):
    page = (Path(__file__).parents[3] / "docs" / "processes.md").read_text()
    for parameter in typer.main.get_command(APPS[command]).params:
        if "completion" not in (flag := parameter.opts[0]):
            assert parameter.envvar == "GPUPLANE_" + flag[2:].upper().replace("-", "_")
            assert f"`{flag}`" in page


@pytest.mark.parametrize(
    ("text", "address"),
    [(":80", Address(None, 80)), ("[::1]:0", Address("::1", 0)), ("localhost:1", Address("localhost", 1))],
)
def test_addresses(text, address):
    assert (parse_address(text), str(address)) == (address, text)


@pytest.mark.parametrize(("command", "flag"), [("controller", "--metrics-address"), ("webhook", "--listen")])
def test_a_busy_port_is_bad_input(start, command, flag):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        address = f"127.0.0.1:{busy.getsockname()[1]}"
        program = start(command, flag, address)
        assert program.process.wait(60) == 2
    last = json.loads(program.tail().splitlines()[-1])
    assert (last["level"], last["message"]) == (
        "error",
        f"cannot listen on {address}: Address already in use",
    )


@pytest.mark.parametrize(("key", "cause"), [(None, "tls.key: No such file"), ("other", "are not a PEM")])
def test_the_webhook_does_not_start_without_a_good_pair(start, tmp_path, key, cause):
    (tmp_path / "tls.key").unlink()
    if key:
        trustme.CA().private_key_pem.write_to_path(tmp_path / "tls.key")
    program = start("webhook", GPUPLANE_LOG_FORMAT="text", GPUPLANE_LOG_LEVEL="ERROR")
    assert program.process.wait(60) == 2
    (line,) = program.log.read_text().splitlines()
    assert " ERROR " in line and cause in line


def catches(pid, number):
    caught = Path(f"/proc/{pid}/status").read_text().partition("SigCgt:")[2].split()[0]
    return int(caught, 16) >> (number - 1) & 1


@pytest.mark.parametrize("command", APPS)
@pytest.mark.parametrize("moment", ["importing", "asking a plugin", "starts", "no answer from"])
async def test_sigterm_during_start_up_is_a_clean_stop(start, tmp_path, command, moment):
    """A container's first process gets only the signals that it catches."""
    # It ends with its parent, who holds the other end of its output.
    wait = "import select; open('asked', 'w'); p = select.poll(); p.register(1, 0); p.poll()"
    plugin = {"exec": {"apiVersion": "v1", "command": sys.executable, "args": ["-c", wait]}}
    program = start(command, user=plugin if moment == "asking a plugin" else {})
    reached = {
        "importing": lambda: catches(program.process.pid, signal.SIGTERM),
        "asking a plugin": (tmp_path / "asked").exists,
    }
    await eventually(reached.get(moment, lambda: moment in program.log.read_text()))
    program.process.terminate()
    assert program.process.wait(60) == 0


def test_a_process_whose_work_does_not_wind_up_is_ended(start, tmp_path):
    start("controller").kill()
    script = """
import asyncio, os, pathlib, signal
from gpuplane.process.options import LogFormat, LogLevel
from gpuplane.process.run import run_process

async def main(process):
    os.kill(os.getpid(), signal.SIGTERM)
    try:
        await asyncio.Event().wait()
    finally:
        await asyncio.Event().wait()

run_process(main, kubeconfig=pathlib.Path("config"), metrics_address=None, log_level=LogLevel.INFO,
            log_format=LogFormat.TEXT, stop_seconds=0.1)
"""
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, timeout=60
    )
    assert done.returncode == 1 and "did not wind up within 0.1 s" in done.stderr
