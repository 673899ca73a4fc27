"""The figures and curves that a run records, against scenarios whose outcome can be worked out by hand."""

import json
from pathlib import Path

import msgspec
import pytest
from rich.console import Console

from gpuplane.api.core import POD
from simulator.display import print_summary
from simulator.recording.queueing import Stay, Stays, queue_wait
from simulator.report import ExpectationResult, FaultResult, QueueWait
from simulator.run import run_plan
from simulator.scenario.document import Document
from simulator.scenario.plan import make_plan

# Two cards serve four jobs of 100 s in two rounds. The second Pod of `stuck` never gets its card.
QUEUES = """
fleet: [{model: L4, nodes: 2, gpusPerNode: 3}]
pools:
  - {name: rounds, gpus: 2}
  - {name: stuck, gpus: 1}
  - {name: sliced, gpus: 1, resource: {unit: Card, slicesPerUnit: 4}}
  - {name: unused, gpus: 1}
workloads:
  - {pool: rounds, pods: 4, duration: 100}
  - {pool: stuck, pods: 2}
  - {pool: stuck, units: 5}
  - {pool: sliced, pods: 2, start: 50, duration: 100}
"""
FAULTS = """
fleet: [{model: L4, nodes: 2, gpusPerNode: 2}]
pools: [{name: a, gpus: 4}]
workloads: [{pool: a, pods: 4}, {pool: a, start: 70}]
faults:
  - {kind: xid, at: 10, for: 40, node: node-00000, gpu: 1}
  - {kind: webhookOutage, at: 60, for: 30}
  - {kind: nodeLoss, at: 150, node: node-00001}
  - {kind: watchDrop, at: 160, for: 5, compact: true}
"""


@pytest.fixture(scope="module")
def report(recorded):
    return recorded(QUEUES)


def about(seconds):
    return pytest.approx(seconds, abs=0.5)


def test_a_wait_runs_from_submission_to_start(report):
    wait = report.pools["rounds"].queue_wait
    assert (wait.pods, wait.waiting, wait.p50, wait.p95, wait.max) == (4, 0, about(0), about(100), about(100))
    assert report.pools["sliced"].queue_wait.max == about(0)
    assert report.pools["unused"].queue_wait == QueueWait()


def test_a_pod_that_never_starts_waits_to_the_end_and_a_denied_one_not_at_all(report):
    wait = report.pools["stuck"].queue_wait
    assert (wait.pods, wait.waiting) == (2, 1)
    assert wait.max == about(report.virtual_seconds - report.history.workload[0])
    assert (report.queue_wait.pods, report.queue_wait.waiting, report.queue_wait.max) == (8, 1, wait.max)


def test_a_figure_that_falls_on_a_pod_that_never_starts_is_never(report):
    wait = report.pools["stuck"].queue_wait
    assert (wait.figure("p50"), wait.figure("p95"), wait.never) == (about(0), None, ("p95", "p99", "max"))
    assert report.pools["rounds"].queue_wait.figure("max") == about(100)


def test_a_pod_that_still_waits_ranks_last_however_late_it_came():
    stays = [Stay("", {}, 0, started=at) for at in (1, 500)] + [Stay("", {}, 990)]
    assert queue_wait(stays, 1000) == QueueWait(3, 1, 500, 500, 500, 500, ("p95", "p99", "max"))


def test_a_pool_that_is_full_until_its_last_pod_ends_is_fully_used(run):
    report = run("fleet: [{model: L4}]\npools: [{name: a, gpus: 1}]\nworkloads: [{pool: a, duration: 20}]")
    assert report.pools["a"].utilisation == pytest.approx(1, abs=0.005)


def test_utilisation_is_held_over_available_unit_seconds_without_the_closing_idle_time(report):
    began, ended = report.history.workload
    length = ended - began
    assert 200 < length < 240
    shares = {name: pool.utilisation for name, pool in report.pools.items()}
    expected = {"rounds": 200 / length, "stuck": 1, "sliced": 50 / length, "unused": 0}
    assert shares == pytest.approx(expected, abs=0.005)


def test_a_gpu_is_in_use_once_however_many_pods_share_it(report):
    fleet = report.history.fleet
    began, ended = report.history.workload
    busy = {fleet.pools[pool]: percent for pool, percent in zip(fleet.pool, fleet.busy_percent, strict=True)}
    assert report.peak_gpus_in_use == 4
    assert (busy["stuck"], busy["unused"], busy[""]) == (100, 0, 0)
    assert busy["sliced"] == pytest.approx(100 * 100 / (ended - began), abs=1)
    assert [fleet.states[state] for state in fleet.state] == ["Assigned"] * 5 + ["Ready"]


