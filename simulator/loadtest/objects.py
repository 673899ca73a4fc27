"""Objects as an API server shows them to a webhook: with defaults, and with fields that no rule reads."""

import random
import uuid
from collections.abc import Mapping

import msgspec

from fakes.nvml.models import GpuModel
from gpuplane.api import names
from simulator.loadtest.cases import Json

_API_VERSION = f"{names.GROUP}/{names.VERSION}"
_TOKEN_FOLDER = "/var/run/secrets/kubernetes.io/serviceaccount"
_JOB_CONTROLLER = "system:serviceaccount:kube-system:job-controller"


def _uid(rng: random.Random) -> str:
    return str(uuid.UUID(int=rng.getrandbits(128), version=4))


def request(obj: Json, old: Json | None = None) -> msgspec.Raw:
    """An AdmissionRequest to create `obj`, or to change `old` into it."""
    group, _, version = obj["apiVersion"].rpartition("/")
    kind = {"group": group, "version": version, "kind": obj["kind"]}
    resource = {"group": group, "version": version, "resource": obj["kind"].lower() + "s"}
    fields = {
        "kind": kind,
        "resource": resource,
        "requestKind": kind,
        "requestResource": resource,
        **{key: obj["metadata"][key] for key in ("name", "namespace") if key in obj["metadata"]},
        "operation": "UPDATE" if old else "CREATE",
        "userInfo": {
            "username": "gpu-admin" if group else _JOB_CONTROLLER,
            "groups": ["system:authenticated"],
        },
        "object": obj,
        "oldObject": old,
        "dryRun": True,
        "options": {"kind": "UpdateOptions" if old else "CreateOptions", "apiVersion": "meta.k8s.io/v1"},
    }
    return msgspec.Raw(msgspec.json.encode(fields))


