import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from simulator.scenario.source import ScenarioError

FLEET = "fleet:\n  - {model: L4, nodes: 2, gpusPerNode: 4}\n"
POOL = FLEET + "pools:\n  - {name: p, gpus: 2}\n"
TRACED = POOL + "workloads:\n  - {trace: jobs.csv}\n"
JOBS = "name,pool,units,start,duration\nfirst job,p,2,0,1.5\nb,p,1,90,\n"


def contents(plan):
    return plan.nodes, plan.pools, plan.pods


def test_gpus_are_handed_out_in_fleet_order_or_by_model(plan_of):
    plan = plan_of("""
fleet: [{model: T4, gpusPerNode: 2}, {model: a30, gpusPerNode: 2}, {model: T4, gpusPerNode: 2}]
pools: [{name: a, gpus: 1, model: A30}, {name: b, gpus: 4}]
""")
    assert [[(int(node[-1]), slot) for node, slot in pool.slots] for pool in plan.pools] == [
        [(1, 0)],
        [(0, 0), (0, 1), (1, 1), (2, 0)],
    ]


def test_tenant_names_follow_the_seed(plan_of):
    first, again, other = (plan_of(FLEET + "pools: [{count: 500}]", seed).namespaces for seed in (1, 1, 2))
    assert first == again != other and len(set(first)) == 500


def test_a_pattern_gives_each_matching_pool_its_pods(plan_of):
    plan = plan_of(
        FLEET + "pools: [{name: t, count: 2}, {name: other}]\n"
        "workloads: [{pool: 't-*', pods: 2, start: 1m, interval: 5}]"
    )
    assert [(pod.start, pod.pool) for pod in plan.pods] == [
        (at, p.ref) for at in (60, 65) for p in plan.pools[:2]
    ]


def test_the_type_decides_how_a_value_is_read(plan_of):
    plan = plan_of("""
fleet: [&base {model: L4, nodes: "2", labels: {on: no, v: 1.10}}, {<<: *base, nodes: 1}]
pools: [{name: 007, resource: {unit: card}, deviceSelector: {include: {pciDevices: [2330]}}}]
workloads:
""")
    assert len(plan.nodes) == 3 and plan.nodes[2].labels.items() >= {"on": "no", "v": "1.10"}.items()
    assert (plan.pools[0].ref.name, plan.pools[0].spec.device_selector.include.pci_devices) == (
        "007",
        ("2330",),
    )


@pytest.mark.parametrize(
    "saved",
    [
        POOL.encode("utf-8-sig"),
        POOL.encode("utf-16"),
        POOL.replace("\n", "\r\n"),
        POOL.replace("\n", "\r"),
        f"\n# Title\n---\n{POOL}\n---\n",
    ],
)
def test_a_scenario_as_people_save_it_gives_the_clean_result(plan_of, saved):
    assert contents(plan_of(saved)) == contents(plan_of(POOL))


BAD = [
    ("", "1:1: the file is empty"),
    ("- a", "1:1: must be a mapping"),
    ("seed: 1", "1:1: the key 'fleet' is required"),
    ("fleet: []", "1:8: fleet: needs at least one entry"),
    ("fleet: {model: L4}", "1:8: fleet: must be a list"),
    ("fleet:\n\t- a", "2:1: not valid YAML"),
    ("fleet: [{model: L4", "not valid YAML"),
    (b"seed: 1\n\xff", ":2: not UTF-8"),
    ("seed: 1\n\0", ":2: not text"),
    (FLEET + FLEET, "3:1: the key 'fleet' is given twice"),
    (FLEET + "---\n" + FLEET, "4:1: a second document"),
    (FLEET + "pols: []", "3:1: unknown key 'pols'; the nearest valid key is 'pools'"),
    (
        "fleet:\n  - {model: L4, gpuPerNode: 4}",
        "2:17: fleet[0]: unknown key 'gpuPerNode'; the nearest valid key is 'gpusPerNode'",
    ),
    ("fleet:\n  - {model: H100}", "2:13: fleet[0].model: unknown model 'H100'; the nearest is 'H100-80GB'"),
    ("fleet:\n  - {model: L4, nodes: 0}", "2:24: fleet[0].nodes: must be at least 1"),
    ("fleet:\n  - {model: L4, nodes: 1.5}", "fleet[0].nodes: must be a whole number"),
    ("fleet:\n  - {model: L4, nodes: [1]}", "fleet[0].nodes: must be a single value"),
    ("fleet:\n  - {model: L4, nodes: 50000, gpusPerNode: 64}", "fleet[0]: past the limit"),
    ("fleet:\n  - {model: L4, labels: {a b: c}}", "fleet[0].labels: 'a b' is not a valid label key"),
    (FLEET + "pools:\n  - name: p\n    gpus:", "5:5: pools[0].gpus: has no value"),
    (FLEET + "settings: {qps: .nan}", "settings.qps: must be a number"),
    (FLEET + "settings: {taintKey: a b}", "settings.taintKey: 'a b' is not allowed"),
    (FLEET + "settings: {deviceApproval: {mode: Selector}}", "go together"),
    (FLEET + "pools:\n  - {gpus: 1}", "4:5: pools[0]: needs a `name`"),
    (FLEET + "pools:\n  - {count: 3, gpus: 3}", "pools[0].gpus: needs 9 GPUs, but the fleet has 8 left"),
    (FLEET + "pools:\n  - {name: p, gpus: 1, model: T4}", "the fleet has 0 T4 left"),
    (FLEET + "pools:\n  - {count: 2, namespace: a}", "pools[0].namespace: cannot go with `count`"),
    (FLEET + "pools:\n  - {name: p, namespace: Team}", "pools[0].namespace: 'Team' is not a namespace"),
    (POOL + "  - {name: p, namespace: a}", "5:12: pools[1].name: 'p' is the name of pools[0] too"),
    (POOL + "  - {name: q, backend: MPS}", "must be one of DevicePlugin, DRA, HAMi"),
    (
        POOL + "workloads: [{pool: pp}]",
        "workloads[0].pool: the scenario has no pool 'pp'; the nearest is 'p'",
    ),
    (POOL + "workloads: [{pods: 1}]", "workloads[0]: needs a `pool`"),
    (POOL + "workloads: [{pool: p, duration: -1}]", "workloads[0].duration: '-1' is not a length of time"),
    (POOL + "workloads: [{pool: p, duration: 400d}]", "past the limit of 366 days"),
    (POOL + "workloads: [{trace: jobs.csv, pods: 2}]", "workloads[0].pods: cannot go with `trace`"),
    (TRACED, "jobs.csv: cannot be read: No such file"),
    ("fleet: " + "[" * 100 + "]" * 100, "nested deeper than the limit"),
    ("fleet: " + "[" * 100_000, "nest"),
    ("fleet: [&a {<<: *a}]", "merges nested deeper"),
    (
        "fleet: [&m0 {model: L4}"
        + "".join(f", &m{n + 1} {{<<: [{f'*m{n}, ' * 9}]}}" for n in range(20))
        + "]",
        "more than the limit of 200,000 values",
    ),
    ("#" * (1 << 20) + "\n", "larger than the limit of 1 MiB"),
    # These are judged by the API server.
    (
        POOL + "  - name: q\n    resource: {unit: Card, slicesPerUnit: 65}",
        "6:43: pools[1].resource.slicesPerUnit: ",
    ),
    (POOL + "  - name: q\n    resource: {unit: MIG}", "unit MIG needs a migProfile"),
    (POOL + "  - {name: q, slicesPerUnit: 2}", "'resource', under which it belongs"),
    (POOL + f"  - {{name: {'q' * 64}}}", "5:12: pools[1].name: "),
    (POOL + "  - {name: Q}", "5:12: pools[1].name: "),
    (POOL + "  - {name: q, nodeSelector: {matchLabels: {a b: c}}}", "pools[1].nodeSelector: "),
]


