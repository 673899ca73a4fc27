"""The chart, and the pages about it, as tests read them."""

import json
import re
import subprocess
from pathlib import Path

import pytest
import yaml

from simulator.live.binaries import Unavailable

ROOT = Path(__file__).parents[2]
CHART = ROOT / "deploy" / "chart"

# Every switch turned the other way.
EVERYTHING = {
    "image": {"repository": "localhost:5000/a/b", "digest": f"sha256:{'0' * 64}", "pullSecrets": ["123"]},
    "settings": {
        "deviceApproval": {
            "mode": "Selector",
            "selector": {"matchExpressions": [{"key": "rack", "operator": "In", "values": ["a", "1"]}]},
            "namespaces": ["team-a", "007"],
        },
        "taintKey": "example.com/pooled",
        "concurrency": 3,
        "qps": 2.5,
        "burst": 10_000_000,
        "leaseSeconds": 30,
    },
    "log": {"level": "debug", "format": "text"},
    "controller": {
        "replicas": 0,
        "priorityClassName": "",
        "podLabels": {"team": "1", "app.kubernetes.io/component": "mine"},
        "podAnnotations": {"note": "a: {{ b }}\n#c"},
        "tolerations": [{"key": "infra", "operator": "Exists"}],
        "extraEnv": [{"name": "TZ", "value": "UTC"}],
    },
    "webhook": {"servicePort": 8443, "port": 10250, "drainSeconds": 0, "certManager": {"enabled": True}},
    "agent": {
        "hardware": "fake:T4:2",
        "kubeletDir": "/data/my kubelet/",
        "podResourcesDir": "/elsewhere",
        "injection": "cdi",
        "cdiDir": "/data/my specs/",
        "hami": {"library": "/opt/my hami/libvgpu.so", "dir": "/data/my hami/"},
        "applicationXids": [],
        "runtimeClassName": "nvidia",
        "maxUnavailable": 1,
        "tolerations": [],
        "nodeSelector": {"nvidia.com/gpu.deploy.client": "true"},
    },
    "dra": {
        "schedulerUsers": ["system:kube-scheduler", "system:serviceaccount:volcano-system:volcano-scheduler"]
    },
    "rbac": {"aggregateToView": False},
    "nodeFeatureRule": {"enabled": True},
    "monitoring": {
        part: {"enabled": True, "labels": {"release": "1"}} for part in ("podMonitor", "alerts", "dashboard")
    },
    "csi": {
        "enabled": True,
        "volumeGroup": "007",
        "devices": ["/dev/mapper/a", "/dev/mapper/b"],
        "requireWatchdog": False,
        "growth": "64Mi",
        "allocation": "full",
        "peerPorts": "2000-2001",
        "stateDir": "/data/my state/",
        "kubeletDir": "/data/my kubelet/",
        "nodeSelector": {"san": "true"},
        "sidecars": {"registry": "localhost:5000/csi/", "attacher": f"a@sha256:{'0' * 64}"},
        "storageClass": {"name": "1", "default": True, "fsType": "xfs", "export": "nbd"},
        "snapshots": {"className": "2", "deletionPolicy": "Retain"},
        "controller": {"nodeSelector": {"rack": "1"}, "tolerations": [{"operator": "Exists"}]},
        "node": {"maxUnavailable": "10%", "tolerations": [], "extraEnv": [{"name": "TZ", "value": "UTC"}]},
    },
}
# The least that turns the storage driver on.
STORAGE = {"csi": {"enabled": True, "volumeGroup": "san", "sidecars": {"registry": "localhost/csi"}}}


def or_skip(get, *arguments):
    try:
        return get(*arguments)
    except Unavailable as reason:
        pytest.skip(str(reason))


class Helm:
    """With no cluster, and none of the user's settings."""

    def __init__(self, folder, home):
        self._program, self._home = folder / "helm", home

    def run(self, *arguments, values=None):
        command = [self._program, *arguments, *(["--values", "-"] if values else [])]
        environment = {"HOME": str(self._home)}
        return subprocess.run(
            command, input=json.dumps(values), env=environment, capture_output=True, text=True
        )

    def text(self, values=None, namespace="gpuplane-system"):
        done = self.run("template", "gpuplane", CHART, "--namespace", namespace, values=values)
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout

    def objects(self, values=None, namespace="gpuplane-system"):
        """By kind and name."""
        documents = filter(None, yaml.load_all(self.text(values, namespace), yaml.CSafeLoader))
        return {(each["kind"], each["metadata"]["name"]): each for each in documents}


def pod_of(objects, component):
    kind = "DaemonSet" if component in ("agent", "csi-node") else "Deployment"
    return objects[kind, f"gpuplane-{component}"]["spec"]["template"]


def blocks(page, language):
    text = (ROOT / "docs" / page).read_text(encoding="utf-8")
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL)
