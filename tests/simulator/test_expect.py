"""A scenario's own limits."""

import pytest
from typer.testing import CliRunner

from simulator import cli
from simulator.expect import misses
from simulator.run import run_plan
from simulator.scenario.document import Document
from simulator.scenario.plan import make_plan
from simulator.scenario.source import ScenarioError

SCENARIO = """
settings: {leaseSeconds: 600}
fleet: [{model: T4, gpusPerNode: 2}]
pools: [{name: busy, gpus: 1}, {name: calm, gpus: 1}]
workloads: [{pool: busy, pods: 2, duration: 100}, {pool: calm}]
"""


@pytest.fixture
def sim(monkeypatch):
    # These are for a process that is about to end.
    monkeypatch.setattr(cli, "_stop_on_signals", lambda **_: None)
    monkeypatch.setattr(cli.signal, "signal", lambda *_: None)
    monkeypatch.setattr(cli.gc, "set_threshold", lambda *_: None)
    monkeypatch.setattr(cli.gc, "freeze", lambda: None)
    return lambda *arguments: CliRunner().invoke(cli.app, list(map(str, arguments)))


def test_each_limit_is_held_to_its_own_figure(run):
    report = run(
        SCENARIO
        + """
faults: [{kind: kubeletRestart, at: 10}]
expect:
  converge: 1
  recovery: 0.5
  queueWait: {p50: 1, max: 1m}
  pools: {"*": {queueWait: {p95: 1m}}}
  writes: 3
  pods: {pending: 0, failed: 0, denied: 0}
"""
    )
    missed = ["converge", "recovery", "queueWait.max", "pools.busy.queueWait.p95", "writes"]
    assert [result.name for result in report.expectations if not result.met] == missed
    assert len(report.expectations) == 10
    assert (report.ok, report.violations) == (False, [])
    assert f"expect.writes: {report.control_plane_writes}, where the limit is 3" in misses(report)


@pytest.mark.parametrize(
    ("faults", "expect", "missed"),
    [
        ("{kind: nodeLoss, at: 10}", "queueWait: {p50: 1d, max: 1d}", "queueWait.max"),
        ("{kind: poolChurn, pool: calm, for: 9}", "pools: {'*': {queueWait: {max: 1d}}}", "pools.calm"),
        ("{kind: xid, gpu: 1, pool: busy}", "recovery: 1d", "recovery"),
    ],
)
def test_a_limit_on_what_never_came_about_is_missed(run, faults, expect, missed):
    scenario = SCENARIO.replace("{pool: calm}", "{pool: calm, start: 5}")
    (miss,) = misses(run(f"{scenario}faults: [{faults}]\nexpect: {{{expect}}}"))
    assert miss.startswith(f"expect.{missed}") and ": never," in miss


@pytest.mark.parametrize("pool", ["gpus: 0", "gpus: 1, resource: {unit: MIG, migProfile: 3g.40gb}"])
def test_a_cluster_whose_gpus_join_no_pool_has_not_converged(run, pool):
    report = run(f"fleet: [{{model: T4}}]\npools: [{{name: one, {pool}}}]\nexpect: {{converge: 1h}}")
    assert list(misses(report)) == ["expect.converge: never, where the limit is 3,600 s"]


def test_a_seed_that_draws_no_fault_and_a_pool_that_nobody_asks_for_are_no_miss(run):
    report = run(
        SCENARIO.replace(", {pool: calm}", "")
        + "faults: [{kind: xid, until: 1, perHour: 0.001}]\n"
        + "expect: {recovery: 1, pools: {'*': {queueWait: {max: 1h}}}}"
    )
    assert report.ok
    assert [result.name for result in report.expectations] == ["recovery", "pools.busy.queueWait.max"]


def test_a_miss_exits_1_and_is_named(sim, write):
    assert sim("run", write(SCENARIO + "expect: {queueWait: {max: 2m}}")).exit_code == 0
    done = sim("run", write(SCENARIO + "expect: {queueWait: {max: 1m}}"))
    assert done.exit_code == 1 and "queueWait.max: 100" in done.stdout


def test_a_real_clusters_report_is_held_to_the_limits_too(sim, write, monkeypatch):
    unjudged = run_plan(make_plan(Document(write(SCENARIO))))
    monkeypatch.setattr("simulator.live.commands.run_on_cluster", lambda *_: unjudged)
    done = sim("run", write(SCENARIO + "expect: {writes: 1}"), "--kubeconfig", write("", "kubeconfig"))
    assert done.exit_code == 1 and "writes: " in done.stdout


@pytest.mark.parametrize(
    ("expect", "message"),
    [
        ("recovery: 5", "expect.recovery: the scenario has no `faults`"),
        ("pools: {bussy: {queueWait: {max: 1}}}", "the nearest is 'busy'"),
        ("queueWait: {p96: 1}", "the nearest valid key is"),
        ("queueWait: {p95: 1}", "the scenario has no Pods"),
        ("pools: {calm: {}}", "expect.pools.calm: sets no limit"),
        ("pools: {calm: {queueWait: {max: 1}}}", "no Pod of the scenario asks for it"),
    ],
)
def test_a_limit_that_could_never_be_missed_is_refused(run, expect, message):
    with pytest.raises(ScenarioError, match=message):
        run(f"{SCENARIO.partition('workloads')[0]}expect: {{{expect}}}")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--seed-timeout", "5"], "it needs --seeds"),
        (["--seeds", "2", "--html", "page.html"], "a page shows one run"),
        (["--seeds", "2", "--kubeconfig", "nowhere"], "virtual time only"),
        (["--kubeconfig", "nowhere"], "faults: "),
    ],
)
def test_a_flag_that_would_be_ignored_is_refused(sim, flags, message):
    done = sim("run", "fault-xid", *flags)
    assert done.exit_code == 2 and message in done.stderr