def pod(rng: random.Random, namespace: str, limits: Mapping[str, int]) -> Json:
    """A Job's Pod of about 3 kB. Some have a scheduler, or a spread or an affinity, of their own."""
    job, job_uid = f"{rng.choice(('train', 'tune', 'serve', 'embed'))}-{rng.randrange(10**5):05}", _uid(rng)
    amounts = {"cpu": "8", "memory": "64Gi", **{name: str(units) for name, units in limits.items()}}
    environment = {
        "MODEL_DIR": f"/data/models/{job}",
        "CHECKPOINT_DIR": f"/data/checkpoints/{job}",
        "NCCL_DEBUG": "WARN",
        "OMP_NUM_THREADS": "8",
        "MASTER_ADDR": f"{job}-0.{job}",
        "MASTER_PORT": "29500",
    }
    main = _container("main", "trainer:2.4.1", amounts) | {
        "command": ["python", "-m", "trainer.run"],
        "args": ["--epochs=40", "--batch-size=256", "--precision=bf16", f"--seed={rng.randrange(1000)}"],
        "env": [{"name": name, "value": value} for name, value in environment.items()],
        "ports": [{"name": "metrics", "containerPort": 9090, "protocol": "TCP"}],
    }
    fetch = _container("fetch-data", "fetcher:1.9.0", {"cpu": "500m", "memory": "1Gi"})
    token_sources = [
        {"serviceAccountToken": {"expirationSeconds": 3607, "path": "token"}},
        {"configMap": {"name": "kube-root-ca.crt", "items": [{"key": "ca.crt", "path": "ca.crt"}]}},
    ]
    spec: Json = {
        "volumes": [
            {"name": "data", "persistentVolumeClaim": {"claimName": "datasets"}},
            {"name": "kube-api-access", "projected": {"sources": token_sources, "defaultMode": 420}},
        ],
        "initContainers": [fetch],
        "containers": [main],
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": 30,
        "dnsPolicy": "ClusterFirst",
        "serviceAccountName": "default",
        "securityContext": {"runAsNonRoot": True, "runAsUser": 1000},
        "schedulerName": "batch-scheduler" if rng.random() < 0.1 else "default-scheduler",
        "tolerations": [
            {"key": f"node.kubernetes.io/{state}", "operator": "Exists", "effect": "NoExecute"}
            | {"tolerationSeconds": 300}
            for state in ("not-ready", "unreachable")
        ],
        "priority": 0,
        "enableServiceLinks": True,
        "preemptionPolicy": "PreemptLowerPriority",
    }
    own = {"labelSelector": {"matchLabels": {"job-name": job}}, "topologyKey": "topology.kubernetes.io/zone"}
    if (choice := rng.random()) < 0.1:
        spec["topologySpreadConstraints"] = [{"maxSkew": 2, "whenUnsatisfiable": "DoNotSchedule", **own}]
    elif choice < 0.2:
        spec["affinity"] = {"podAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [own]}}
    owner = {"apiVersion": "batch/v1", "kind": "Job", "name": job, "uid": job_uid, "controller": True}
    metadata = {
        "name": f"{job}-{rng.getrandbits(20):05x}",
        "generateName": f"{job}-",
        "namespace": namespace,
        "labels": {"app": "trainer", "job-name": job, "batch.kubernetes.io/controller-uid": job_uid},
        "annotations": {"prometheus.io/scrape": "true", "prometheus.io/port": "9090"},
        "ownerReferences": [owner],
        "finalizers": ["batch.kubernetes.io/job-tracking"],
    }
    status = {"phase": "Pending", "qosClass": "Guaranteed"}
    return {"kind": "Pod", "apiVersion": "v1", "metadata": metadata, "spec": spec, "status": status}


def _container(name: str, image: str, amounts: Mapping[str, str]) -> Json:
    return {
        "name": name,
        "image": f"registry.example.com/ml/{image}",
        "resources": {"limits": amounts, "requests": amounts},
        "volumeMounts": [
            {"name": "data", "mountPath": "/data"},
            {"name": "kube-api-access", "readOnly": True, "mountPath": _TOKEN_FOLDER},
        ],
        "terminationMessagePath": "/dev/termination-log",
        "terminationMessagePolicy": "File",
        "imagePullPolicy": "IfNotPresent",
    }


def pool(rng: random.Random, name: str, namespace: str, **spec: object) -> Json:
    metadata = {"name": name, "uid": _uid(rng), "generation": 1} | (
        {"namespace": namespace} if namespace else {}
    )
    return {
        "kind": "GPUPool" if namespace else "ClusterGPUPool",
        "apiVersion": _API_VERSION,
        "metadata": metadata,
        "spec": {"provider": "Nvidia", "backend": "DevicePlugin", "resource": {"unit": "Card"}, **spec},
    }


def device(rng: random.Random, model: GpuModel) -> Json:
    """A GPU that is ready, and in no pool."""
    node, address = f"loadtest-node-{rng.randrange(10**4):04}", f"0000:{rng.randrange(16, 256):02x}:00.0"
    mig = {
        "capable": bool(model.profiles),
        "profilesSupported": [profile.name for profile in model.profiles],
        "types": [{"name": profile.name, "count": profile.most} for profile in model.profiles],
    }
    hardware = {
        "uuid": f"GPU-{_uid(rng)}",
        "product": model.product,
        "memoryMiB": model.memory_mib,
        "pci": {"address": address, "vendor": "10de", "device": f"{model.pci_device:04x}", "class": "0302"},
        "mig": mig,
    }
    metadata = {
        "name": names.device_name(node, address),
        "uid": _uid(rng),
        "labels": {names.NODE_LABEL: node},
    }
    status = {
        "nodeName": node,
        "inventoryID": names.inventory_id(node, address),
        "managed": True,
        "state": "Ready",
        "hardware": hardware,
    }
    return {"kind": "GPUDevice", "apiVersion": _API_VERSION, "metadata": metadata, "status": status}
