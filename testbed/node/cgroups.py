"""A cgroup of the node's own in each hierarchy, which its cgroup namespace then shows as the root."""

import errno
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

ROOT = Path("/sys/fs/cgroup")
# What a kubelet cannot do without under cgroup v2.
CONTROLLERS = ("cpu", "cpuset", "memory", "pids")
EMPTYING_SECONDS = 30


class Hierarchy(NamedTuple):
    mount_point: Path
    filesystem: str
    # The mount options that select it, under cgroup v1.
    controllers: str
    # The folder of this process's cgroup.
    current: Path

    @property
    def unified(self) -> bool:
        """Whether it has all the controllers. Beside v1 hierarchies, a v2 one has none."""
        return self.filesystem == "cgroup2" and self.mount_point == ROOT


def hierarchies() -> list[Hierarchy]:
    memberships = [line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines()]
    found = {}
    for line in Path("/proc/self/mountinfo").read_text().splitlines():
        mount, _, superblock = line.partition(" - ")
        shown, mount_point = map(Path, mount.split()[3:5])
        filesystem, *_, options = superblock.split()
        if filesystem not in ("cgroup", "cgroup2") or not mount_point.is_relative_to(ROOT):
            continue
        for controllers, path in memberships:
            named = set(controllers.split(",")) <= set(options.split(","))
            if named if filesystem == "cgroup" else not controllers:
                current = mount_point / Path(path).relative_to(shown)
                found[mount_point] = Hierarchy(mount_point, filesystem, controllers, current)
    return list(found.values())


def create(hierarchy: Hierarchy, name: str, undo: ExitStack) -> Path:
    parent = _delegating_ancestor(hierarchy, undo) if hierarchy.unified else hierarchy.current
    cgroup = parent / name
    cgroup.mkdir()
    undo.callback(_remove, cgroup)
    if "cpuset" in hierarchy.controllers.split(","):
        # A new v1 cpuset is empty, and so takes no process.
        for setting in ("cpuset.cpus", "cpuset.mems"):
            (cgroup / setting).write_text((parent / setting).read_text())
    return cgroup


def join(cgroup: Path) -> None:
    (cgroup / "cgroup.procs").write_text("0")


def delegate_root() -> None:
    """Inside the namespace, under v2: a cgroup hands controllers down only if it holds no process itself."""
    (ROOT / "system").mkdir()
    join(ROOT / "system")
    _switch(ROOT, "+", (ROOT / "cgroup.controllers").read_text().split())


def _delegating_ancestor(hierarchy: Hierarchy, undo: ExitStack) -> Path:
    """The nearest cgroup that hands the controllers down, so that as many of our own limits apply as can."""
    cgroup = hierarchy.current
    while True:
        enabled = (cgroup / "cgroup.subtree_control").read_text().split()
        missing = [controller for controller in CONTROLLERS if controller not in enabled]
        if not missing:
            return cgroup
        if cgroup == ROOT:
            _switch(ROOT, "+", missing)
            undo.callback(_withdraw, missing)
            return ROOT
        cgroup = cgroup.parent


def _withdraw(controllers: list[str]) -> None:
    with suppress(OSError):  # Something else has begun to use them.
        _switch(ROOT, "-", controllers)


def _switch(cgroup: Path, sign: str, controllers: list[str]) -> None:
    (cgroup / "cgroup.subtree_control").write_text(" ".join(sign + name for name in controllers))


def _remove(cgroup: Path) -> None:
    for child in cgroup.iterdir():
        if child.is_dir():
            _remove(child)
    deadline = time.monotonic() + EMPTYING_SECONDS
    while True:
        try:
            return cgroup.rmdir()
        except OSError as error:
            # A killed process leaves its cgroup a moment later.
            if error.errno != errno.EBUSY or time.monotonic() > deadline:
                raise
            time.sleep(0.05)
