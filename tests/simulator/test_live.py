"""`sim up` as a user runs it, and `sim run --kubeconfig` as a guest in the cluster that it starts."""

import asyncio
import json
import os
import re
import shlex
import signal
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import psutil
import pytest

from fakes.nvml.machine import derived_uuid
from simulator.live.binaries import Unavailable, kubernetes_binaries
from simulator.live.share import FAKE_TAINT, RUN_LABEL
from testbed.waiting import eventually

pytestmark = pytest.mark.real

GPUPLANE = [sys.executable, "-m", "gpuplane"]
FLEET_JOB = Path(__file__).parents[2] / "deploy" / "fleet"
KINDS = "nodes,gpudevices,gpunodestates,gpupools,clustergpupools,namespaces,pods"
GUEST = """
models: [{name: Mine}]
fleet: [{model: H100-80GB, nodes: 4, gpusPerNode: 4}, {model: Mine, gpusPerNode: 2}]
manifests: [own.yaml]
pools:
  - {name: own, model: Mine, gpus: 2}
  - {name: wide, namespace: guests, gpus: 10}
  - {name: sliced, gpus: 2, resource: {unit: MIG, migProfile: 1g.10gb, slicesPerUnit: 2}}
  - {name: lodger, namespace: team-a, gpus: 2}
workloads:
  - {pool: wide, pods: 5, units: 2}
  - {pool: sliced, pods: 3, duration: 1}
  - {pool: lodger, pods: 3}
  - {pool: lodger, units: 3}
"""
OWN_MANIFESTS = """
- apiVersion: gpu.deckhouse.io/v1alpha1
  kind: ClusterGPUPool
  metadata: {name: own}
  spec: {resource: {unit: Card}}
- {apiVersion: v1, kind: Namespace, metadata: {name: closed}}
- &pod
  apiVersion: v1
  kind: Pod
  metadata: {name: placed, namespace: team-a}
  spec: &spec
    nodeName: node-00000
    priorityClassName: absent
    serviceAccountName: absent
    nodeSelector: {topology.kubernetes.io/zone: zone-1, kubernetes.io/os: linux}
    containers: [{name: a, image: a, resources: {limits: {cluster.gpu.deckhouse.io/own: 2, memory: 1Gi}}}]
- {<<: *pod, metadata: {name: picky}, spec: {<<: *spec, nodeSelector: {rack: none}}}
- {<<: *pod, metadata: {name: outside, namespace: closed}}
"""
BACKENDS = """
fleet: [{model: A100-80GB, nodes: 3, gpusPerNode: 2}]
pools:
  - {name: plugin, gpus: 1, wholeNodes: true, resource: {unit: Card, slicesPerUnit: 2}}
  - {name: hami, gpus: 1, wholeNodes: true, backend: HAMi, resource: {unit: Card, slicesPerUnit: 2}}
  - {name: dra, namespace: guests, gpus: 1, backend: DRA, resource: {unit: MIG, migProfile: 3g.40gb}}
workloads:
  # The second has room only once the first has ended, and the last has none.
  - {pool: "*", units: 2, duration: 1}
  - {pool: "*", pods: 3, start: 1}
"""
LINGERING = """
fleet: [{model: L4, nodes: 2, gpusPerNode: 2}]
pools: [{name: lingering, namespace: team-a, gpus: 4}]
workloads: [{pool: lingering, duration: 1h}]
"""