@pytest.mark.parametrize(("content", "expected"), BAD, ids=[expected for _, expected in BAD])
def test_a_bad_scenario_names_the_file_the_place_and_the_cause(run, tmp_path, content, expected):
    with pytest.raises(ScenarioError) as error:
        run(content)
    assert str(error.value).startswith(str(tmp_path / "scenario.yaml")) and expected in str(error.value)


@pytest.mark.parametrize(
    "saved",
    [
        JOBS.encode("utf-8-sig"),
        JOBS.encode("utf-16"),
        JOBS.replace("\n", "\r\n"),
        JOBS.replace(",", ";").replace("1.5", "1,5"),
        JOBS.replace(",", "\t"),
        JOBS.replace(",", " , "),
        JOBS.upper(),
        JOBS.replace("first", "fi\u0301rst"),
        JOBS.replace("\n", ",\n"),
        '"Jobs" of May\n' + JOBS,
        "Jobs of May,,,,\n\n" + JOBS.replace("\nb", "\n,,,,\n\nb"),
        'duration,note,start,units,pool,name\n1.5,"a, ""b""",0,2.0,p,"first job"\n,,1.5m,1,p,b',
    ],
)
def test_a_trace_as_people_save_it_gives_the_clean_result(plan_of, write, saved):
    write(saved, "jobs.csv")
    pods = [(pod.name, pod.units, pod.start, pod.duration) for pod in plan_of(TRACED).pods]
    assert pods == [("first-job-0", 2, 0, 1.5), ("b-1", 1, 90, None)]


@pytest.mark.parametrize(
    ("trace", "expected"),
    [
        ("name,pool,gpus,start,duration\n", "jobs.csv:1: the header lacks units"),
        (JOBS + "c,q,1,0,1\n", "jobs.csv:4: pool: the scenario has no pool 'q'"),
        (JOBS + "c,p,0.5,0,1\n", "jobs.csv:4: units: must be a whole number"),
        (JOBS + "c,p,1,noon,1\n", "jobs.csv:4: start: 'noon' is not a length of time"),
        (JOBS + 'c,p,1,"1,200",1\n', "jobs.csv:4: start: '1,200' may be thousands or a fraction"),
        (JOBS + "c,p,1,1,200,1\n", "jobs.csv:4: 6 cells, where the header has 5"),
        (JOBS + '"c,p,1,0,1\n', "jobs.csv:4: unexpected end of data"),
    ],
)
def test_a_bad_trace_names_its_line(plan_of, write, trace, expected):
    write(trace, "jobs.csv")
    with pytest.raises(ScenarioError, match=expected):
        plan_of(TRACED)


EDITS = st.lists(
    st.tuples(st.integers(0, 120), st.integers(0, 3), st.text("\"'[]{},;:&*!<>|?-#% \t\n\0a19", max_size=3)),
    max_size=3,
)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=300)
@given(EDITS, EDITS)
def test_a_damaged_file_is_read_or_refused_with_its_name(plan_of, write, scenario_edits, trace_edits):
    def damaged(text, edits):
        for at, cut, insert in edits:
            text = text[:at] + insert + text[at + cut :]
        return text

    write(damaged(JOBS, trace_edits), "jobs.csv")
    try:
        assert plan_of(damaged(TRACED, scenario_edits)).nodes
    except ScenarioError as error:
        assert "scenario.yaml:" in str(error)
