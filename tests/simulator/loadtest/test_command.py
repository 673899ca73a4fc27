"""The command and the locustfile, as processes on loopback."""

import json
import signal
import subprocess
import sys
import urllib.request
from contextlib import ExitStack, suppress

import msgspec
import psutil
import pytest
import trustme
from typer.testing import CliRunner

from gpuplane.operate.errors import Refused
from simulator.live.programs import Program, free_port
from simulator.loadtest import cli, running, staging
from simulator.loadtest.cases import read_suite
from simulator.loadtest.tally import Load
from testbed.waiting import eventually

pytestmark = pytest.mark.sockets

LOADTEST = [sys.executable, "-m", "gpuplane", "loadtest", "--pools", "10"]
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def test_one_command_checks_every_verdict_and_keeps_to_its_rate(tmp_path):
    flags = "--rate", "100", "--duration", "1s", "--taint-key", "a/b", "--json", tmp_path / "r"
    done = subprocess.run([*LOADTEST, *flags], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    result = json.loads((tmp_path / "r").read_text())
    overall = result["overall"]
    assert 0 < overall["reviews"] == sum(result["rules"].values()) <= 100 * result["seconds"] + 2
    assert 0 < overall["p50Ms"] <= overall["p95Ms"] <= overall["p99Ms"]
    assert "p99 ms" in done.stdout and "every verdict is right" in done.stdout


async def test_ctrl_c_leaves_no_process(tmp_path):
    program = Program("loadtest", [*LOADTEST, "--duration", "1m"], folder=tmp_path)
    try:
        parent = psutil.Process(program.process.pid)
        children = await eventually(lambda: len(found := parent.children()) == 2 and found)
        # A child shows before the call that starts it has returned. With a socket each, the load is on.
        await eventually(lambda: all(child.net_connections() for child in children))
        program.process.send_signal(signal.SIGINT)
        await eventually(lambda: program.process.poll() is not None)
        assert program.process.returncode == 130 and not any(child.is_running() for child in children)
        assert "Traceback" not in program.tail()
    finally:
        program.kill()


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("--kubeconfig k", "goes with --url"),
        ("--url https://127.0.0.1:1 --kubeconfig k --pools 10", "does not go with --url"),
        ("--url http://127.0.0.1:1 --kubeconfig k", "is not https://"),
        ("--url https://127.0.0.1:1/validate/pod --kubeconfig k", "no path"),
        ("--url https://127.0.0.1:1 --kubeconfig k --ca-file absent", "No such file"),
        ("--export d --rate 5", "does not go with --export"),
        ("--rate nan", "not a number"),
        ("--json absent/r", "cannot be written"),
    ],
)
def test_bad_input_names_its_cause(flags, said):
    result = CliRunner().invoke(cli.app, flags.split())
    assert result.exit_code == 2 and said in result.output


def test_no_deployed_command_imports_locust():
    modules = "gpuplane.admission.server, gpuplane.cli.webhook, gpuplane.cli.controller, agent.cli"
    check = f"import sys, simulator.loadtest.cli, {modules}; sys.exit('gevent' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    command = [*LOADTEST, "--export", tmp_path_factory.mktemp("export"), "-o", "json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            yield (
                json.loads(b"".join(iter(process.stdout.readline, b"}\n")) + b"}")
                if process.stdout.peek()
                else None
            )
        finally:
            process.terminate()


async def test_the_web_ui_drives_a_worker_that_gets_its_cases_from_the_master(exported, tmp_path):
    web, port = free_port(), str(free_port())
    locust = [sys.executable, "-m", "locust", "-f", exported["locustfile"]]
    master = (
        "--master",
        "--master-bind-host",
        "127.0.0.1",
        "--master-bind-port",
        port,
        "--cases",
        exported["cases"],
    )

    def ask(path, form=None):
        with suppress(OSError), DIRECT.open(f"http://127.0.0.1:{web}{path}", form, timeout=20) as response:
            return json.load(response)
        return {}

    with ExitStack() as stack:
        for name, flags in {
            "master": (*master, "--web-host", "127.0.0.1", "--web-port", str(web)),
            "worker": ("--worker", "--master-host", "127.0.0.1", "--master-port", port),
        }.items():
            stack.callback(Program(name, [*locust, *flags], folder=tmp_path).kill)
        await eventually(lambda: ask("/worker-count").get("worker_count"))
        assert ask("/swarm", b"user_count=2&spawn_rate=2&rate=50")["host"] == exported["url"]
        await eventually(lambda: ask("/stats/requests")["stats"][-1]["num_requests"] >= 20)
        assert ask("/stats/requests")["errors"] == []


@pytest.mark.parametrize("broken", ["verdicts", "authority"])
def test_wrong_verdicts_and_errors_are_counted_apart(exported, tmp_path, broken):
    suite = read_suite(tmp_path / exported["cases"])
    suite.cases = [case for case in suite.cases if case.rule == "good Pod"][:1]
    if broken == "verdicts":
        suite.cases[0].expected.denial = ("no",)
    else:
        suite.target = msgspec.structs.replace(suite.target, authority=trustme.CA().cert_pem.bytes().decode())
    tally = running.send(suite, Load("c", "t", 1, 5, 1, None), folder=tmp_path, server=None)
    [problem], overall = tally.problems, tally.overall()
    if broken == "verdicts":
        assert overall.wrong == problem.count > overall.errors == 0 and "should be denied" in problem.example
    else:
        assert (
            overall.errors == problem.count > overall.verdicts == 0
            and "CERTIFICATE_VERIFY" in problem.example
        )


def test_a_certificate_for_another_name_is_refused(exported, tmp_path):
    target = read_suite(tmp_path / exported["cases"]).target
    endpoint, known = staging.parse_url(target.url), staging.Registration(target.authority)
    assert staging.verified_target(endpoint, known, authority="", server_name="") == target
    with pytest.raises(Refused, match="is not for other"):
        staging.verified_target(endpoint, known, authority="", server_name="other")
