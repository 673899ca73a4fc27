"""`sim run --seeds`, in processes of its own, as it forks."""

import json
import os
import shlex
import signal
import subprocess
import sys

import psutil
import pytest

from simulator.scenario import catalog

SMALL = "settings: {leaseSeconds: 600}\nfleet: [{model: T4, gpusPerNode: 1}]\n"
# A bug under which chaos leaves violations whose text depends on the whole order of events.
BUG = """
from gpuplane.controllers.cache import Cache
members = Cache.members
Cache.members = lambda *a: type(members(*a))({k: n for k, n in members(*a).items() if not k[1]})
"""
MISHAPS = """
import os, signal, simulator.seeds
run_plan = simulator.seeds.run_plan
def run_badly(plan):
    if plan.seed == 2:
        os.kill(os.getpid(), signal.SIGKILL)
    while plan.seed >= 4:
        print("stuck", flush=True)
        signal.alarm(1 if plan.seed == 4 else 60)
        signal.pause()
    return 1 / 0 if plan.seed == 3 else run_plan(plan)
simulator.seeds.run_plan = run_badly
"""


def command(planted, *arguments):
    program = f"{planted}\nimport runpy\nrunpy.run_module('gpuplane', run_name='__main__')"
    return [sys.executable, "-c", program, *map(str, arguments)]


def gpuplane(planted, *arguments, **environment):
    return subprocess.run(
        command(planted, *arguments), capture_output=True, text=True, env=os.environ | environment
    )


def test_the_printed_command_replays_a_failure_exactly(write, tmp_path):
    scenario = write(catalog.locate("chaos").read_text() + "  writes: 1\n", "it's $chaos.yaml")
    saved = tmp_path / "search.json"
    done = gpuplane(
        BUG, "sim", "run", scenario, "--seeds", 2, "--seed", 7, "--json", saved, PYTHONHASHSEED="1"
    )
    search = json.loads(saved.read_text())
    assert done.returncode == 1 and "seeds run" in done.stderr
    assert [failure["seed"] for failure in search["failures"]] == [7, 8]
    failure = search["failures"][1]
    assert f"Replay: {failure['replay']}" in done.stdout and "expect.writes" in failure["missed"][0]

    _, *arguments = shlex.split(failure["replay"])
    replay = json.loads(gpuplane(BUG, *arguments, "-o", "json", PYTHONHASHSEED="2").stdout)
    assert (replay["digest"], replay["violations"]) == (failure["digest"], failure["violations"])


def test_a_fault_that_found_nothing_to_strike_is_not_counted(write):
    faults = "faults: [{kind: nodeLoss}, {kind: xid, at: 1}]"
    done = gpuplane("", "sim", "run", write(SMALL + faults), "--seeds", 2, "-o", "json")
    counts = {kind: summary["count"] for kind, summary in json.loads(done.stdout)["faults"].items()}
    assert counts == {"nodeLoss": 2, "xid": 0}


def test_a_seed_that_dies_crashes_or_never_ends_is_a_failure_and_the_rest_go_on(write, tmp_path):
    saved = tmp_path / "search.json"
    done = gpuplane(MISHAPS, "sim", "run", write(SMALL), "--seeds", 4, "--json", saved)
    search = json.loads(saved.read_text())
    killed, crashed, endless = (failure["violations"][0] for failure in search["failures"])
    assert (done.returncode, search["passed"]) == (1, 1)
    assert "signal 9" in killed and "ZeroDivisionError" in crashed and "had not ended" in endless


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_search_that_is_stopped_leaves_no_worker(write, number):
    arguments = command(MISHAPS, "sim", "run", write(SMALL), "--seeds", 9, "--seed", 5)
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as search:
        search.stdout.readline()
        workers = psutil.Process(search.pid).children()
        search.send_signal(number)
        assert search.wait() == 128 + number
    assert workers and not any(worker.is_running() for worker in workers)
