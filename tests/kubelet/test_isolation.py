"""The real node leaves the machine as it found it, however the test that made it ends."""

import asyncio
import os
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from simulator.live.binaries import Unavailable
from testbed.node.node import fetch_programs
from testbed.node.product_image import CHECKOUT
from testbed.node.sandbox import sandbox
from testbed.storage.scratch import SCRATCH_PREFIX
from testbed.waiting import eventually

RUN_A_POD = """
import signal
from testbed.node.images import BUSYBOX
from testbed.node.node import real_node

signal.signal(signal.SIGINT, signal.default_int_handler)
with real_node() as node, node.sandbox.network():
    node.plane.run("kubectl", "run", "waiting", f"--image={BUSYBOX}")
    node.plane.run("kubectl", "wait", "pod/waiting", "--for=condition=Ready", "--timeout=2m")
    print(node.sandbox.folder, flush=True)
    signal.pause()
"""
# What a kubelet, containerd or a network plugin changes, if it is let.
SYSCTLS = ["vm/overcommit_memory", "vm/panic_on_oom", "kernel/panic*", "kernel/keys/*", "net/ipv4/ip_forward"]
FOLDERS = ["/etc/cni", "/opt/containerd", "/run/containerd", "/run/netns", "/usr/libexec/kubernetes"]
FOLDERS += [f"/var/{name}" for name in ("lib/cni", "lib/containerd", "lib/kubelet", "log/pods")]


def machine_state():
    # The storage tests of other workers mount and unmount their volumes meanwhile.
    scratch = str(Path(tempfile.gettempdir()).resolve() / SCRATCH_PREFIX)
    mounts = Path("/proc/self/mountinfo").read_text().splitlines()
    return {
        "sysctls": {path: path.read_text() for name in SYSCTLS for path in Path("/proc/sys").glob(name)},
        "folders": [folder for folder in FOLDERS if Path(folder).exists()],
        "mounts": [mount for mount in mounts if not mount.split()[4].startswith(scratch)],
        "interfaces": psutil.net_if_addrs(),
        "hostname": socket.gethostname(),
    }


def cgroups_named(name):
    return [folder for folder, _, _ in os.walk("/sys/fs/cgroup") if Path(folder).name == name]


def alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


@pytest.fixture
def able_machine():
    try:
        with sandbox("probe"):
            fetch_programs()
    except Unavailable as error:
        pytest.skip(str(error))


@pytest.mark.kubelet
@pytest.mark.usefixtures("able_machine")
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL], ids=["interrupted", "killed"])
async def test_a_node_with_a_running_pod_leaves_nothing(stop):
    before = machine_state()
    test = await asyncio.create_subprocess_exec(
        sys.executable, "-c", RUN_A_POD, cwd=CHECKOUT, stdout=subprocess.PIPE, start_new_session=True
    )
    try:
        line = await test.stdout.readline()
        assert line, "the node did not start"
        folder = Path(line.decode().strip())
        processes = psutil.Process(test.pid).children(recursive=True)
        assert {"etcd", "kubelet", "containerd", "sleep"} <= {p.name() for p in processes if alive(p)}
        assert cgroups_named(folder.name)
        assert machine_state() == before
    finally:
        with suppress(ProcessLookupError):
            os.killpg(test.pid, stop)  # As a terminal does.
        await test.wait()

    await eventually(lambda: not any(map(alive, processes)))
    assert not await asyncio.to_thread(folder.exists)
    assert cgroups_named(folder.name) == []
    assert machine_state() == before


@pytest.mark.kubelet
@pytest.mark.usefixtures("able_machine")
def test_a_root_that_may_not_make_namespaces_is_told_why():
    script = "from testbed.node.sandbox import sandbox; sandbox('n').__enter__()"
    command = ["setpriv", "--bounding-set=-sys_admin", "--inh-caps=-sys_admin", sys.executable, "-c", script]
    done = subprocess.run(command, cwd=CHECKOUT, capture_output=True, text=True, check=False)
    assert "Unavailable: cannot make namespaces" in done.stderr and "unshare" in done.stderr


def test_a_user_who_is_not_root_is_told_why(monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    with pytest.raises(Unavailable, match="needs root"), sandbox("n"):
        pass
