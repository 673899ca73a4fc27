"""A folder for one test, after which whatever refers to it is removed: processes, mounts and loop devices."""

import os
import re
import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from agent.storage.export.loop import stays

SCRATCH_PREFIX = "lun-"
_PATIENCE = 20


@contextmanager
def scratch_folder() -> Iterator[Path]:
    # Short, because Unix sockets go under it.
    folder = Path(tempfile.mkdtemp(prefix=SCRATCH_PREFIX)).resolve()
    try:
        yield folder
    finally:
        clear(folder)
        shutil.rmtree(folder)


def clear(folder: Path) -> None:
    """Ends the processes last: a file system needs its storage daemon to unmount."""
    deadline = time.monotonic() + _PATIENCE
    while left := leftovers(folder):
        if time.monotonic() > deadline:
            raise RuntimeError(f"could not remove {left}")
        processes = _processes(folder)
        for process in processes:
            with suppress(psutil.Error):
                process.resume()
        # Before the unmounts, after which a device on a FUSE export no longer shows that it is ours.
        for device in _loops(folder):
            if stays(Path(device)) and device in _loops(folder):
                _attempt("losetup", "--detach", device)
        for mount in reversed(mounts_under(f"{folder}/")):
            _attempt("umount", "--lazy", "--no-canonicalize", mount)
        for process in processes:
            with suppress(psutil.Error):
                process.kill()
        time.sleep(0.01)


def leftovers(folder: Path) -> list[str]:
    return [
        *(f"process {process.pid}" for process in _processes(folder)),
        *mounts_under(f"{folder}/"),
        *_loops(folder),
    ]


def _attempt(*command: str) -> None:
    # One that waits for a stuck daemon is freed when that is killed.
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    with suppress(subprocess.TimeoutExpired):
        process.wait(3)


def _processes(folder: Path) -> list[psutil.Process]:
    mention = re.compile(re.escape(str(folder)) + r"(?!\w)")
    found = psutil.process_iter(["cmdline"])
    return [p for p in found if p.pid != os.getpid() and mention.search(" ".join(p.info["cmdline"] or ()))]


def mounts_under(start: str) -> list[str]:
    points = (line.split()[4] for line in Path("/proc/self/mountinfo").read_text().splitlines())
    plain = (re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), point) for point in points)
    return [point.removesuffix("//deleted") for point in plain if point.startswith(start)]


def _loops(folder: Path) -> list[str]:
    found = []
    for backing in Path("/sys/block").glob("loop*/loop/backing_file"):
        with suppress(OSError):
            if backing.read_text().startswith(f"{folder}/"):
                found.append(f"/dev/{backing.parts[3]}")
    return found
