"""A real control plane on loopback, without root. It leaves no process or file behind."""

import json
import secrets
import socket
import ssl
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import trustme

from gpuplane.kube.http import HttpTransport
from testbed.binaries import control_plane_binaries

START_SECONDS = 120


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


class ControlPlane:
    def __init__(self, folder: Path, stack: ExitStack) -> None:
        self.url = f"https://127.0.0.1:{free_port()}"
        self.authority = trustme.CA()
        self.processes: dict[str, subprocess.Popen[bytes]] = {}
        self._binaries = control_plane_binaries()
        self._folder = folder
        self._stack = stack
        self._headers = {"Authorization": f"Bearer {secrets.token_hex(16)}"}
        self._tls = ssl.create_default_context()
        self.authority.configure_trust(self._tls)

    def transport(self, headers: Mapping[str, str] | None = None) -> HttpTransport:
        """As the cluster's administrator. Call it on a running loop, and close it."""
        return HttpTransport(self.url, headers=lambda: {**self._headers, **(headers or {})}, tls=self._tls)

    def start_garbage_collector(self) -> None:
        """It looks for new kinds only twice a minute, so start it after the CRDs exist."""
        self.authority.cert_pem.write_to_path(str(self._folder / "ca.crt"))
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "test",
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "admin"}}],
            "clusters": [
                {"name": "test", "cluster": {"server": self.url, "certificate-authority": "ca.crt"}}
            ],
            "users": [{"name": "admin", "user": {"token": self._token}}],
        }
        (self._folder / "kubeconfig").write_text(json.dumps(config))
        self._spawn(
            "kube-controller-manager",
            "--kubeconfig=kubeconfig",
            "--controllers=garbage-collector-controller",
            "--leader-elect=false",
            "--secure-port=0",
        )

    @property
    def _token(self) -> str:
        return self._headers["Authorization"].removeprefix("Bearer ")

    def _start(self) -> None:
        etcd, peer = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
        self._spawn(
            "etcd",
            "--data-dir=etcd",
            f"--listen-client-urls={etcd}",
            f"--advertise-client-urls={etcd}",
            f"--listen-peer-urls={peer}",
            f"--initial-advertise-peer-urls={peer}",
            f"--initial-cluster=default={peer}",
        )
        serving = self.authority.issue_cert("127.0.0.1")
        serving.cert_chain_pems[0].write_to_path(str(self._folder / "tls.crt"))
        serving.private_key_pem.write_to_path(str(self._folder / "tls.key"))
        (self._folder / "tokens.csv").write_text(f"{self._token},admin,admin,system:masters\n")
        self._spawn(
            "kube-apiserver",
            f"--etcd-servers={etcd}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            f"--secure-port={self.url.rpartition(':')[2]}",
            "--endpoint-reconciler-type=none",
            "--tls-cert-file=tls.crt",
            "--tls-private-key-file=tls.key",
            "--token-auth-file=tokens.csv",
            "--service-account-key-file=tls.crt",
            "--service-account-signing-key-file=tls.key",
            "--service-account-issuer=https://gpuplane.invalid",
            "--service-cluster-ip-range=10.96.0.0/24",
            # No controller runs that would make service accounts, or lift a new Node's taint.
            "--disable-admission-plugins=ServiceAccount,TaintNodesByCondition",
        )
        self._wait_ready()

    def _spawn(self, program: str, *arguments: str) -> None:
        with (self._folder / f"{program}.log").open("wb") as log:
            process = subprocess.Popen(
                [self._binaries / program, *arguments], cwd=self._folder, stdout=log, stderr=log
            )
        self.processes[program] = process
        # Their state is thrown away, so there is nothing for a graceful stop to save.
        self._stack.callback(process.wait)
        self._stack.callback(process.kill)

    def _wait_ready(self) -> None:
        opener = urllib.request.build_opener(
            urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=self._tls)
        )
        probe = urllib.request.Request(f"{self.url}/readyz", headers=self._headers)
        deadline = time.monotonic() + START_SECONDS
        while time.monotonic() < deadline and all(p.poll() is None for p in self.processes.values()):
            with suppress(OSError), opener.open(probe, timeout=5):
                return
            time.sleep(0.2)
        logs = "\n".join((self._folder / f"{name}.log").read_text()[-2000:] for name in self.processes)
        raise RuntimeError(f"the control plane did not start:\n{logs}")


@contextmanager
def control_plane() -> Iterator[ControlPlane]:
    with ExitStack() as stack:
        plane = ControlPlane(
            Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="gpuplane-"))), stack
        )
        plane._start()
        yield plane
