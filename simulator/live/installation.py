"""The chart in a local control plane, with its Deployments run as local processes.

Each gets the arguments, variables and service account that the chart gives its Pods.
"""

import json
import sys
import time
import urllib.error
import urllib.request
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from gpuplane.admission.manifests import WEBHOOK_SERVICE
from gpuplane.api import names
from gpuplane.api.core import NODE
from gpuplane.api.meta import Kind, Object, ObjectMeta
from gpuplane.kube.client import Client
from gpuplane.kube.http import HttpTransport
from simulator.live.control_plane import START_SECONDS, ControlPlane, write_private
from simulator.live.programs import Program, ProgramFailed, free_port

TOKEN_SECONDS = 366 * 86400
# Only a node with this label gets a Pod of the agent's DaemonSet.
AGENT_POD_LABEL = "sim.gpu.deckhouse.io/agent-in-a-pod"

_SERVICE_ACCOUNT = Kind("v1", "ServiceAccount", "serviceaccounts", Object, namespaced=True)
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def chart_folder() -> Path:
    # A wheel has it inside the package, and a checkout beside it.
    package = Path(__file__).parents[1]
    return package / "chart" if (package / "chart").is_dir() else package.parent / "deploy" / "chart"


class LocalPod:
    """One of our processes, where its Pod would be."""

    def __init__(
        self, plane: ControlPlane, name: str, arguments: list[str], variables: Mapping[str, str]
    ) -> None:
        self.name = name
        self._plane = plane
        self._address = f"127.0.0.1:{free_port()}"
        self._command = [
            sys.executable,
            "-P",
            "-m",
            "gpuplane",
            *arguments,
            "--metrics-address",
            self._address,
        ]
        self._environment = {**plane.environment(), **variables}
        self.start()

    def start(self) -> None:
        self.program: Program = self._plane.start(self.name, self._command, self._environment)

    def get(self, path: str) -> tuple[int, str]:
        """The status and body of /metrics, /healthz or /readyz. The status is 0 if it does not answer."""
        try:
            with _DIRECT.open(f"http://{self._address}{path}", timeout=10) as response:
                return response.status, response.read().decode()
        except urllib.error.HTTPError as refusal:
            with refusal:
                return refusal.code, refusal.read().decode()
        except OSError as error:
            return 0, str(error)

    def wait_ready(self) -> None:
        deadline = time.monotonic() + START_SECONDS
        while (answer := self.get("/readyz"))[0] != 200:
            self.program.check()
            if time.monotonic() > deadline:
                raise ProgramFailed(f"{self.name} did not get ready: {answer[1]}\n{self.program.tail()}")
            time.sleep(0.1)


class Installation:
    def __init__(
        self, plane: ControlPlane, *, values: Mapping[str, Any] = {}, namespace: str = names.SYSTEM_NAMESPACE
    ) -> None:
        """Runs `helm install`, and starts no process."""
        self.plane = plane
        self.namespace = namespace
        self.webhook_port = free_port()
        # No Pods, which on fake nodes would only seem to run.
        local = {
            "controller": {"replicas": 0},
            "webhook": {"replicas": 0, "servicePort": self.webhook_port},
            "agent": {"nodeSelector": {AGENT_POD_LABEL: "true"}},
        }
        files = []
        for name, content in (("values.json", values), ("local-values.json", local)):
            (plane.folder / name).write_bytes(msgspec.json.encode(content))
            # Relative, as helm would split the folder's name at a comma.
            files += ["--values", name]
        plane.run(
            "helm",
            "install",
            "gpuplane",
            chart_folder(),
            "--namespace",
            namespace,
            "--create-namespace",
            *files,
        )
        # The API server then dials loopback, and still checks the certificate against the Service's name.
        loopback = {"spec": {"type": "ExternalName", "externalName": "127.0.0.1"}}
        self._kubectl("patch", "service", WEBHOOK_SERVICE, "--type=merge", "--patch", json.dumps(loopback))
        self._kubectl("wait", "--for=condition=Established", "customresourcedefinitions", "--all")

    def token_file(self, name: str) -> Path:
        return self.plane.folder / f"{name}.token"

    def start_controller(self, name: str = "controller", *flags: str, server: str = "") -> LocalPod:
        """`server` is another way to the API server, such as a proxy."""
        return self._start("deployment/gpuplane-controller", name, list(flags), server)

    def start_webhook(self, name: str = "webhook", *flags: str, server: str = "") -> LocalPod:
        certificates = self.plane.folder / f"{name}-certificates"
        certificates.mkdir(exist_ok=True)
        local = ["--listen", f"127.0.0.1:{self.webhook_port}", "--cert-dir", str(certificates)]
        return self._start("deployment/gpuplane-webhook", name, [*local, *flags], server)

    def start_agent(self, node: str, *flags: str, server: str = "") -> LocalPod:
        """The Node must exist."""
        bound = "--bound-object-kind=Node", f"--bound-object-name={node}"
        arguments = ["--node-name", node, "--host-root", "/", "--pod-name", "", *flags]
        return self._start("daemonset/gpuplane-agent", f"agent-{node}", arguments, server, *bound)

    def wait_admitting(self) -> None:
        """Until the API server trusts the webhook's certificate, and so takes a pool."""
        probe = {
            "apiVersion": f"{names.GROUP}/{names.VERSION}",
            "kind": "ClusterGPUPool",
            "metadata": {"generateName": "probe-"},
            "spec": {"resource": {"unit": "Card"}},
        }
        deadline = time.monotonic() + START_SECONDS
        while True:
            try:
                self.plane.run(
                    "kubectl",
                    "create",
                    "--dry-run=server",
                    "--validate=false",
                    "-f-",
                    stdin=json.dumps(probe),
                )
                return
            except ProgramFailed:
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.1)

    async def agent_transport(self, admin: Client, node: str) -> HttpTransport:
        """As the agent's service account, with a token that names the node, as a Pod's would."""
        bound = {"apiVersion": NODE.api_version, "kind": NODE.name, "name": node}
        request = {"spec": {"expirationSeconds": TOKEN_SECONDS, "boundObjectRef": bound}}
        answer = await admin.post(
            _SERVICE_ACCOUNT, ObjectMeta("gpuplane-agent", self.namespace), "token", request
        )
        return self.plane.transport({"Authorization": f"Bearer {json.loads(answer)['status']['token']}"})

    def _kubectl(self, *arguments: str) -> str:
        return self.plane.run("kubectl", "--namespace", self.namespace, *arguments)

    def _start(self, workload: str, name: str, flags: list[str], server: str, *token_flags: str) -> LocalPod:
        pod = json.loads(self._kubectl("get", workload, "--output=json"))["spec"]["template"]["spec"]
        (container,) = pod["containers"]
        token = self._kubectl(
            "create", "token", pod["serviceAccountName"], f"--duration={TOKEN_SECONDS}s", *token_flags
        )
        write_private(self.token_file(name), token.encode())
        kubeconfig = self.plane.write_kubeconfig(
            self.plane.folder / f"{name}.kubeconfig", {"tokenFile": self.token_file(name).name}, server=server
        )
        fields = {"metadata.namespace": self.namespace, "metadata.name": name}
        variables = {
            entry["name"]: fields.get(entry["valueFrom"]["fieldRef"]["fieldPath"], "")
            if "valueFrom" in entry
            else entry.get("value", "")
            for entry in container.get("env", ())
        }
        return LocalPod(
            self.plane, name, [*container["args"], "--kubeconfig", str(kubeconfig), *flags], variables
        )
