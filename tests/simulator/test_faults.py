"""What each fault does, and what is measured of it."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from simulator.faults.director import Director
from simulator.faults.schedule import KEYS, schedule
from simulator.run import run_plan
from simulator.scenario import catalog
from simulator.scenario.document import Document
from simulator.scenario.fault_format import FaultKind
from simulator.scenario.plan import make_plan
from simulator.scenario.source import ScenarioError
from simulator.world import direct

FLEET = """
settings: {leaseSeconds: 60}
fleet: [{model: H100-80GB, nodes: 2, gpusPerNode: 2}]
pools:
  - {name: cards, namespace: a, gpus: 2}
  - {name: mig, gpus: 2, resource: {unit: MIG, migProfile: 3g.40gb}}
"""
SHIPPED = [name for name in catalog.shipped() if name.startswith("fault-")]


@pytest.fixture
def suffer(run):
    def suffer(faults, workloads=""):
        report = run(f"{FLEET}workloads: [{workloads}]\nfaults: [{faults}]")
        assert report.violations == []
        return report

    return suffer


def shipped(name):
    return Document(catalog.locate(name))


@pytest.mark.parametrize("name", SHIPPED)
def test_a_shipped_scenario_strikes_and_meets_its_own_limits(name):
    report = run_plan(make_plan(shipped(name)))
    assert (report.violations, report.ok) == ([], True)
    assert report.expectations
    assert report.faults and all(fault.target != "nothing" for fault in report.faults)


def test_every_kind_has_a_scenario_and_is_in_the_mixed_one():
    assert {entry.kind for name in SHIPPED for entry in shipped(name).scenario.faults} == set(FaultKind)
    assert {entry.kind for entry in shipped("chaos").scenario.faults} == set(FaultKind) == set(KEYS)


def test_a_scenario_without_faults_of_the_control_plane_gets_no_wrapper_and_no_standby(plan_of):
    director = Director(plan_of(FLEET + "faults: [{kind: xid}]"))
    assert (director.wire, director.has_replicas) == (direct, False)


def test_a_critical_xid_ends_the_pod_and_its_gpu_waits_for_the_repair(suffer):
    report = suffer(
        "{kind: xid, at: 10, for: 100, node: node-00000, gpu: 1}",
        "{pool: cards, pods: 2}, {pool: cards, start: 20}",
    )
    assert (report.pods.failed, report.pods.running) == (1, 2)
    assert report.queue_wait.max == pytest.approx(90, abs=2)


def test_an_instances_xid_spares_the_other_instances(suffer):
    report = suffer("{kind: xid, at: 10, instance: true}", "{pool: mig, pods: 4}, {pool: mig, start: 20}")
    assert (report.pods.failed, report.pods.running, report.pods.pending) == (1, 3, 1)
    assert (report.assigned_devices, report.pools["mig"].total) == (4, 4)


def test_an_instances_xid_spares_the_others_under_an_agent_that_has_yet_to_lay_the_gpu_out(suffer):
    report = suffer(
        "{kind: kubeletRestart, for: 40, pool: mig}, {kind: agentCrash, at: 1, pool: mig},"
        "{kind: xid, at: 20, instance: true}",
        "{pool: mig, pods: 4, start: 60}",
    )
    assert (report.pods.running, report.pods.pending) == (3, 1)


def test_a_programs_xid_leaves_the_gpu_in_service(suffer):
    report = suffer("{kind: xid, at: 10, code: 31, pool: cards}", "{pool: cards, pods: 3}")
    assert (report.pods.failed, report.pods.running) == (1, 2)


def test_an_xid_that_no_agent_hears_is_reported_as_such(suffer):
    report = suffer("{kind: agentCrash, nodes: 2}, {kind: xid, at: 1}")
    assert "no agent was listening" in report.faults[1].detail


def test_a_node_that_is_lost_for_good_takes_its_gpus_and_pods_with_it(suffer):
    report = suffer("{kind: nodeLoss, at: 10, pool: cards}", "{pool: cards}")
    assert (report.nodes, report.devices, report.pools["cards"].total, report.pods.failed) == (1, 2, 0, 1)


def test_a_pod_ends_on_time_though_its_kubelet_is_away(suffer):
    report = suffer("{kind: kubeletRestart, at: 10, for: 100, nodes: 2}", "{pool: cards, duration: 30}")
    assert report.pods.succeeded == 1


@pytest.mark.parametrize("kind", ["nodeReboot", "kubeletRestart"])
def test_a_node_that_comes_back_takes_no_pod_on_its_old_allocatable(suffer, kind):
    report = suffer(f"{{kind: {kind}, for: 100, pool: cards}}", "{pool: cards, pods: 6, start: 60}")
    assert (report.pods.failed, report.pods.running) == (0, 2)


def test_a_fault_says_so_if_it_finds_less_to_strike_than_it_was_to(suffer):
    report = suffer(
        "{kind: agentCrash, nodes: 2, pool: mig}, {kind: reassign, at: 20, until: 90, count: 2, pool: cards}"
    )
    assert report.faults[0].detail == "1 of 2 such nodes were there to strike"
    assert [fault.target for fault in report.faults[1:]] == ["cards to mig", "nothing"]


def test_only_compaction_makes_dropped_watches_list_again(suffer):
    def relists(compact):
        report = suffer(f"{{kind: watchDrop, for: 5, compact: {compact}, components: [agent]}}")
        return {name: load.relists for name, load in report.api.items() if load.relists}

    assert relists("false") == {}
    assert list(relists("true").values()) == [6]


def test_a_fault_of_the_api_server_strikes_only_the_components_named(suffer):
    def wait(component):
        fault = f"{{kind: apiErrors, share: 1, for: 50, components: [{component}]}}"
        return suffer(fault, "{pool: cards, start: 10}").queue_wait.max

    assert wait("agent") < 1
    assert wait("scheduler") >= 40


def test_the_scheduler_says_why_a_pod_waits_though_its_first_note_was_refused(suffer):
    report = suffer(
        "{kind: apiErrors, at: 5, share: 1, components: [scheduler]}",
        "{pool: cards, units: 2, pods: 2, interval: 10}",
    )
    assert report.pending_pods == {"no node has 2 of gpu.deckhouse.io/cards free": 1}


def test_a_takeover_is_measured_and_so_follows_the_leases_length(run):
    def recovery(lease):
        report = run(FLEET.replace("60", str(lease)) + "faults: [{kind: leaderCrash, for: 1h}]")
        return report.faults[0].recovery_seconds

    assert 50 < recovery(60) < 75
    assert 200 < recovery(240) < 300


def test_a_cluster_whose_every_replica_is_kept_away_recovers_when_the_first_is_back(suffer):
    report = suffer("{kind: leaderCrash, for: 20m}, {kind: leaderCrash, at: 100, for: 1h}")
    assert 1100 < report.faults[1].recovery_seconds < 1250


def test_a_reassignment_that_admission_refuses_is_an_outcome(run):
    report = run(
        FLEET.replace("}]", "}, {model: T4, gpusPerNode: 1}]", 1)
        + "  - {name: old, gpus: 1}\nfaults: [{kind: reassign, pool: old, to: mig}]"
    )
    assert report.ok
    assert "1 refused" in report.faults[0].detail


def test_random_faults_fall_in_their_window_and_follow_the_seed(plan_of):
    plan = plan_of(
        FLEET
        + "faults: [{kind: xid, at: 1m, until: 2m, count: 5}, {kind: xid, at: 1m, until: 2m, perHour: 600}]"
    )

    @given(st.integers())
    @settings(max_examples=20, deadline=None, derandomize=True)
    def holds(seed):
        def times(seed):
            return [fault.at for fault in schedule(make_plan(plan.document, seed))]

        assert times(seed) == sorted(times(seed)) != times(seed + 1)
        assert len(times(seed)) >= 5 and all(60 <= at <= 120 for at in times(seed))

    holds()


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("kind: meteor", "kind: must be one of xid, gpuLost"),
        ("kind: leaderCrash, node: node-00000", "node: has no meaning for leaderCrash"),
        ("kind: xid, node: node-7", "its nodes are node-00000 to node-00001"),
        ("kind: xid, gpu: 2", "gpu: must be a slot from 0 to 1"),
        ("kind: xid, code: 31, for: 5", "leaves nothing to repair"),
        ("kind: xid, instance: true, pool: cards", "no pool that `pool` names has the unit MIG"),
        ("kind: xid, repair: reboot", "repair: needs `for`"),
        ("kind: xid, count: 2", "count: needs `until`"),
        ("kind: xid, at: 9, until: 9", "until: must be later than `at`"),
        ("kind: xid, until: 9, count: 2, perHour: 1", "perHour: cannot go with `count`"),
        ("kind: xid, until: 300d, perHour: 60", "more than the limit of 10,000 faults"),
        ("kind: agentCrash, nodes: 3", "nodes: the fleet has only 2"),
        ("kind: apiLatency, for: 0", "for: must be more than 0"),
        ("kind: apiLatency, latency: 1h", "at most 30 s"),
        ("kind: apiThrottling, retryAfter: 1.5", "must be whole seconds"),
        ("kind: watchDrop, components: []", "components: is empty"),
        ("kind: poolChurn, pool: card", "the nearest is 'cards'"),
        ("kind: reassign, pool: mig, to: mig", "needs a pool other than"),
    ],
)
def test_a_bad_fault_is_refused_with_its_place_and_cause(plan_of, fault, message):
    with pytest.raises(ScenarioError, match=r"scenario.yaml:7:\d+: faults\[0\]") as refusal:
        schedule(plan_of(f"{FLEET}faults: [{{{fault}}}]"))
    assert message in str(refusal.value)
