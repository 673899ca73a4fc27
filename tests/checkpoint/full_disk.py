"""`full_disk CRIU FOLDER` saves a job to a small tmpfs, in a mount namespace of its own."""

import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from testbed.node.syscalls import NEW_MOUNT, PRIVATE, RECURSIVE, detach, mount, unshare
from testbed.storage.scratch import SCRATCH_PREFIX, mounts_under
from tests.checkpoint.lab import SMALL, Lab

REMOUNT = 0x20

unshare(NEW_MOUNT)
mount("", "/", flags=RECURSIVE | PRIVATE)
# Our copy of another test's mount would keep its device open after its own unmount.
for point in reversed(mounts_under(str(Path(tempfile.gettempdir()).resolve() / SCRATCH_PREFIX))):
    with suppress(OSError):
        detach(Path(point))

criu, folder = map(Path, sys.argv[1:])
disk = folder / "disk"
disk.mkdir()
mount("tmpfs", disk, "tmpfs", options="size=1m,mode=700")
with Lab(folder, criu) as rig:
    rig.start_gpu()
    pid = rig.start_job(*SMALL)
    # The job has 2 MiB on the GPU, and some 20 MiB in all.
    for size, reason in ("1m", "could not write"), ("6m", "CRIU could not dump"):
        mount("tmpfs", disk, "tmpfs", REMOUNT, f"size={size}")
        code, errors = rig.attempt("save", pid, disk / "saved")
        assert code == 1 and reason in errors and "No space left on device" in errors, errors
        assert not list(disk.iterdir())
    mount("tmpfs", disk, "tmpfs", REMOUNT, "size=128m")
    rig.run("save", str(pid), disk / "saved", "--leave-running")
    result = rig.finish(pid)
    assert result == rig.finish(rig.start_job(*SMALL))
    rig.run("restore", disk / "saved")
    assert rig.finish(pid) == result
