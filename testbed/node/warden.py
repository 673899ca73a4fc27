"""Makes the node's folder, cgroups and namespaces, and removes them once its standard input ends.

It is a process in a session of its own, and that input ends however the test does, so even a test that
is killed leaves nothing. It answers on standard output, a line of JSON at a time: first with the folder,
and then, through the node's first process, to each request.
"""

import json
import os
import signal
import socket
import sys
import tempfile
import traceback
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from testbed.node import cgroups, syscalls
from testbed.node.syscalls import BIND, PRIVATE, RECURSIVE, SHARED, mount
from testbed.storage.scratch import SCRATCH_PREFIX, mounts_under

# A kubelet sets these, and no namespace covers them.
GLOBAL_SYSCTLS = (
    "vm/overcommit_memory",
    "vm/panic_on_oom",
    "kernel/panic",
    "kernel/panic_on_oops",
    "kernel/keys/root_maxkeys",
    "kernel/keys/root_maxbytes",
)
# Folders of the node that the test sees too, by their names in the node's folder.
SHARED_FOLDERS = {"kubelet": "/var/lib/kubelet", "log": "/var/log"}


def main(hostname: str) -> None:
    with ExitStack() as undo:
        try:
            # Short, because a Unix socket's path must be.
            folder = Path(undo.enter_context(tempfile.TemporaryDirectory(prefix="gpuplane-", dir="/tmp")))
            own = {h: cgroups.create(h, folder.name, undo) for h in cgroups.hierarchies()}
            syscalls.unshare(syscalls.NEW_PID)
        except OSError as error:
            _answer({"error": str(error)})
            return
        first = os.fork()
        if first == 0:
            try:
                _be_first_process(folder, hostname, own)
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(0)
        for stop in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(stop, lambda *_: _kill(first))
        # When a PID namespace's first process ends, the kernel ends the others, and their mounts go too.
        os.waitpid(first, 0)
        for stop in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(stop, signal.SIG_IGN)


def _be_first_process(folder: Path, hostname: str, own: dict[cgroups.Hierarchy, Path]) -> None:
    try:
        outer_pid = int(Path("/proc/self").readlink().name)
        for cgroup in own.values():
            cgroups.join(cgroup)
        syscalls.unshare(
            syscalls.NEW_MOUNT | syscalls.NEW_CGROUP | syscalls.NEW_UTS | syscalls.NEW_IPC | syscalls.NEW_NET
        )
        socket.sethostname(hostname)
        _mount_all(folder, list(own))
    except OSError as error:
        _answer({"error": str(error)})
        return
    _answer({"folder": str(folder), "pid": outer_pid})
    _serve()


def _mount_all(folder: Path, hierarchies: list[cgroups.Hierarchy]) -> None:
    mount("", "/", flags=RECURSIVE | PRIVATE)
    mount("proc", "/proc", "proc")
    _drop_other_tests_volumes()
    for sysctl in GLOBAL_SYSCTLS:
        real, copy = Path("/proc/sys", sysctl), folder / sysctl.replace("/", ".")
        if real.exists():
            copy.write_text(real.read_text())
            mount(copy, real, flags=BIND)
    for private in ("/run", "/var/lib"):
        mount("tmpfs", private, "tmpfs", options="mode=755")
    for name, path in SHARED_FOLDERS.items():
        (folder / name).mkdir()
        Path(path).mkdir(exist_ok=True)
        mount(folder / name, path, flags=BIND)
    _mount_cgroups(hierarchies)
    # Mount propagation needs this. The peer groups are new, so nothing reaches the machine's own mounts.
    mount("", "/", flags=RECURSIVE | SHARED)


def _drop_other_tests_volumes() -> None:
    """The new namespace has a copy of each mount, which would keep its device open after its own unmount."""
    scratch = Path(tempfile.gettempdir()).resolve() / SCRATCH_PREFIX
    for point in reversed(mounts_under(str(scratch))):
        with suppress(OSError):
            syscalls.detach(Path(point))


def _mount_cgroups(hierarchies: list[cgroups.Hierarchy]) -> None:
    aliases = {path: path.readlink() for path in cgroups.ROOT.iterdir() if path.is_symlink()}
    # The kubelet reads the mount table, so the machine's own must be gone from it, not just covered.
    syscalls.detach(cgroups.ROOT)
    if any(hierarchy.unified for hierarchy in hierarchies):
        mount("cgroup2", cgroups.ROOT, "cgroup2")
        cgroups.delegate_root()
        return
    mount("tmpfs", cgroups.ROOT, "tmpfs", options="mode=755")
    for hierarchy in hierarchies:
        hierarchy.mount_point.mkdir()
        mount("cgroup", hierarchy.mount_point, hierarchy.filesystem, options=hierarchy.controllers)
    for alias, target in aliases.items():
        alias.symlink_to(target)


def _serve() -> None:
    statuses: dict[int, int] = {}

    def reap(*_: object) -> None:
        with suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                statuses[ended[0]] = os.waitstatus_to_exitcode(ended[1])

    signal.signal(signal.SIGCHLD, reap)
    for line in sys.stdin:
        match json.loads(line):
            case ["start", command, environment, log]:
                streams = [
                    (os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0),
                    (os.POSIX_SPAWN_OPEN, 1, log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600),
                    (os.POSIX_SPAWN_DUP2, 1, 2),
                ]
                _answer(os.posix_spawn(command[0], command, environment, file_actions=streams))
            case ["status", pid]:
                _answer(statuses.get(pid))
            case ["kill", pid]:
                _kill(pid)
                _answer(None)


def _kill(pid: int) -> None:
    with suppress(ProcessLookupError):
        os.kill(pid, signal.SIGKILL)


def _answer(value: Any) -> None:
    print(json.dumps(value), flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
