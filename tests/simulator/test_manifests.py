"""A user's own pools and Pods."""

import json

import pytest
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from fakes.kubelet.runtime import RUN_SECONDS
from simulator.actors import pod_manifest
from simulator.live.share import PREFIX, Shard, confine_pod, share_of
from simulator.scenario.pod_format import REQUIRED
from simulator.scenario.source import ScenarioError

FLEET = "fleet: [{model: L4, nodes: 2, gpusPerNode: 4}]\n"
OWN = FLEET + "manifests: [own.yaml]\n"
SERVED = OWN + "pools: [{name: train, gpus: 8}]\n"
TRAIN = "gpu.deckhouse.io/train"
POOL = """\
apiVersion: gpu.deckhouse.io/v1alpha1
kind: GPUPool
metadata: {name: train, namespace: lab}
spec:
  resource: {unit: Card}
"""
POD = """\
apiVersion: v1
kind: Pod
metadata: {name: bert, namespace: lab}
spec:
  containers:
    - name: main
      resources: {limits: {gpu.deckhouse.io/train: 2}}
"""
BOTH = f"{POOL}---\n{POD}"


def pod(name="bert", limits=None, metadata=None, status=None, **spec):
    container = {"name": "main", "image": "x", "resources": {"limits": limits or {TRAIN: "2"}}}
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name, "namespace": "lab", **(metadata or {})},
        "spec": {"containers": [container], **spec},
        "status": status or {},
    }


def owner(kind, name, status=None, **spec):
    return {
        "apiVersion": "batch/v1" if kind == "Job" else "apps/v1",
        "kind": kind,
        "metadata": {"name": name, "namespace": "lab"},
        "spec": {"template": {"spec": pod()["spec"]}, **spec},
        "status": status or {},
    }


def with_pool(*objects):
    return f"{POOL}---\n{yaml.safe_dump_all(objects)}"


def gist(plan):
    return [p[:3] for p in plan.pools], [(p.name, p.namespace, p.pool, p.units) for p in plan.pods]


def test_a_pool_gets_its_gpus_and_serves_manifests_workloads_and_traces(write, run):
    write(BOTH, "own.yaml")
    write("name,pool,units,start,duration\na,train,1,0,\n", "jobs.csv")
    report = run(SERVED + "workloads: [{pool: train, units: 3}, {trace: jobs.csv}]")
    pool = report.pools["train"]
    assert (report.ok, report.pods.running, pool.namespace, pool.total, pool.used) == (True, 3, "lab", 8, 6)


OBJECTS = list(yaml.safe_load_all(BOTH))
LIST = {"apiVersion": "v1", "kind": "List", "items": OBJECTS, "metadata": {"note": "\U0001f680"}}


@pytest.mark.parametrize(
    "saved",
    [
        BOTH.encode("utf-8-sig"),
        BOTH.replace("\n", "\r\n").encode("utf-16"),
        f"# Source: chart\n---\n\n---\n{BOTH}---\n",
        yaml.safe_dump(LIST),
        json.dumps(LIST, indent="\t"),
        json.dumps(OBJECTS),
        f"{POOL}---\napiVersion: v1\nkind: PodList\nitems:\n- " + POD.split("\n", 2)[2].replace("\n", "\n  "),
        f"{BOTH}---\nkind: List\nitems:\n",
    ],
)
def test_manifests_as_people_and_tools_save_them_give_the_clean_result(write, plan_of, saved):
    write(BOTH, "own.yaml")
    clean = gist(plan_of(SERVED))
    write(saved, "own.yaml")
    assert gist(plan_of(SERVED)) == clean and plan_of(SERVED).notes == ()


def test_a_folder_is_read_once_without_the_scenario_its_templates_or_hidden_files(write, plan_of, tmp_path):
    for folder in ("deep", ".git"):
        (tmp_path / folder).mkdir()
    write(POOL, "deep/pool.YML"), write(POD, "template.yaml"), write("{", ".git/a.json"), write("{", "a.txt")
    plan = plan_of(
        FLEET
        + "manifests: [., deep]\npools: [{name: train, gpus: 1}]\nworkloads: [{template: template.yaml}]"
    )
    assert (len(plan.pools), len(plan.pods), plan.notes) == (1, 1, ())
    assert tmp_path / "deep/pool.YML" in plan.document.files()


