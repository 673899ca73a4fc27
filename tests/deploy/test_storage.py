"""The storage driver's part of the chart, with no cluster."""

import re

import pytest
import typer
import yaml

from agent.storage.catalog.model import Export
from agent.storage.cli import app
from agent.storage.csi import DRIVER, requests
from tests.deploy.chart import CHART, EVERYTHING, ROOT, STORAGE, blocks, pod_of

COMMANDS = typer.main.get_command(app).commands


def storage(**changes):
    return {"csi": STORAGE["csi"] | changes}


def containers(objects, role):
    return {each["name"]: each for each in pod_of(objects, f"csi-{role}")["spec"]["containers"]}


def parsed(objects, role, monkeypatch):
    driver, command = containers(objects, role)["driver"], COMMANDS[role]
    assert driver["args"] == ["csi", role]
    with monkeypatch.context() as environment:
        for entry in driver["env"]:
            assert entry["name"] in {"TZ", *(parameter.envvar for parameter in command.params)}
            environment.setenv(entry["name"], entry.get("value", "10.0.0.7"))
        return command.make_context(role, []).params


def test_it_is_off_by_default_and_under_an_older_charts_values(helm):
    assert DRIVER not in helm.text() and "gpuplane-csi" not in helm.text()
    assert helm.text({"csi": None}) == helm.text()


@pytest.mark.parametrize("role", ["controller", "node"])
def test_each_variable_is_one_that_its_command_reads_and_accepts(helm, role, monkeypatch):
    least = parsed(helm.objects(STORAGE), role, monkeypatch)
    assert (least["volume_group"], least["no_watchdog"], least["enter_host"]) == ("san", False, True)
    most = parsed(helm.objects(EVERYTHING), role, monkeypatch)
    assert (list(most["devices"]), most["no_watchdog"]) == (EVERYTHING["csi"]["devices"], True)
    trial = parsed(helm.objects(storage(volumeGroup="", trialFileSize="20Gi")), role, monkeypatch)
    assert (trial["volume_group"], trial["file_size"]) == (None, 20 << 30)


def test_the_charts_defaults_are_the_commands(helm, monkeypatch):
    given = parsed(helm.objects(STORAGE), "node", monkeypatch)
    defaults = COMMANDS["node"].make_context("node", ["--socket=/s", "--node-name=n"]).params
    for name in ("growth", "allocation", "peer_ports", "state_dir"):
        assert str(given[name]) == str(defaults[name])


def test_the_driver_sees_the_nodes_folders_at_their_own_paths(helm):
    objects = helm.objects(EVERYTHING)
    paths = {v["name"]: v["hostPath"]["path"] for v in pod_of(objects, "csi-node")["spec"]["volumes"]}
    node = containers(objects, "node")
    mounts = {mount["mountPath"]: paths[mount["name"]] for mount in node["driver"]["volumeMounts"]}
    plugin = mounts.pop("/csi")
    assert mounts == {path: path for path in ("/dev", "/data/my state", "/data/my kubelet")}
    assert f"--kubelet-registration-path={plugin}/csi.sock" in node["registrar"]["args"]
    assert paths["registration"] == "/data/my kubelet/plugins_registry"


def test_the_sidecars_come_from_the_given_registry_and_only_the_driver_is_privileged(helm):
    objects = helm.objects(EVERYTHING)
    for role, sidecars in {
        "controller": ["provisioner", "attacher", "resizer", "snapshotter", "liveness-probe"],
        "node": ["registrar", "liveness-probe"],
    }.items():
        found = containers(objects, role)
        assert found.pop("driver")["securityContext"]["privileged"]
        assert list(found) == sidecars
        for sidecar in found.values():
            assert re.fullmatch(r"localhost:5000/csi/[^/]+", sidecar["image"])
            assert sidecar["securityContext"]["capabilities"] == {"drop": ["ALL"]}


def test_the_controller_runs_only_where_the_lun_is(helm):
    selector = pod_of(helm.objects(EVERYTHING), "csi-controller")["spec"]["nodeSelector"]
    assert selector == {"kubernetes.io/os": "linux", "san": "true", "rack": "1"}


def test_the_classes_name_the_driver_and_parameters_that_it_takes(helm):
    objects = helm.objects(EVERYTHING)
    assert ("CSIDriver", DRIVER) in objects
    assert (
        objects["StorageClass", "1"]["provisioner"] == objects["VolumeSnapshotClass", "2"]["driver"] == DRIVER
    )
    assert requests.export_of(objects["StorageClass", "1"]["parameters"]) is Export.NBD


def test_without_snapshots_nothing_needs_their_crds(helm):
    objects = helm.objects(storage(snapshots={"enabled": False}, storageClass={"enabled": False}))
    assert not {"VolumeSnapshotClass", "StorageClass"} & {kind for kind, _ in objects}
    assert "snapshotter" not in containers(objects, "controller")


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"sidecars": {}}, "csi.sidecars.registry"),
        ({"sidecars": {"registry": "https://a"}}, "registry"),
        ({"volumeGroup": ""}, "either volumeGroup"),
        ({"trialFileSize": "1Gi"}, "either volumeGroup"),
        ({"volumegroup": "a"}, "volumegroup"),
        ({"growth": "1Mi"}, "growth"),
        ({"devices": ["sda"]}, "devices"),
        ({"peerPorts": "20-10"}, "peerPorts"),
        ({"peerPorts": "65000-66000"}, "peerPorts"),
        ({"peerPorts": "10000-11000"}, "peerPorts"),
        ({"node": {"metricsPort": 10899}}, "must differ"),
        ({"storageClass": {"fsType": "btrfs"}}, "fsType"),
    ],
)
def test_a_bad_value_is_refused_by_name(helm, changes, named):
    done = helm.run("template", CHART, values=storage(**changes))
    assert done.returncode != 0 and named in done.stderr


def test_the_pages_values_render_and_every_flag_is_documented(helm):
    [example] = blocks("storage-setup.md", "yaml")
    assert ("CSIDriver", DRIVER) in helm.objects(yaml.safe_load(example))
    page = (ROOT / "docs/storage-operations.md").read_text()
    flags = {parameter.opts[0] for role in ("controller", "node") for parameter in COMMANDS[role].params}
    assert flags <= set(re.findall(r"--[a-z-]+", page))
