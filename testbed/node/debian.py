"""Unpacks packages of Debian 13 into the cache, from the machine's own mirror, and installs nothing."""

import fcntl
import hashlib
import platform
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import urlsplit

from simulator.live.binaries import Unavailable, cache_folder

SUITE = "trixie"
# Debian 12's holds the keys of Debian 13 too.
KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"
_MAIN_SUITES = ("bookworm", "trixie", "oldstable", "stable")


def unpacked(packages: Sequence[str]) -> Path:
    """The root of their files. Their dependencies are left out."""
    return _cached("-".join(packages), ["download", *packages])


def with_dependencies(packages: Sequence[str]) -> Path:
    """The root of their files and of all that they depend on, the C library included."""
    digest = hashlib.sha256(" ".join(packages).encode()).hexdigest()[:8]
    action = ["install", "--download-only", "--no-install-recommends", "--yes", *packages]
    return _cached(f"{packages[0]}-{digest}", action)


def _cached(name: str, action: Sequence[str]) -> Path:
    root = cache_folder() / f"{SUITE}-{name}-{platform.machine()}"
    if root.exists():
        return root
    root.parent.mkdir(parents=True, exist_ok=True)
    with (root.parent / f"{SUITE}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not root.exists():
            with tempfile.TemporaryDirectory(dir=root.parent) as scratch:
                _download(action, Path(scratch))
                for archive in Path(scratch).glob("*.deb"):
                    _run("dpkg-deb", "--extract", archive, Path(scratch, "root"))
                Path(scratch, "root").rename(root)
    return root


def _download(action: Sequence[str], state: Path) -> None:
    (state / "lists" / "partial").mkdir(parents=True)
    (state / "partial").mkdir()
    (state / "sources.list").write_text(f"deb [signed-by={KEYRING}] {_mirror()} {SUITE} main\n")
    (state / "status").touch()
    # Read after the machine's settings: its proxy applies, but not its hooks, which write to the system.
    (state / "apt.conf").write_text(
        f"""
        Dir::State "{state}";
        Dir::State::status "{state}/status";
        Dir::Cache "{state}";
        Dir::Cache::archives "{state}";
        Dir::Etc::SourceList "{state}/sources.list";
        Dir::Etc::SourceParts "-";
        Dir::Etc::Preferences "-";
        Dir::Etc::PreferencesParts "-";
        Acquire::Languages "none";
        Acquire::Retries "3";
        APT::Default-Release "";
        APT::Update::Error-Mode "any";
        #clear DPkg::Pre-Invoke;
        #clear DPkg::Post-Invoke;
        #clear APT::Update::Pre-Invoke;
        #clear APT::Update::Post-Invoke;
        #clear APT::Update::Post-Invoke-Success;
        """
    )
    for step in (["update"], action):
        _run("apt-get", "--config-file", state / "apt.conf", *step, cwd=state)


def _mirror() -> str:
    form = "$(RELEASE) $(COMPONENT) $(REPO_URI)"
    targets = _run("apt-get", "indextargets", "--no-release-info", "--format", form)
    sources = [line.split(maxsplit=2) for line in targets.splitlines()]
    found = [source[2] for suite in _MAIN_SUITES for source in sources if source[:2] == [suite, "main"]]
    if not found:
        raise Unavailable("apt has no source for Debian 12 or 13, from whose mirror the tests' programs come")
    # Other vendors name their suites after Debian's too, but seldom use a mirror's usual path.
    return min(found, key=lambda uri: urlsplit(uri).path != "/debian/")


def _run(program: str, *arguments: str | Path, cwd: Path | None = None) -> str:
    if not shutil.which(program):
        raise Unavailable(f"the tests' programs come from Debian, and this machine has no {program}")
    done = subprocess.run([program, *arguments], cwd=cwd, capture_output=True, text=True, check=False)
    if done.returncode:
        raise Unavailable(f"could not fetch from Debian: {program}: {done.stderr.strip()[-500:]}")
    return done.stdout