def test_a_dump_of_a_cluster_runs_what_is_running_there_and_says_what_it_skips(write, plan_of, run):
    stored = {"uid": "u", "resourceVersion": "7", "finalizers": ["a/b"], "managedFields": [{"fieldsV1": {}}]}
    owned = {"ownerReferences": [{"kind": "ReplicaSet", "name": "serve-5d9f", "uid": "r"}]}
    items = [
        pod("serve-5d9f-x", metadata=stored | owned, nodeName="real-1", status={"phase": "Running"}),
        pod("done", status={"phase": "Succeeded"}),
        pod("plain", limits={"cpu": 1}),
        pod("wide", limits={TRAIN: 1, "rdma/hca": 1}, priorityClassName="high", volumes=[{"name": "v"}]),
        owner("Deployment", "serve", replicas=1),
        owner("Job", "ended", status={"conditions": [{"type": "Complete", "status": "True"}]}),
        owner("Job", "sweep", parallelism=3, completions=2),
        *({"apiVersion": "v1", "kind": "Service", "metadata": {"name": name}} for name in "ab"),
        {"apiVersion": "batch.volcano.sh/v1alpha1", "kind": "Job"},
    ]
    write(with_pool({"kind": "List", "items": items}), "own.yaml")
    plan = plan_of(SERVED)
    assert [p.name for p in plan.pods] == ["serve-5d9f-x", "wide", "sweep-2", "sweep-3"]
    assert [note.split(": ", 1)[1] for note in plan.notes] == [
        "skipped, as the Pod is finished or suspended",
        "skipped, as the Pod requests no pool",
        "skipped, as the Job is finished or suspended",
        "skipped, as the kind 'Service' is not simulated",
        "skipped, as the kind 'Job' is not simulated",
        "skipped, as the Deployment's Pods are listed themselves",
        "priorityClassName is not modelled, and is left out",
        "fake nodes have no 'rdma/hca', so that request is left out",
        f"the Job's Pods never end here; give them the annotation {RUN_SECONDS}, or a workload's `duration`",
    ]
    report = run(SERVED)
    assert (report.ok, report.pods.running, report.pools["train"].used) == (True, 4, 7)


def test_admission_and_the_scheduler_judge_each_pod(write, run):
    closed = {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "closed"}}
    pods = [
        pod("large", limits={TRAIN: 9}),
        pod("astray", limits={"gpu.deckhouse.io/other": 1}),
        pod("outside", metadata={"namespace": "closed"}),
        pod("picky", nodeSelector={"rack": "none"}),
        pod("hungry", limits={TRAIN: 1, "cpu": 500}),
        pod("brief", metadata={"annotations": {"sim.gpu.deckhouse.io/run-seconds": "5m"}}),
    ]
    write(with_pool(closed, *pods), "own.yaml")
    report = run(SERVED)
    assert (report.ok, report.pods.denied, report.pods.pending, report.pods.succeeded) == (True, 3, 2, 1)
    assert all(cause in str(report.denied_pods) for cause in ("has 8 in all", "there is no", "enabled"))


def test_a_pod_for_linux_or_for_a_real_node_by_name_finds_a_node(write, run):
    def pinned(name, **term):
        by_name = [{"key": "metadata.name", "operator": "In", "values": ["real-1"]}]
        required = {"nodeSelectorTerms": [{"matchFields": by_name, **term}]}
        return pod(name, affinity={"nodeAffinity": {REQUIRED: required}})

    linux = pod(nodeSelector={"kubernetes.io/os": "linux", "kubernetes.io/arch": "amd64"})
    picky = pinned("picky", matchExpressions=[{"key": "rack", "operator": "Exists"}])
    write(with_pool(linux, pinned("pinned"), picky), "own.yaml")
    report = run(SERVED)
    assert (report.ok, report.pods.running, report.pods.pending) == (True, 2, 1)