def test_the_curves_end_where_the_report_does(report):
    history = report.history
    assert history.gpus["discovered"].values[-1] == 6 and history.gpus["assigned"].values[-1] == 5
    assert history.gpus["assigned"].times[-1] == pytest.approx(report.converged_seconds, abs=2)
    assert history.queue.values[-1] == report.pods.pending == 1
    rounds = history.pools["rounds"]
    assert (rounds.total.values[-1], max(rounds.used.values), rounds.used.values[-1]) == (2, 2, 0)


def test_load_is_put_down_to_its_component_and_the_observer_to_none(report):
    api = report.api
    assert list(api) == ["controller", "agents", "webhook", "kubelets", "scheduler", "people"]
    assert api["controller"].writes + api["agents"].writes == report.control_plane_writes
    assert api["webhook"].writes == 0 < api["webhook"].deliveries
    assert api["people"].watches == api["people"].deliveries == 0


@pytest.mark.parametrize("what", ["writes", "deliveries"])
def test_the_rates_add_up_to_the_totals(report, what):
    for component, curves in report.history.api.items():
        times, rates = [*curves[what].times, report.virtual_seconds], curves[what].values
        area = sum(rate * (times[n + 1] - times[n]) for n, rate in enumerate(rates))
        assert area == pytest.approx(getattr(report.api[component], what), rel=0.01)


def test_faults_show_as_faulted_time_lost_use_failed_pods_and_retried_waits(recorded):
    report = recorded(FAULTS)
    fleet, gpus = report.history.fleet, report.history.gpus
    assert fleet.faulted_seconds == {1: pytest.approx(40, abs=3)} and gpus["faulted"].values == [1, 0]
    assert [fleet.states[state] for state in fleet.state] == ["Assigned", "Assigned", "Missing", "Missing"]
    assert (report.peak_gpus_in_use, gpus["busy"].values[-1]) == (4, report.pods.running)
    assert report.failed_pods == {"NodeLost: its node no longer exists": 2, "Error: XID 48": 1}
    assert 20 <= report.queue_wait.max < 60


def test_the_scenario_of_the_picture_in_the_docs_is_valid():
    assert make_plan(Document(Path(__file__).parents[2] / "docs/rough-afternoon.yaml")).pods


def test_the_json_is_the_same_with_and_without_history(plan_of):
    def public(history):
        result = json.loads(run_plan(plan_of(FAULTS), history=history).to_json())
        return result | {"wallSeconds": 0}

    assert public(True) == public(False)


def pod(uid, phase="Pending"):
    container = {"resources": {"limits": {"gpu.deckhouse.io/a": "1"}}}
    body = {"metadata": {"uid": uid}, "spec": {"containers": [container]}, "status": {"phase": phase}}
    return POD.decode(json.dumps(POD.manifest("job", namespace="team", **body)))


def test_the_first_try_counts_for_the_first_pod_of_a_name_and_deletion_ends_a_wait():
    stays = Stays()
    stays.note(None, pod("1"), 60)
    stays.note(pod("1"), pod("2"), 100)
    stays.note(pod("2"), pod("2", "Running"), 105)
    stays.backdate({"team/job": 10})
    assert queue_wait(stays.all, 999) == QueueWait(pods=2, waiting=0, p50=5, p95=90, p99=90, max=90)


def test_the_summary_shows_waits_faults_and_misses_and_no_control_characters(report):
    shown = msgspec.structs.replace(
        report,
        scenario="[red]\x1b[2J",
        faults=[
            FaultResult("xid", "node-1", 70, 100, 4.5),
            FaultResult("nodeLoss", "node-2", 90, None, None),
        ],
    )
    shown.set_expectations([ExpectationResult("queueWait.p95", 100, 100.004, False, "seconds")])
    console = Console(width=120, force_terminal=False)
    with console.capture() as captured:
        print_summary(shown, console)
    text = captured.get()
    assert not shown.ok and "FAILED: no violations; expectations missed: 1 of 1" in text
    assert "queueWait.p95: 100.004 s, with a limit of 100 s" in text and "never; 1 still waiting" in text
    assert text.index("stuck") < text.index("rounds")
    assert text.index("node-2, at 0:01:30: never recovered") < text.index("for 30 s: recovered in 4.5 s")
    assert "[red]" in text and "\x1b" not in text
