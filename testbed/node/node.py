"""containerd and a kubelet in a sandbox, as a node of a control plane in the same network."""

import json
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from simulator.live.binaries import fetch, kubernetes_binaries
from simulator.live.control_plane import DRA_GATE, ControlPlane, control_plane
from simulator.live.programs import ProgramFailed
from testbed.node import debian
from testbed.node.images import BUSYBOX, Image, busybox_image
from testbed.node.sandbox import Sandbox, sandbox

NODE_NAME = "node-1"
START_SECONDS = 120
# These exist only in the sandbox's network, which has no way out. There is no kube-proxy, so the API
# server listens on the `kubernetes` Service's own address, and calls webhooks at their Pods' addresses.
API_ADDRESS = "10.96.0.1"
NODE_ADDRESS = "10.97.0.1"
POD_NETWORK = "10.98.0.0/24"
API_FLAGS = ("--enable-aggregator-routing", "--kubelet-preferred-address-types=InternalIP")
CONTAINERD_SOCKET = "/run/containerd/containerd.sock"

KUBELET_CONFIG = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "address": NODE_ADDRESS,
    "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
    "authorization": {"mode": "AlwaysAllow"},
    "containerRuntimeEndpoint": f"unix://{CONTAINERD_SOCKET}",
    "cgroupDriver": "cgroupfs",
    "featureGates": {DRA_GATE: True},
    "failSwapOn": False,
    "makeIPTablesUtilChains": False,
    "oomScoreAdj": 0,
    "resolvConf": "",
    "volumePluginDir": "/var/lib/volume-plugins",
    # The machine's disk and memory are not the node's to manage, and no image could be pulled again.
    "evictionHard": {"memory.available": "0%"},
    "imageGCHighThresholdPercent": 100,
    "localStorageCapacityIsolation": False,
    # The default is 10 s, which each test of allocatable would wait for.
    "nodeStatusUpdateFrequency": "250ms",
}


class Programs(NamedTuple):
    """Folders of them."""

    kubernetes: Path
    runc: Path
    cni: Path
    debian: Path


def fetch_programs() -> Programs:
    """Raises `Unavailable`. Call it outside the sandbox's network, from which nothing can be fetched."""
    runtime = fetch("container-runtime", ("runc==1.4.1", "cni-plugins==1.3.0"))
    # Debian 12's own containerd, 1.6, silently ignores CDI.
    unpacked = debian.unpacked(("containerd", "busybox-static"))
    return Programs(kubernetes_binaries(), runtime, runtime.parent / "lib/cni", unpacked / "usr/bin")


