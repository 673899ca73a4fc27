"""Fetches the control plane's programs from conda-forge, once, into the user's cache."""

import asyncio
import fcntl
import os
import platform
import subprocess
import sys
from pathlib import Path

KUBERNETES = "1.34.3"
PACKAGES = [f"kubernetes-server=={KUBERNETES}", "etcd==3.4.16"]


class Unavailable(Exception):
    """This machine cannot get or run the real components."""


def control_plane_binaries() -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "gpuplane"
    prefix = cache / f"kubernetes-{KUBERNETES}-{platform.machine()}"
    complete = prefix / ".complete"
    cache.mkdir(parents=True, exist_ok=True)
    with (cache / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not complete.exists():
            # In a process of its own, so that the installer's native threads end with it.
            done = subprocess.run(
                [sys.executable, __file__, prefix], capture_output=True, text=True, check=False
            )
            if not complete.exists():
                raise Unavailable(f"could not fetch {' and '.join(PACKAGES)}: {done.stderr.strip()[-500:]}")
    return prefix / "bin"


async def _install(prefix: Path) -> None:
    import rattler

    records = await rattler.solve(["conda-forge"], PACKAGES, virtual_packages=rattler.VirtualPackage.detect())
    await rattler.install(records, target_prefix=prefix, show_progress=False)
    (prefix / ".complete").touch()


if __name__ == "__main__":
    asyncio.run(_install(Path(sys.argv[1])))
