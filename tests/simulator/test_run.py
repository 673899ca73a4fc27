import pytest

from simulator.scenario import catalog

EXAMPLE = """
seed: 1
fleet:
  - {model: H100-80GB, nodes: 4, gpusPerNode: 8}
pools:
  - {name: train, namespace: team-a, gpus: 16}
  - {name: infer, gpus: 2, resource: {unit: MIG, migProfile: 1g.10gb, slicesPerUnit: 2}}
  - {count: 7, gpus: 2}
workloads:
  - {pool: train, pods: 5, units: 2}
  - {trace: jobs.csv}
"""
JOBS = "name,pool,units,start,duration\na,infer,20,0,60\nb,infer,20,10,60\nc,train,17,0,5\nd,train,8,100,\n"


def test_the_report_gives_what_happened(run, write):
    write(JOBS, "jobs.csv")
    report = run(EXAMPLE)
    assert (report.ok, report.nodes, report.devices, report.assigned_devices, report.namespaces) == (
        True,
        4,
        32,
        32,
        8,
    )
    figures = {name: (p.total, p.used, p.available, p.peak_used) for name, p in report.pools.items()}
    assert (figures.pop("train"), figures.pop("infer")) == ((16, 10, 6, 10), (28, 0, 28, 20))
    assert list(figures.values()) == [(2, 0, 2, 0)] * 7
    pods = report.pods
    assert (pods.created, pods.running, pods.pending, pods.succeeded, pods.failed, pods.denied) == (
        8,
        5,
        1,
        2,
        0,
        1,
    )
    assert report.pending_pods == {"no node has 8 of gpu.deckhouse.io/train free": 1}
    assert report.control_plane_writes == sum(report.writes.by_resource.values())


def test_gpus_that_a_rule_keeps_out_are_outcomes(run):
    report = run("""
fleet: [{model: T4, nodes: 2, gpusPerNode: 4}]
pools:
  - {name: mig, gpus: 1, resource: {unit: MIG, migProfile: 1g.10gb}}
  - {name: few, gpus: 3, resource: {unit: Card, maxDevicesPerNode: 1}}
  - {name: plugin, gpus: 2}
  - {name: hami, gpus: 2, backend: HAMi}
workloads: [{pool: hami}]
""")
    assert (report.ok, report.assigned_devices, report.pods.pending) == (True, 3, 1)
    assert {cause.partition(":")[0]: n for cause, n in report.held_back.items()} == {
        "MaxDevicesPerNode": 2,
        "BackendConflict": 2,
    }
    assert list(report.denied_assignments.values()) == [1]


@pytest.mark.parametrize(
    "settings", ["{}", "{qps: 20, burst: 1, concurrency: 2}", "{qps: 5000, concurrency: 64}"]
)
@pytest.mark.parametrize("resource", ["{unit: Card}", "{unit: MIG, migProfile: 1g.10gb}"])
def test_writes_stay_within_their_budget(run, resource, settings):
    report = run(f"""
settings: {settings}
fleet: [{{model: H100-80GB, nodes: 25}}]
pools: [{{count: 2, gpus: 100, resource: {resource}}}]
""")
    assert (report.ok, report.assigned_devices) == (True, 200)
    assert (report.writes.most_per_device, report.writes.when_settled) == (4, 0)
    assert report.writes.others_per_node <= 8


def test_the_rate_limit_sets_the_time_to_converge(run):
    scenario = (
        "settings: {{qps: {}, burst: 1}}\nfleet: [{{model: L4, nodes: 10}}]\npools: [{{name: p, gpus: 80}}]"
    )
    slow, fast = (run(scenario.format(qps)) for qps in (2, 200))
    assert slow.ok and fast.ok
    assert slow.converged_seconds > 4 * 80 / 2 > fast.converged_seconds


@pytest.mark.parametrize(("name", "assigned"), [("demo", 2812), ("auto-assign", 80)])
def test_the_small_shipped_scenarios_pass(run, name, assigned):
    report = run(catalog.shipped()[name].read_text())
    assert (report.violations, report.assigned_devices, report.pods.failed) == ([], assigned, 0)


@pytest.mark.parametrize(("name", "scale"), [("scale-10k", 1), ("scale-100k", 10)])
def test_the_scale_scenarios_have_their_stated_size(plan_of, name, scale):
    plan = plan_of(catalog.shipped()[name].read_text())
    assert [len(part) for part in (plan.namespaces, plan.pools, plan.nodes, plan.pods)] == [
        n * scale for n in (100, 100, 1250, 2000)
    ]
    assert {len(pool.slots) for pool in plan.pools} == {100}


def test_a_node_takes_110_pods_and_the_report_says_so(run):
    report = run("""
fleet: [{model: L4, gpusPerNode: 2}]
pools: [{name: p, gpus: 2, resource: {unit: Card, slicesPerUnit: 64}}]
workloads: [{pool: p, pods: 112}]
""")
    assert (report.ok, report.pods.running) == (True, 110)
    assert report.pending_pods == {
        "the nodes with free cluster.gpu.deckhouse.io/p are at their limit of Pods": 2
    }