@pytest.mark.parametrize(
    ("rest", "said"),
    [
        ("manifests: [own.yaml]", "make it the `template` of a workload"),
        ("workloads: [{template: own.yaml, pool: sliced, duration: 1}]", "which is not a whole card"),
        ("workloads: [{template: own.yaml, pool: whole}]", "the Job's Pods never end here"),
        ("workloads: [{template: own.yaml, pool: whole, duration: 1}]", None),
    ],
)
def test_a_job_for_plain_gpus_is_pointed_out_where_it_would_mislead(write, plan_of, rest, said):
    job = owner("Job", "old", template={"spec": pod(limits={"nvidia.com/gpu": 1})["spec"]})
    write(yaml.safe_dump(job), "own.yaml")
    pools = "pools: [{name: whole}, {name: sliced, resource: {unit: Card, slicesPerUnit: 4}}]\n"
    assert [said in note for note in plan_of(FLEET + pools + rest).notes] == ([True] if said else [])


def test_a_pool_without_gpus_is_pointed_out(write, plan_of):
    write(POOL, "own.yaml")
    (note,) = plan_of(OWN).notes
    assert "own.yaml:1: the pool gets no GPUs" in note


def test_a_template_gives_a_workload_its_pods_and_may_be_turned_to_any_pool(write, plan_of):
    sidecar = {"name": "s", "restartPolicy": "Always", "resources": {"limits": {"nvidia.com/gpu": 1}}}
    write(yaml.safe_dump(pod(limits={"nvidia.com/gpu": 2}, initContainers=[sidecar])), "t.yaml")
    plan = plan_of(
        FLEET + "pools: [{name: a, namespace: x}, {name: b}]\n"
        "workloads: [{template: t.yaml, pool: '*', pods: 2, interval: 10, duration: 1m}]"
    )
    assert [(p.start, p.namespace, p.pool.name, p.units, p.duration) for p in plan.pods] == [
        (at, namespace, pool, 3, 60) for at in (0, 10) for namespace, pool in (("x", "a"), ("lab", "b"))
    ]
    limits = pod_manifest(plan.pods[1])["spec"]["containers"][0]["resources"]["limits"]
    assert limits == {"cluster.gpu.deckhouse.io/b": "2"}


def test_in_someones_cluster_a_pod_keeps_to_the_fake_nodes_and_borrows_nothing(write, plan_of):
    zone = "topology.kubernetes.io/zone"
    terms = {"nodeSelectorTerms": [{"matchExpressions": [{"key": zone, "operator": "Exists"}]}]}
    bold = pod(
        nodeName="real-1",
        hostNetwork=True,
        serviceAccountName="admin",
        priorityClassName="system-node-critical",
        volumes=[{"name": "root", "hostPath": {"path": "/"}}],
        tolerations=[{"operator": "Exists"}],
        nodeSelector={zone: "zone-1", f"{PREFIX}run": "other"},
        affinity={"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": terms}},
    )
    write(with_pool(bold), "own.yaml")
    share = share_of(plan_of(SERVED), Shard())
    spec = pod_manifest(share.plan.pods[0])["spec"]
    confine_pod(spec, share)
    assert spec["nodeSelector"] == {f"{PREFIX}zone": "zone-1", **share.labels}
    assert zone not in str(spec) and share.plan.pools[0].spec.node_selector
    assert not {"nodeName", "hostNetwork", "serviceAccountName", "priorityClassName", "volumes"} & spec.keys()


def test_in_someones_cluster_a_pod_may_not_ask_for_that_clusters_pool(write, plan_of):
    write(with_pool(pod(limits={TRAIN: 1, "cluster.gpu.deckhouse.io/theirs": 1})), "own.yaml")
    with pytest.raises(ScenarioError, match=r"own\.yaml:7:1: requests the pool 'theirs'"):
        share_of(plan_of(SERVED), Shard())