@contextmanager
def started(*arguments, **options):
    command = [*GPUPLANE, *map(str, arguments)]
    with subprocess.Popen(
        command, text=True, **{"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def finished(*arguments, **options):
    with started(*arguments, **options) as process:
        return (*process.communicate(timeout=170), process.returncode)


class Lab:
    def __init__(self, folder, process):
        self.folder, self.process = folder, process
        self.kubeconfig = folder / "kubeconfig"
        self.exports = "".join(process.stdout.readline() for _ in range(2))
        assert self.exports, process.stderr.read()

    def kubectl(self, *arguments, stdin=None):
        """In a shell that has run the lines that `sim up` printed."""
        script = f"{self.exports}KUBECACHEDIR=cache kubectl {shlex.join(map(str, arguments))}"
        done = subprocess.run(
            ["sh", "-c", script], cwd=self.folder, input=stdin, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    def get(self, kinds, *flags):
        return json.loads(self.kubectl("get", kinds, "--all-namespaces", "-o", "json", *flags))["items"]

    def inventory(self):
        return {(o["kind"], o["metadata"]["uid"], str(o["metadata"].get("labels"))) for o in self.get(KINDS)}

    def visit(self, scenario, *flags):
        return "sim", "run", scenario, "--kubeconfig", self.kubeconfig, "-o", "json", *flags

    async def guests_run(self):
        await eventually(lambda: self.get("pods", "-l", RUN_LABEL, "--field-selector=status.phase=Running"))


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    try:
        kubernetes_binaries()
    except Unavailable as error:
        pytest.skip(str(error))
    folder = tmp_path_factory.mktemp("up") / "a lab, of $mine"
    with started("sim", "up", "--dir", folder) as process:
        lab = Lab(folder, process)
        lab.kubectl(
            "wait", "--for=jsonpath={.status.capacity.used}=6", "clustergpupool/infer", "--timeout=60s"
        )
        yield lab
        children = psutil.Process(process.pid).children()
        process.send_signal(signal.SIGINT)
        assert (process.wait(60), len(children)) == (0, 6)
        assert not lab.kubeconfig.exists() and not any(child.is_running() for child in children)


def test_a_user_takes_a_spare_gpu_into_a_new_pool_and_runs_a_pod_on_it(lab):
    limits = {"gpu.deckhouse.io/mine": 1}
    items = [
        {
            "apiVersion": "gpu.deckhouse.io/v1alpha1",
            "kind": "GPUPool",
            "spec": {"resource": {"unit": "Card"}},
        },
        {
            "apiVersion": "v1",
            "kind": "Pod",
            "spec": {"containers": [{"name": "a", "image": "a", "resources": {"limits": limits}}]},
        },
    ]
    lab.kubectl(
        "apply", "-f-", stdin="\n".join(json.dumps(item | {"metadata": {"name": "mine"}}) for item in items)
    )
    lab.kubectl("annotate", "gpudevice", "node-00003-0000-1d-00-0", "gpu.deckhouse.io/assignment=mine")
    lab.kubectl("wait", "--for=condition=Ready", "pod/mine", "--timeout=60s")
    assert f"NVIDIA_VISIBLE_DEVICES=GPU-{derived_uuid('node-00003', 1)}" in lab.kubectl(
        "describe", "pod/mine"
    )


def test_mig_in_the_fake_reaches_allocatable_and_pods_through_the_real_agent_and_scheduler(lab):
    (node,) = lab.get("nodes", "--field-selector=metadata.name=node-00004")
    assert node["status"]["allocatable"]["cluster.gpu.deckhouse.io/infer"] == "28"
    lab.kubectl("wait", "--for=condition=Ready", "pods", "-l", "gpu-control-plane.deckhouse.io/pool=infer")
    pods = lab.get("pods", "-l", "gpu-control-plane.deckhouse.io/pool=infer")
    assert len({pod["status"]["message"] for pod in pods if "=MIG-" in pod["status"]["message"]}) == 6


def test_the_charts_own_pods_do_not_seem_to_run_on_fake_nodes(lab):
    (agents,) = lab.get("daemonsets")
    assert agents["status"]["observedGeneration"] and agents["status"]["desiredNumberScheduled"] == 0
    assert "gpuplane-system" not in {pod["metadata"]["namespace"] for pod in lab.get("pods")}


def test_it_listens_on_loopback_only_and_keeps_its_keys_private(lab):
    processes = psutil.Process(lab.process.pid).children()
    listening = {c.laddr.ip for p in processes for c in p.net_connections() if c.status == "LISTEN"}
    assert listening == {"127.0.0.1"}
    assert [path.stat().st_mode & 0o077 for path in (lab.kubeconfig, lab.folder / "cluster")] == [0, 0]


def test_a_folder_in_use_or_with_someones_kubeconfig_is_left_alone(lab, tmp_path):
    _, errors, status = finished("sim", "up", "--dir", lab.folder)
    assert status == 2 and "another `sim up` runs" in errors and lab.kubeconfig.exists()
    (tmp_path / "kubeconfig").write_text("mine")
    _, errors, status = finished("sim", "up", "--dir", tmp_path)
    assert status == 2 and "is not from `sim up`" in errors
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("kubeconfig", "mine")]


def test_a_guest_has_the_simulators_outcome_and_leaves_the_cluster_as_it_was(lab, write, run):
    before = lab.inventory()
    write(OWN_MANIFESTS, "own.yaml")
    page = write("", "report.html")
    output, errors, status = finished(*lab.visit(write(GUEST)), "--html", page)
    assert status == 0 and "priorityClassName is not modelled" in errors, errors
    real, simulated = json.loads(output), json.loads(run(GUEST).to_json())
    shown = json.loads(re.search(r'type="application/json"[^>]*>(.*?)</script>', page.read_text())[1])
    history = shown.pop("history")
    assert shown == real and history["fleet"]["gpus"] == [4, 4, 4, 4, 2]
    assert (
        history["fleet"]["states"] == ["Assigned", "Ready"]
        and history["gpus"]["assigned"]["values"][-1] == 16
    )
    assert history["pools"]["wide"]["used"]["values"][-1] == 10 and real["peakGpusInUse"] >= 14
    for report in (real, simulated):
        for pool in report["pools"].values():
            del pool["peakUsed"], pool["namespace"], pool["utilisation"]
            pool["queueWait"] = pool["queueWait"]["pods"], pool["queueWait"]["waiting"]
    same = ("ok", "nodes", "devices", "assignedDevices", "pools", "pods")
    assert {key: real[key] for key in same} == {key: simulated[key] for key in same}
    assert real["pods"] == {
        "created": 13,
        "running": 8,
        "pending": 2,
        "succeeded": 3,
        "failed": 0,
        "denied": 2,
    }
    assert real["writes"]["mostPerDevice"] <= 4 and real["lagSeconds"] > simulated["lagSeconds"] == 0
    assert lab.inventory() == before


def test_a_guest_serves_each_backend_as_the_simulator_does(lab, write, run):
    output, errors, status = finished(*lab.visit(write(BACKENDS)))
    assert status == 0, errors + output
    real, simulated = json.loads(output), json.loads(run(BACKENDS).to_json())
    assert real["pods"] == simulated["pods"]
    assert [real["pods"][phase] for phase in ("succeeded", "running", "pending")] == [3, 6, 3]
    assert [(pool["total"], pool["used"]) for pool in real["pools"].values()] == [(2, 2)] * 3
    asyncio.run(eventually(lambda: not lab.get("resourceslices,resourceclaims,deviceclasses")))


async def test_guest_nodes_are_marked_and_an_interrupt_removes_them(lab, write):
    before, scenario = lab.inventory(), write(LINGERING)
    with started(*lab.visit(scenario)) as guest:
        await lab.guests_run()
        nodes = lab.get("nodes", "-l", RUN_LABEL)
        assert [FAKE_TAINT.key in str(node["spec"]["taints"]) for node in nodes] == [True, True]
        assert (
            not {"kubernetes.io/hostname", "topology.kubernetes.io/zone", "kubernetes.io/os"}
            & nodes[0]["metadata"]["labels"].keys()
        )
        _, errors, status = finished(*lab.visit(scenario))
        assert status == 1 and "another process runs these nodes" in errors
        assert len(lab.get("nodes", "-l", RUN_LABEL)) == 2
        guest.send_signal(signal.SIGTERM)
        assert guest.wait(60) == 143
    assert lab.inventory() == before


async def test_the_next_run_clears_up_after_a_killed_one_and_an_overload_shows_as_lag(lab, write):
    before, scenario = lab.inventory(), write(LINGERING)
    with started(*lab.visit(scenario)):
        await lab.guests_run()
    killed = {node["metadata"]["uid"] for node in lab.get("nodes", "-l", RUN_LABEL)}
    # As if their Leases had run out.
    for node in lab.get("nodes", "-l", RUN_LABEL):
        lab.kubectl("delete", "lease", "-n", "kube-node-lease", node["metadata"]["name"])
    with started(*lab.visit(scenario)) as guest:
        await eventually(
            lambda: {node["metadata"]["uid"] for node in lab.get("nodes", "-l", RUN_LABEL)} - killed
        )
        await lab.guests_run()
        guest.send_signal(signal.SIGSTOP)
        (pod,) = lab.get("pods", "-l", RUN_LABEL)
        namespace, ended = pod["metadata"]["namespace"], '{"status": {"phase": "Succeeded"}}'
        lab.kubectl(
            "patch", "pod", "-n", namespace, pod["metadata"]["name"], "--subresource=status", "-p", ended
        )
        # The pool's status follows a second later, so the guest has lost at least that much.
        lab.kubectl("wait", "--for=jsonpath={.status.capacity.used}=0", "-n", namespace, "gpupool/lingering")
        guest.send_signal(signal.SIGCONT)
        output, errors = guest.communicate(timeout=100)
    assert guest.returncode == 0, errors
    assert json.loads(output)["lagSeconds"] > 0.1
    assert lab.inventory() == before


@pytest.mark.parametrize(
    ("pool", "expected"),
    [
        ("{name: train, gpus: 1}", "already has a pool named train"),
        ("{name: new, resource: {unit: MIG}}", "migProfile"),
    ],
)
def test_a_scenario_that_the_cluster_cannot_take_changes_nothing(lab, write, pool, expected):
    before = lab.inventory()
    _, errors, status = finished(*lab.visit(write(f"fleet: [{{model: L4}}]\npools: [{pool}]")))
    assert status == 2 and expected in errors and "Traceback" not in errors
    assert lab.inventory() == before


async def test_a_closed_terminal_still_removes_the_fleet(lab, write):
    before, (terminal, device) = lab.inventory(), os.openpty()
    # A suite run under nohup would pass on its ignored SIGHUP, and the command would rightly stay.
    heed = partial(signal.signal, signal.SIGHUP, signal.SIG_DFL)
    with started(*lab.visit(write(LINGERING)), stdout=device, stderr=device, preexec_fn=heed) as guest:
        os.close(device)
        asyncio.get_running_loop().add_reader(terminal, os.read, terminal, 1 << 16)
        await lab.guests_run()
        asyncio.get_running_loop().remove_reader(terminal)
        os.close(terminal)
        guest.send_signal(signal.SIGHUP)
        guest.wait(100)
    assert guest.returncode == 129 and lab.inventory() == before


def test_a_mistyped_duration_fails_its_pod_and_nothing_else(lab):
    lab.kubectl(
        "run",
        "typo",
        "--image=a",
        "--annotations=sim.gpu.deckhouse.io/run-seconds=10m",
        "--overrides",
        json.dumps({"spec": {"tolerations": [{"operator": "Exists"}]}}),
    )
    lab.kubectl("wait", "--for=jsonpath={.status.phase}=Failed", "pod/typo", "--timeout=60s")
    assert "must be a number of seconds" in lab.kubectl("describe", "pod/typo")


def test_no_ambient_context_is_ever_used(lab, write):
    ambient = os.environ | {"KUBECONFIG": str(lab.kubeconfig), "GPUPLANE_KUBECONFIG": str(lab.kubeconfig)}
    write(OWN_MANIFESTS, "own.yaml")
    output, _, status = finished("sim", "run", write(GUEST), "-o", "json", env=ambient)
    assert status == 0 and json.loads(output)["lagSeconds"] == 0
    _, errors, status = finished("sim", "run", "--shard", "0/2", env=ambient)
    assert status == 2 and "needs --kubeconfig" in errors


async def test_the_indexed_jobs_pods_run_a_fleet_between_them_with_the_jobs_own_rights(lab, write, tmp_path):
    """The real Job controller makes the Pods. Their commands run here, in place of the image."""
    lab.kubectl("apply", "-k", FLEET_JOB)
    pods = await eventually(
        lambda: len(found := lab.get("pods", "-l", "job-name=gpuplane-fleet")) == 4 and found
    )
    before = lab.inventory()
    account = tmp_path / "serviceaccount"
    account.mkdir()
    (account / "token").write_text(lab.kubectl("create", "token", "-n", "gpuplane-fleet", "gpuplane-fleet"))
    (account / "ca.crt").write_bytes((lab.folder / "cluster" / "ca.crt").read_bytes())
    server = json.loads(lab.kubeconfig.read_text())["clusters"][0]["cluster"]["server"]
    config = (FLEET_JOB / "kubeconfig").read_text().replace("https://kubernetes.default.svc", server)
    write(config.replace("/var/run/secrets/kubernetes.io", str(tmp_path)), "kubeconfig")
    write(GUEST), write(OWN_MANIFESTS, "own.yaml")
    with ExitStack() as stack:
        shards = []
        for pod in pods:
            index = pod["metadata"]["annotations"]["batch.kubernetes.io/job-completion-index"]
            arguments = [
                word.replace("$(JOB_COMPLETION_INDEX)", index).replace("/config", str(tmp_path))
                for word in pod["spec"]["containers"][0]["args"]
            ]
            shards.append(stack.enter_context(started(*arguments, "-o", "json")))
        endings = [(*shard.communicate(timeout=150), shard.returncode) for shard in shards]
    assert [status for *_, status in endings] == [0] * 4, endings
    reports = [json.loads(output) for output, *_ in endings]
    assert [sum(report[key] for report in reports) for key in ("nodes", "assignedDevices")] == [5, 16]
    assert sum(report["pods"]["running"] for report in reports) == 8
    assert lab.inventory() == before


def test_the_jobs_scenario_is_valid(plan_of):
    assert len(plan_of((FLEET_JOB / "scenario.yaml").read_text()).nodes) == 1000
