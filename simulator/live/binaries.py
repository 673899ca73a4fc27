"""Fetches programs from conda-forge, once, into the user's cache."""

import asyncio
import fcntl
import hashlib
import os
import platform
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

KUBERNETES = "1.34.3"
PACKAGES = (
    f"kubernetes-server=={KUBERNETES}",
    f"kubernetes-client=={KUBERNETES}",
    "etcd==3.4.16",
    "kubernetes-helm==4.2.0",
)


class Unavailable(Exception):
    """This machine cannot get or run the real components."""


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "gpuplane"


def kubernetes_binaries() -> Path:
    """A folder with etcd, the control plane, kubelet, kubectl and helm."""
    return fetch(f"kubernetes-{KUBERNETES}", PACKAGES)


def fetch(name: str, specs: Sequence[str]) -> Path:
    """The folder with the programs of these conda packages."""
    digest = hashlib.sha256(repr((platform.machine(), *specs)).encode()).hexdigest()[:8]
    prefix = cache_folder() / f"{name}-{digest}"
    complete = prefix / ".complete"
    try:
        prefix.mkdir(parents=True, exist_ok=True)
        with (prefix / ".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not complete.exists():
                # In a process of its own, so that the installer's native threads end with it.
                command = [sys.executable, "-P", __file__, str(prefix), *specs]
                done = subprocess.run(command, capture_output=True, text=True, check=False)
                if not complete.exists():
                    cause = done.stderr.strip()[-500:]
                    raise Unavailable(f"could not fetch {', '.join(specs)} from conda-forge: {cause}")
    except OSError as error:
        raise Unavailable(f"the cache {prefix}: {error.strerror}; set XDG_CACHE_HOME to another") from None
    return prefix / "bin"


async def _install(prefix: Path, specs: Sequence[str]) -> None:
    import rattler

    try:
        records = await rattler.solve(
            ["conda-forge"], specs, virtual_packages=rattler.VirtualPackage.detect()
        )
        await rattler.install(records, target_prefix=prefix, show_progress=False)
    except Exception as error:  # Its errors share no base class.
        print(error, file=sys.stderr)
    else:
        (prefix / ".complete").touch()


if __name__ == "__main__":
    asyncio.run(_install(Path(sys.argv[1]), sys.argv[2:]))