TEMPLATED = FLEET + "pools: [{name: train}]\nworkloads: [{template: own.yaml%s}]"
BAD = [
    (OWN, POOL.replace("resource:", "resorce:"), "own.yaml:5:3: spec: unknown key 'resorce'; the nearest"),
    (OWN, POOL.replace("Card", "card"), "own.yaml:5:20: spec.resource.unit: must be one of Card, MIG"),
    (OWN, POOL.replace("v1alpha1", "v1"), "own.yaml:1:13: apiVersion: must be gpu.deckhouse.io/v1alpha1"),
    (OWN, POOL.replace("GPUPool", "GpuPool"), "own.yaml:2:7: kind: must be GPUPool"),
    (OWN, POOL.replace("name: train, ", ""), "own.yaml:3:11: metadata: needs a `name`"),
    (OWN, POOL.replace("lab", "Lab"), "metadata.namespace: 'Lab' is not a namespace"),
    (OWN, f"{POOL}---\n{POOL.replace('lab', 'b')}", "own.yaml:9:18: metadata.name: 'train' is the name of"),
    (OWN, f"{POD}---\n{POD}", "the Pod 'bert' is at "),
    (OWN, POD.replace(": 2", ": two"), "own.yaml:7:52: spec.containers[0].resources.limits."),
    (OWN, POD.replace("limits", "limit"), "unknown key 'limit'; the nearest valid key is 'limits'"),
    (OWN, POD + "  nodeSelector: {spot: true}", "spec.nodeSelector.spot: must be text; put 'true' in quotes"),
    (OWN, POD + '  nodeSelector: {"\\e[2J": []}', r"spec.nodeSelector.\x1b[2J: must be a single value"),
    (OWN, "", "own.yaml:1:1: the file is empty"),
    (OWN, "kind: List\nitems: [7]", "own.yaml:2:9: items[0]: must be a mapping"),
    (OWN, "a: " + "[" * 200, "nested deeper than the limit of 100"),
    (OWN, with_pool(owner("Deployment", "d", replicas=10**20)), "more than the limit of 500,000 Pods"),
    (FLEET + "manifests: [none]", "", "scenario.yaml:2:13: manifests[0]: "),
    (OWN + "pools: [{name: train, backend: DRA}]", POOL, "pools[0].backend: "),
    (OWN + "pools: [{name: train, namespace: b}]", POOL, "defines this pool as GPUPool lab/train"),
    (TEMPLATED % ", units: 2", POD, "units: cannot go with `template`"),
    (TEMPLATED % "", POOL, "own.yaml: has 0 of Pod, Job"),
    (TEMPLATED % "", POD.replace(TRAIN, "cpu"), "own.yaml:1: requests no pool"),
    # These are judged by the API server.
    (OWN, POOL.replace("Card", "Card, slicesPerUnit: 65"), "own.yaml:5:41: spec.resource.slicesPerUnit: "),
    (OWN, POOL.replace("Card", "MIG"), "unit MIG needs a migProfile"),
    (SERVED, BOTH.replace("limits", "requests"), "own.yaml:13:18: spec.containers[0].resources.limits: "),
    (SERVED, BOTH.replace("bert", "Bert"), "own.yaml:9:18: metadata.name: "),
]


@pytest.mark.parametrize(("scenario", "own", "expected"), BAD, ids=[expected for *_, expected in BAD])
def test_a_bad_manifest_names_the_file_the_line_and_the_cause(write, run, scenario, own, expected):
    write(own, "own.yaml")
    with pytest.raises(ScenarioError) as error:
        run(scenario)
    assert expected in str(error.value)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=150)
@given(
    st.lists(
        st.tuples(st.integers(0, 300), st.integers(0, 8), st.text("\"'[]{},:&*!<-#~ \n19a", max_size=3)),
        max_size=3,
    )
)
def test_a_damaged_manifest_is_read_or_refused_with_its_name(write, plan_of, edits):
    text = BOTH
    for at, cut, insert in edits:
        text = text[:at] + insert + text[at + cut :]
    write(text, "own.yaml")
    try:
        assert len(plan_of(OWN).pods) <= 1
    except ScenarioError as error:
        assert "own.yaml:" in str(error)
