"""What `helm template` gives, with no cluster."""

import json
import re
import tomllib
from importlib.metadata import entry_points

import msgspec
import pytest
import typer
import yaml

from agent.health.xids import APPLICATION_XIDS
from gpuplane.admission.manifests import SCHEDULER_USER, admission_manifests
from gpuplane.api import crds
from gpuplane.controllers.settings import ControllerSettings, DeviceApproval
from simulator.live.binaries import fetch
from tests.deploy.chart import CHART, EVERYTHING, ROOT, Helm, blocks, or_skip, pod_of

COMPONENTS = ("controller", "webhook", "agent")
VALUES = yaml.safe_load((CHART / "values.yaml").read_text())


@pytest.fixture(scope="module")
def oldest_helm(tmp_path_factory):
    return Helm(or_skip(fetch, "helm-3", ["kubernetes-helm==3.16.4"]), tmp_path_factory.mktemp("helm"))


def variables(objects, component):
    [container] = pod_of(objects, component)["spec"]["containers"]
    return {entry["name"]: entry.get("value", "node-1") for entry in container["env"]}


@pytest.mark.parametrize("values", [None, EVERYTHING], ids=["defaults", "everything"])
def test_helm_3_and_4_lint_it_and_render_the_same_every_time(helm, oldest_helm, values):
    for each in (helm, oldest_helm):
        linted = each.run("lint", "--strict", CHART, values=values)
        assert linted.returncode == 0, linted.stdout
        assert each.text(values) == each.text(values)
    assert helm.objects(values) == oldest_helm.objects(values)


def test_nothing_is_rendered_that_the_cluster_fills_in(helm):
    for values in (None, EVERYTHING):
        assert "caBundle:" not in helm.text(values)
        assert "Secret" not in {kind for kind, _ in helm.objects(values)}


def test_the_packaged_chart_stands_alone(helm, tmp_path):
    assert not any(path.is_symlink() for path in CHART.rglob("*"))
    helm.run("package", CHART, "--destination", tmp_path)
    [archive] = tmp_path.iterdir()
    assert helm.run("template", archive).stdout == helm.run("template", CHART).stdout != ""


def test_the_crds_and_admission_rules_are_those_that_the_simulator_runs(helm):
    objects = helm.objects()
    for manifest in [*crds.definitions(), *admission_manifests()]:
        rendered = objects[manifest["kind"], manifest["metadata"]["name"]]
        for webhook in rendered.get("webhooks", ()):
            assert webhook["clientConfig"]["service"].pop("port") == 443
        assert rendered | {"metadata": manifest["metadata"]} == manifest


def test_another_namespace_leaves_no_trace_of_the_default(helm):
    for values in (None, EVERYTHING):
        assert "gpuplane-system" not in helm.text(values, namespace="gpus")


def test_its_version_and_settings_are_the_programs():
    chart = yaml.safe_load((CHART / "Chart.yaml").read_text())
    assert chart["appVersion"] == tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    settings = VALUES["settings"]
    assert set(settings) == set(ControllerSettings.__struct_encode_fields__)
    assert set(settings["deviceApproval"]) == set(DeviceApproval.__struct_encode_fields__)
    settings = settings | {"deviceApproval": settings["deviceApproval"] | {"selector": None}}
    assert msgspec.convert(settings, ControllerSettings) == ControllerSettings()


@pytest.mark.parametrize("component", COMPONENTS)
def test_each_variable_is_one_that_its_command_reads_and_accepts(helm, component, monkeypatch):
    command = typer.main.get_command(entry_points(group="gpuplane.commands")[component].load())
    for values in (None, EVERYTHING):
        ours = {
            k: v for k, v in variables(helm.objects(values), component).items() if k.startswith("GPUPLANE_")
        }
        assert set(ours) <= {parameter.envvar for parameter in command.params}
        for name, value in ours.items():
            monkeypatch.setenv(name, value)
        # Only a Pod has the chart's /host.
        monkeypatch.setenv("GPUPLANE_HOST_ROOT", "/")
        parsed = command.make_context(component, []).params
    if component == "controller":
        wanted = EVERYTHING["settings"]
        assert [parsed[name] for name in ("qps", "burst")] == [wanted["qps"], wanted["burst"]]
        assert list(parsed["approval_namespace"]) == wanted["deviceApproval"]["namespaces"]
        assert json.loads(parsed["approval_selector"]) == wanted["deviceApproval"]["selector"]


def test_the_agent_asks_nvidias_runtime_for_gpus_only_under_a_runtime_class(helm):
    plain, classed = helm.objects(), helm.objects(EVERYTHING)
    assert "runtimeClassName" not in pod_of(plain, "agent")["spec"]
    assert variables(plain, "agent")["NVIDIA_VISIBLE_DEVICES"] == "void"
    assert pod_of(classed, "agent")["spec"]["runtimeClassName"] == "nvidia"
    assert variables(classed, "agent")["NVIDIA_MIG_CONFIG_DEVICES"] == "all"


def test_the_agent_keeps_its_cdi_folder_under_either_injection(helm):
    for values, injection, folder in ((None, "env", "/var/run/cdi"), (EVERYTHING, "cdi", "/data/my specs")):
        objects = helm.objects(values)
        pod, given = pod_of(objects, "agent")["spec"], variables(objects, "agent")
        assert given["GPUPLANE_INJECTION"] == injection
        assert {"name": "cdi", "mountPath": given["GPUPLANE_CDI_DIR"]} in pod["containers"][0]["volumeMounts"]
        assert {"name": "cdi", "hostPath": {"path": folder, "type": "DirectoryOrCreate"}} in pod["volumes"]


