"""A real control plane with RBAC, without root. It leaves no process behind."""

import json
import os
import secrets
import ssl
import subprocess
import tempfile
import time
import urllib.request
from base64 import b64encode
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import trustme

from gpuplane.admission.manifests import SCHEDULER_USER
from gpuplane.kube.http import HttpTransport
from simulator.live.binaries import kubernetes_binaries
from simulator.live.programs import Program, ProgramFailed, free_port

START_SECONDS = 120
# The defaults, 20 to 50 a second, would make these two the slowest part of a fleet.
_QPS, _BURST = 500, 1000
# DRA pools need it, and Kubernetes 1.34 has it off. A kubelet needs it too.
DRA_GATE = "DRAExtendedResource"


class ControlPlane:
    def __init__(self, folder: Path, stack: ExitStack, address: str, port: int, binaries: Path) -> None:
        self.folder = folder
        self.url = f"https://{address}:{port}"
        self.binaries = binaries
        self.authority = trustme.CA()
        self.programs: dict[str, Program] = {}
        self._stack = stack
        self._gates = ""
        self._address, self._port = address, port
        self._token, self._scheduler_token = secrets.token_hex(16), secrets.token_hex(16)
        self._headers = {"Authorization": f"Bearer {self._token}"}
        self.tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        self.authority.configure_trust(self.tls)
        # The cluster's administrator.
        self.kubeconfig = self.write_kubeconfig(folder / "admin.kubeconfig", {"token": self._token})

    def transport(self, headers: Mapping[str, str] | None = None) -> HttpTransport:
        """As the administrator, unless `headers` say otherwise. Call it on a running loop, and close it."""
        return HttpTransport(self.url, headers=lambda: {**self._headers, **(headers or {})}, tls=self.tls)

    def write_kubeconfig(self, path: Path, user: Mapping[str, str], *, server: str = "") -> Path:
        authority = b64encode(self.authority.cert_pem.bytes()).decode()
        cluster = {"server": server or self.url, "certificate-authority-data": authority}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "gpuplane-sim",
            "contexts": [{"name": "gpuplane-sim", "context": {"cluster": "gpuplane-sim", "user": path.stem}}],
            "clusters": [{"name": "gpuplane-sim", "cluster": cluster}],
            "users": [{"name": path.stem, "user": user}],
        }
        write_private(path, json.dumps(config, indent=2).encode())
        return path

    def environment(self) -> dict[str, str]:
        """For kubectl and helm: this cluster alone, and none of the user's own settings or caches."""
        inherited = {
            key: value
            for key, value in os.environ.items()
            if not key.startswith(("HELM_", "KUBE", "GPUPLANE_")) and not key.lower().endswith("_proxy")
        }
        return inherited | {
            "PATH": f"{self.binaries}{os.pathsep}{os.environ.get('PATH', os.defpath)}",
            "KUBECONFIG": str(self.kubeconfig),
            "KUBECACHEDIR": str(self.folder / "cache"),
            **{f"HELM_{kind}_HOME": str(self.folder / "helm") for kind in ("CACHE", "CONFIG", "DATA")},
        }

    def run(self, program: str, *arguments: str | Path, stdin: str = "") -> str:
        """kubectl or helm, as the administrator. Returns its output, or raises `ProgramFailed`."""
        done = subprocess.run(
            [self.binaries / program, "--kubeconfig", self.kubeconfig, *arguments],
            cwd=self.folder,
            env=self.environment(),
            input=stdin,
            capture_output=True,
            text=True,
            check=False,
        )
        if done.returncode:
            raise ProgramFailed(f"{program} {' '.join(map(str, arguments))}: {done.stderr.strip()}")
        return done.stdout

    def start_scheduler(self, profiles: Sequence[str] = ()) -> None:
        """`profiles` are the scheduler names that it answers to besides the default."""
        config = {
            "apiVersion": "kubescheduler.config.k8s.io/v1",
            "kind": "KubeSchedulerConfiguration",
            # With a file, it ignores the flags for these.
            "clientConnection": {"kubeconfig": "scheduler.kubeconfig", "qps": _QPS, "burst": _BURST},
            "profiles": [{"schedulerName": name} for name in ("default-scheduler", *profiles)],
        }
        self.write_kubeconfig(self.folder / "scheduler.kubeconfig", {"token": self._scheduler_token})
        write_private(self.folder / "scheduler.json", json.dumps(config).encode())
        self._start_client("kube-scheduler", "--config=scheduler.json")

    def start_controller_manager(self, controllers: str = "*") -> None:
        """Its garbage collector looks for new kinds only twice a minute, so start it after the CRDs exist."""
        self._start_client(
            "kube-controller-manager",
            "--kubeconfig=admin.kubeconfig",
            f"--kube-api-qps={_QPS}",
            f"--kube-api-burst={_BURST}",
            f"--controllers={controllers}",
            "--root-ca-file=ca.crt",
            "--flex-volume-plugin-dir=volume-plugins",
        )

    def start(
        self, name: str, command: Sequence[str | Path], env: Mapping[str, str] | None = None
    ) -> Program:
        """A program that ends with the control plane."""
        program = self.programs[name] = Program(name, command, folder=self.folder, env=env)
        # Their state is thrown away, so there is nothing for a graceful stop to save.
        self._stack.callback(program.kill)
        return program

    def check(self) -> None:
        """Raises `ProgramFailed` if any program has ended."""
        for program in self.programs.values():
            program.check()

    def _start_client(self, name: str, *flags: str) -> None:
        common = "--leader-elect=false", "--secure-port=0", self._gates
        self.start(name, [self.binaries / name, *common, *flags], self.environment())

    def _start(self, flags: Sequence[str], *, dra: bool) -> None:
        self._gates = f"--feature-gates={DRA_GATE}={json.dumps(dra)}"
        self._write_secrets()
        etcd = self._start_etcd()
        command: list[str | Path] = [
            self.binaries / "kube-apiserver",
            f"--etcd-servers={etcd}",
            "--etcd-cafile=etcd-ca.crt",
            "--etcd-certfile=etcd.pem",
            "--etcd-keyfile=etcd.pem",
            f"--bind-address={self._address}",
            f"--advertise-address={self._address}",
            f"--secure-port={self._port}",
            "--endpoint-reconciler-type=none",
            "--tls-cert-file=tls.crt",
            "--tls-private-key-file=tls.key",
            "--token-auth-file=tokens.csv",
            "--authorization-mode=RBAC",
            "--allow-privileged=true",
            "--service-account-key-file=tls.crt",
            "--service-account-signing-key-file=tls.key",
            "--service-account-issuer=https://gpuplane.invalid",
            "--service-cluster-ip-range=10.96.0.0/16",
            self._gates,
            *flags,
        ]
        self.start("kube-apiserver", command, self.environment())
        self._wait_ready()

    def _write_secrets(self) -> None:
        serving = self.authority.issue_cert(self._address, "127.0.0.1", "kubernetes.default.svc")
        # An authority of its own: other users of this machine can reach a loopback port too.
        etcd = trustme.CA()
        # The scheduler has its usual name and rights: the policies on claims go by that name.
        users = (
            f"{self._token},admin,admin,system:masters\n{self._scheduler_token},{SCHEDULER_USER},scheduler\n"
        )
        for name, content in {
            "ca.crt": self.authority.cert_pem.bytes(),
            "tls.crt": serving.cert_chain_pems[0].bytes(),
            "tls.key": serving.private_key_pem.bytes(),
            "tokens.csv": users.encode(),
            "etcd-ca.crt": etcd.cert_pem.bytes(),
            "etcd.pem": etcd.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.bytes(),
        }.items():
            write_private(self.folder / name, content)

    def _start_etcd(self) -> str:
        clients, peers = (f"https://127.0.0.1:{free_port()}" for _ in range(2))
        tls = "cert-file=etcd.pem", "key-file=etcd.pem", "trusted-ca-file=etcd-ca.crt", "client-cert-auth"
        command: list[str | Path] = [
            self.binaries / "etcd",
            "--data-dir=etcd",
            f"--listen-client-urls={clients}",
            f"--advertise-client-urls={clients}",
            f"--listen-peer-urls={peers}",
            f"--initial-advertise-peer-urls={peers}",
            f"--initial-cluster=default={peers}",
            f"--quota-backend-bytes={8 << 30}",
            *(f"--{side}{flag}" for side in ("", "peer-") for flag in tls),
        ]
        self.start("etcd", command, {"ETCD_UNSUPPORTED_ARCH": "arm64"})
        return clients

    def _wait_ready(self) -> None:
        opener = urllib.request.build_opener(
            urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=self.tls)
        )
        probe = urllib.request.Request(f"{self.url}/readyz", headers=self._headers)
        deadline = time.monotonic() + START_SECONDS
        while time.monotonic() < deadline:
            self.check()
            with suppress(OSError), opener.open(probe, timeout=5):
                return
            time.sleep(0.2)
        raise ProgramFailed(f"the API server did not get ready:\n{self.programs['kube-apiserver'].tail()}")


def write_private(path: Path, content: bytes) -> None:
    """Readable by its owner alone, and replaced in one step."""
    handle, draft = tempfile.mkstemp(dir=path.parent)
    with os.fdopen(handle, "wb") as file:
        file.write(content)
    Path(draft).replace(path)


@contextmanager
def control_plane(
    folder: Path | None = None,
    *,
    address: str = "127.0.0.1",
    port: int = 0,
    flags: Sequence[str] = (),
    binaries: Path | None = None,
    dra: bool = True,
) -> Iterator[ControlPlane]:
    """etcd and the API server, with more `flags` for it. With no `folder`, they leave no file behind.

    `dra` sets `DRA_GATE` on the API server, and on the scheduler and controller manager that follow.
    """
    with ExitStack() as stack:
        folder = folder or Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="gpuplane-")))
        plane = ControlPlane(
            folder.absolute(), stack, address, port or free_port(), binaries or kubernetes_binaries()
        )
        plane._start(flags, dra=dra)
        yield plane


# For an API server that runs with no controller manager to make service accounts, or to lift a
# new Node's taint.
WITHOUT_CONTROLLERS = ("--disable-admission-plugins=ServiceAccount,TaintNodesByCondition",)