class RealNode:
    name = NODE_NAME

    def __init__(self, box: Sandbox, plane: ControlPlane, programs: Programs) -> None:
        self.sandbox = box
        self.plane = plane
        # The node's /var/lib/kubelet, for a device plugin that runs outside the node.
        self.kubelet_dir = box.folder / "kubelet"
        self.busybox = programs.debian / "busybox"
        self._programs = programs
        self._running: dict[str, int] = {}

    def load(self, image: Image) -> None:
        archive = self.sandbox.folder / "image.tar"
        image.write(archive)
        self._images("import", archive)
        archive.unlink()

    def tag(self, image: str, other_name: str) -> None:
        self._images("tag", image, other_name)

    def start_kubelet(self) -> None:
        config = self.sandbox.folder / "kubelet.json"
        config.write_text(json.dumps(KUBELET_CONFIG))
        self._running["kubelet"] = self.sandbox.start(
            self._programs.kubernetes / "kubelet",
            f"--config={config}",
            f"--kubeconfig={self.plane.kubeconfig}",
            f"--node-ip={NODE_ADDRESS}",
            "--v=2",
        )

    def stop_kubelet(self) -> None:
        self.sandbox.kill(self._running.pop("kubelet"))

    def restart_kubelet(self) -> None:
        self.stop_kubelet()
        self.start_kubelet()

    def check(self) -> None:
        """Raises if any program of the node or its control plane has ended."""
        self.plane.check()
        for name, pid in self._running.items():
            if (status := self.sandbox.status(pid)) is not None:
                raise RuntimeError(
                    f"{name} ended with {status}:\n{self.sandbox.log(name).read_text()[-3000:]}"
                )

    def complaints(self) -> list[str]:
        """The kubelet's latest warnings and errors."""
        lines = self.sandbox.log("kubelet").read_text(errors="replace").splitlines()
        return [line for line in lines if line.startswith(("W", "E", "F"))][-20:]

    def _images(self, *arguments: str | Path) -> None:
        self.sandbox.run(
            self._programs.debian / "ctr", "--connect-timeout=60s", "--namespace=k8s.io", "images", *arguments
        )

    def _wait_usable(self) -> None:
        """The controller manager lifts a new Node's taint, and makes what a Pod's token needs."""
        deadline = time.monotonic() + START_SECONDS
        wanted = f"node/{self.name}", "serviceaccount/default", "configmap/kube-root-ca.crt"
        while time.monotonic() < deadline:
            self.check()
            with suppress(ProgramFailed):
                node = json.loads(self.plane.run("kubectl", "get", *wanted, "--output=json"))["items"][0]
                if not node["spec"].get("taints"):
                    return
            time.sleep(0.5)
        raise TimeoutError("\n".join(["the node did not get ready:", *self.complaints()]))

    def _start_containerd(self) -> None:
        networks = self.sandbox.folder / "cni"
        networks.mkdir()
        addresses = {"type": "host-local", "subnet": POD_NETWORK, "routes": [{"dst": "0.0.0.0/0"}]}
        network = {"cniVersion": "1.0.0", "name": "pods", "plugins": [{"type": "ptp", "ipam": addresses}]}
        (networks / "pods.conflist").write_text(json.dumps(network))
        config = self.sandbox.folder / "containerd.toml"
        config.write_text(
            f"""
            version = 2
            # It would make /opt/containerd on the machine.
            disabled_plugins = ["io.containerd.internal.v1.opt"]
            [plugins."io.containerd.grpc.v1.cri"]
            sandbox_image = "{BUSYBOX}"
            # Without CAP_SYS_RESOURCE, a sandbox dies when its score is lowered.
            restrict_oom_score_adj = true
            disable_apparmor = true
            enable_cdi = true
            cdi_spec_dirs = ["/var/run/cdi"]
            [plugins."io.containerd.grpc.v1.cri".cni]
            bin_dir = {json.dumps(str(self._programs.cni), ensure_ascii=False)}
            conf_dir = "{networks}"
            """
        )
        folders = self._programs.debian, self._programs.runc, "/usr/sbin", "/usr/bin", "/sbin", "/bin"
        self.sandbox.environment = {"PATH": ":".join(map(str, folders))}
        self._running["containerd"] = self.sandbox.start(
            self._programs.debian / "containerd", "--config", config
        )


@contextmanager
def real_node(api_flags: Sequence[str] = API_FLAGS) -> Iterator[RealNode]:
    """The one, ready node of a whole control plane, which answers only within `node.sandbox.network()`.

    Raises `Unavailable` if this machine cannot run one.
    """
    with ExitStack() as stack:
        box = stack.enter_context(sandbox(NODE_NAME))
        programs = fetch_programs()
        box.run(programs.debian / "busybox", "ip", "link", "set", "lo", "up")
        for address in (API_ADDRESS, NODE_ADDRESS):
            box.run(programs.debian / "busybox", "ip", "address", "add", f"{address}/32", "dev", "lo")
        (box.folder / "plane").mkdir()
        with box.network():
            plane = stack.enter_context(
                control_plane(box.folder / "plane", address=API_ADDRESS, port=443, flags=api_flags)
            )
            plane.start_scheduler()
            plane.start_controller_manager()
            node = RealNode(box, plane, programs)
            node._start_containerd()
            node.load(busybox_image(node.busybox))
            node.start_kubelet()
            node._wait_usable()
        yield node
