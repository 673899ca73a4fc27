"""The real executables, against the real API server, under the chart's roles for people."""

import asyncio
import json
import os
import shlex
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

from gpuplane.api import names
from gpuplane.api.core import POD
from gpuplane.api.device import GPU_DEVICE
from tests.support import manifests

pytestmark = pytest.mark.real

SCRIPTS = Path(sys.executable).parent


class Done(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


class Person:
    """Has one role, and a context whose namespace is the visit's."""

    def __init__(self, visit, role, *, everywhere=True):
        self.plane, user = visit.plane, f"{visit.name}-{role}"
        binding = ["clusterrolebinding"] if everywhere else ["rolebinding", "--namespace", visit.name]
        self.plane.run(
            "kubectl", "create", *binding, user, f"--clusterrole=gpuplane-{role}", f"--user={user}"
        )
        config = json.loads(self.plane.kubeconfig.read_text())
        config["users"][0]["user"]["as"] = user
        config["contexts"][0]["context"]["namespace"] = visit.name
        self.kubeconfig = self.plane.folder / f"{user}.kubeconfig"
        self.kubeconfig.write_text(json.dumps(config))

    async def run(self, line, status=0, stdin=""):
        environment = self.plane.environment() | {"KUBECONFIG": str(self.kubeconfig), "COLUMNS": "100"}
        environment["PATH"] = f"{SCRIPTS}{os.pathsep}{environment['PATH']}"
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), asyncio.subprocess.PIPE)
        process = await asyncio.create_subprocess_exec(*shlex.split(line), env=environment, **pipes)
        out, err = await process.communicate(stdin.encode())
        done = Done(process.returncode, out.decode(), err.decode())
        print(f"$ {line}\n{done.out}{done.err}")
        assert (done.status, "Traceback" in done.err) == (status, False)
        return done


async def test_an_admin_assigns_explains_and_repairs_through_kubectl(visit):
    name, gpu = visit.name, visit.device(0)
    await visit.add_node()
    await visit.add_pool(name, name)
    admin = Person(visit, "admin")

    dry = await admin.run(f"gpuplane assign {name} --node {name} --model H100 --count 1 --dry-run -o json")
    assert [(total["before"], total["after"]) for total in dry.json["pools"]] == [(0, 1)]
    assert (await visit.client.get(GPU_DEVICE, gpu)).metadata.annotations == {}
    assert "Assigned 1 GPU" in (await admin.run(f"kubectl gpu assign {name} {gpu} --wait")).out
    assert (await visit.client.get(GPU_DEVICE, gpu)).status.state == "Assigned"

    limits = {names.NAMESPACED_PREFIX + name: "1"}
    await visit.client.create(POD, manifests.pod("first", name, limits))
    await visit.shows(POD, "first", lambda pod: pod.status.phase == "Running", name)
    await visit.client.create(POD, manifests.pod("second", name, limits))
    await visit.shows(POD.view(dict), "second", lambda pod: pod["status"].get("conditions"), name)
    told = await admin.run("kubectl gpu explain pod/second")
    assert "Insufficient" in told.out
    [fix] = [line.strip() for line in told.out.splitlines() if line.startswith("    kubectl gpu")]
    assert fix == f"kubectl gpu assign {name} --count 1"

    dry = await admin.run(f"gpuplane unassign --pool {name} --dry-run")
    assert f"{name}/first  {name}  holds {gpu}" in dry.out
    assert f"  {name}/first" in (await admin.run(f"gpuplane cordon {gpu}")).out
    assert "Cordoned: it takes no new Pods" in (await admin.run(f"gpuplane status --node {name}")).out
    assert (await admin.run(f"gpuplane release-driver {name} -o json")).json["released"]
    assert f"{gpu} is healthy" in (await admin.run(f"gpuplane recheck {gpu}")).out
    told = await admin.run(f"gpuplane explain device {gpu} -o json")
    assert (told.json["holders"], told.json["notes"]) == ([f"{name}/first"], [])
    [cause] = told.json["causes"]
    assert "takes Pods again" in (await admin.run(cause["steps"][0]["command"])).out

    narrowed = (await admin.run(f"gpuplane status assignments --node {name}")).out
    assert "partial" in (await admin.run("gpuplane assign -f - --prune", 2, stdin=narrowed)).err
    assert "no namespace nosuch" in (await admin.run("gpuplane status -n nosuch", 2)).err
    exported = (await admin.run(f"gpuplane status assignments {name}")).out
    grown = exported.replace('["1a:00.0"]', '["1a:00.0", "1d:00.0"]')
    outcome = (await admin.run("gpuplane assign -f - --prune --wait -o json", stdin=grown)).json
    assert (outcome["changes"], outcome["unchanged"]) == (
        [{"device": visit.device(1), "from": "", "to": name}],
        1,
    )
    await visit.shows(POD, "second", lambda pod: pod.status.phase == "Running", name)
    await admin.run(f"gpuplane unassign --pool {name} --wait")
    assert (await visit.client.get(GPU_DEVICE, gpu)).metadata.annotations[names.AUTO_ASSIGN] == "false"