def host_paths(objects):
    """The node's folder behind each of the agent's mounts."""
    pod = pod_of(objects, "agent")["spec"]
    paths = {volume["name"]: volume["hostPath"]["path"] for volume in pod["volumes"]}
    return {mount["mountPath"]: paths[mount["name"]] for mount in pod["containers"][0]["volumeMounts"]}


def test_the_plugin_registry_moves_with_the_kubelets_root(helm):
    registry = "/var/lib/kubelet/plugins_registry"
    for agent, expected in (
        ({}, registry),
        ({"kubeletDir": "/data/k/"}, "/data/k/plugins_registry"),
        ({"podResourcesDir": "/data/k/pod-resources/"}, "/data/k/plugins_registry"),
    ):
        assert host_paths(helm.objects({"agent": agent}))[registry] == expected


def test_hamis_folder_is_mounted_at_its_own_path_once_there_is_a_library(helm):
    assert "hami" not in json.dumps(pod_of(helm.objects(), "agent")).lower()
    objects = helm.objects(EVERYTHING)
    folder = variables(objects, "agent")["GPUPLANE_HAMI_DIR"]
    assert host_paths(objects)[folder] == folder == "/data/my hami"


def test_every_rule_on_schedulers_names_those_of_the_values(helm):
    rules = json.dumps(list(helm.objects(EVERYTHING).values()))
    assert rules.count(SCHEDULER_USER) == rules.count(str(EVERYTHING["dra"]["schedulerUsers"])) == 2
    # As an upgrade that reuses an older chart's values leaves them.
    assert helm.text({"dra": None, "agent": {"hami": None}}) == helm.text()


def test_application_xids_are_the_agents_own_unless_listed_or_emptied(helm):
    def given(values):
        return variables(helm.objects(values), "agent").get("GPUPLANE_APPLICATION_XIDS")

    assert given(None) == ",".join(map(str, APPLICATION_XIDS))
    assert given(EVERYTHING) == "none"
    # As an upgrade that reuses an older chart's values leaves them.
    assert given({"agent": dict.fromkeys(("injection", "cdiDir", "applicationXids"))}) is None


def test_our_own_taint_keeps_none_of_our_pods_out(helm):
    objects = helm.objects({"settings": {"taintKey": "example.com/pooled"}})
    for component in COMPONENTS:
        tolerations = pod_of(objects, component)["spec"]["tolerations"]
        assert any(each.get("key") in (None, "example.com/pooled") for each in tolerations)


def test_with_cert_manager_the_webhook_may_write_nothing(helm):
    objects = helm.objects(EVERYTHING, namespace="gpus")
    assert ("Role", "gpuplane-webhook") not in objects
    rules = objects["ClusterRole", "gpuplane-webhook"]["rules"]
    assert {verb for rule in rules for verb in rule["verbs"]} == {"get", "list", "watch"}
    assert "GPUPLANE_CERTIFICATE_SECRET" not in variables(objects, "webhook")
    [volume] = pod_of(objects, "webhook")["spec"]["volumes"]
    assert volume["secret"]["secretName"] == objects["Certificate", "gpuplane-webhook"]["spec"]["secretName"]
    for kind in ("Mutating", "Validating"):
        annotations = objects[f"{kind}WebhookConfiguration", "gpuplane"]["metadata"]["annotations"]
        assert annotations == {"cert-manager.io/inject-ca-from": "gpus/gpuplane-webhook"}


@pytest.mark.parametrize(
    ("flag", "named"),
    [
        ("--set=imgae.tag=a", "imgae"),
        ("--set=agent.kubeletdir=/x", "kubeletdir"),
        ("--set=agent.kubeletDir=relative", "kubeletDir"),
        ("--set=agent.hardware=fake", "hardware"),
        ("--set=agent.injection=CDI", "injection"),
        ("--set=agent.cdiDir=/", "cdiDir"),
        ("--set=agent.hami.library=libvgpu.so", "library"),
        ("--set=dra.schedulerUsers={it's}", "schedulerUsers"),
        ("--set=agent.applicationXids={13,x}", "applicationXids"),
        ("--set=agent.maxUnavailable=0", "maxUnavailable"),
        ("--set=image.repository=a/b:tag", "repository"),
        ("--set=controller.replicas=-1", "replicas"),
        ("--set=controller.resources.limits.memory=1GB", "memory"),
        ("--set=webhook.port=443", "port"),
        ("--set=webhook.port=8080", "must differ"),
        ("--set=webhook.certManager.issuerRef.kind=Issuer", "name"),
        ("--set=settings.qps=0", "qps"),
        ("--set=settings.taintKey=a b", "taintKey"),
        ("--set=settings.deviceApproval.mode=manual", "mode"),
        ("--set=settings.deviceApproval.mode=Selector", "go together"),
        ("--set=settings.deviceApproval.selector.matchLabels.a=b", "go together"),
        ("--set=settings.deviceApproval.selector.rack=a", "rack"),
        (
            '--set-json=settings.deviceApproval.selector.matchExpressions=[{"key":"a","operator":"In"}]',
            "values",
        ),
        ("--kube-version=1.30.9", "1.31"),
    ],
)
def test_a_bad_value_is_refused_by_name(helm, oldest_helm, flag, named):
    for each in (helm, oldest_helm):
        done = each.run("template", CHART, flag)
        assert done.returncode != 0 and named in done.stderr


def test_the_docs_values_render_and_every_value_is_documented(helm):
    [example] = blocks("monitoring.md", "yaml")
    assert helm.text(yaml.safe_load(example)) != helm.text()
    pages = [(ROOT / "docs" / page).read_text() for page in ("chart.md", "storage-setup.md")]
    words = set(re.findall(r"\w+", " ".join(pages)))
    own = {section: keys for section, keys in VALUES.items() if section not in ("settings", "monitoring")}
    assert {key for keys in own.values() for key in keys} <= words