async def test_a_gpu_that_stays_broken_fails_its_recheck(visit):
    await visit.add_node()
    await visit.add_pool(visit.name, nodeSelector={"matchLabels": {"rack": "a"}})
    await visit.annotate(
        0, (await visit.add_pool(f"{visit.name}-b", nodeSelector={"matchLabels": {"a": "b"}}))
    )
    # A slot in which the agent finds no card.
    absent = await visit.client.get(GPU_DEVICE.view(dict), visit.device(3))
    name = names.device_name(visit.name, "0000:ff:00.0")
    absent["status"]["hardware"] |= {"uuid": "GPU-gone", "pci": {"address": "0000:ff:00.0"}}
    await visit.client.create(
        GPU_DEVICE, GPU_DEVICE.manifest(name, metadata={"labels": absent["metadata"]["labels"]})
    )
    await visit.client.patch(GPU_DEVICE, name, {"status": absent["status"]}, subresource="status")
    await visit.shows(GPU_DEVICE, name, lambda device: device.status.state == "Faulted")
    await visit.shows(GPU_DEVICE, visit.device(0), lambda device: device.status.last_pool_ref)

    admin = Person(visit, "admin")
    assert "Absent" in (await admin.run(f"gpuplane recheck {name}", 1)).out
    assert "NodeSelectorMismatch" in (await admin.run(f"gpuplane explain pool {visit.name}-b")).out
    assert "does not have" in (await admin.run(f"gpuplane cordon {name} --until-empty --timeout 1s", 1)).err
    refusal = await admin.run(f"gpuplane assign {visit.name} {visit.device(1)}", 1)
    assert "nothing was changed" in refusal.err


async def test_a_viewer_looks_and_a_tenant_sees_their_own_pools(visit):
    name = visit.name
    await visit.add_node()
    ref = await visit.add_pool(name, name, slices=2)
    await visit.assign(ref, 0)
    await visit.capacity(ref, total=2)
    await visit.add_pool(f"{name}-shared")
    viewer, tenant = Person(visit, "viewer"), Person(visit, "tenant", everywhere=False)

    found = (await viewer.run("gpuplane status -o json")).json
    assert found["summary"]["gpus"] >= 4
    assert {name, f"{name}-shared"} <= {pool["name"] for pool in found["pools"]}
    told = await viewer.run(f"gpuplane explain device {visit.device(0)}")
    assert "is serving" in told.out
    assert "you may not read" in told.out
    assert "forbidden" in (await viewer.run(f"gpuplane assign {name} {visit.device(1)}", 1)).out

    assert [pool["name"] for pool in (await tenant.run("kubectl gpu status -o json")).json["pools"]] == [name]
    assert "is serving" in (await tenant.run(f"gpuplane explain pool {name}")).out
    assert "gpuplane-viewer" in (await tenant.run("gpuplane status devices", 1)).err
    assert f"did you mean {name}?" in (await tenant.run(f"gpuplane status --pool {name}x", 2)).err
    assert "refused the request" in (await viewer.run("gpuplane status devices -l 'a in'", 2)).err
