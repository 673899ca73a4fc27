"""Debian 13's storage programs, run from the cache through their own loader, so that Debian 12 will do."""

import os
import shlex
import sysconfig
from pathlib import Path

from testbed.node.debian import with_dependencies

PACKAGES = (
    "qemu-utils",
    "lvm2",
    "lvm2-lockd",
    "sanlock",
    "dmsetup",
    "fio",
    "e2fsprogs",
    "xfsprogs",
    "iproute2",
    "kmod",
    "nbd-client",
)
PROGRAMS = (
    *("qemu-storage-daemon", "qemu-img", "qemu-io", "qemu-nbd"),
    *("lvm", "lvmlockd", "lvmlockctl", "sanlock", "wdmd", "dmsetup"),
    *(
        "mkfs.ext4",
        "e2fsck",
        "resize2fs",
        "dumpe2fs",
        "mkfs.xfs",
        "xfs_db",
        "xfs_io",
        "xfs_repair",
        "xfs_growfs",
    ),
    *("fio", "vdpa", "nbd-client", "modprobe"),
)


def root() -> Path:
    return with_dependencies(PACKAGES)


def folder() -> Path:
    """For PATH: it has a script for each of PROGRAMS."""
    return launchers(root(), PROGRAMS)


def launchers(tree: Path, programs: tuple[str, ...]) -> Path:
    """A folder of scripts that each run a program of a root from `with_dependencies`."""
    scripts = tree / "launchers"
    scripts.mkdir(exist_ok=True)
    libraries = tree / "usr/lib" / sysconfig.get_config_var("MULTIARCH")
    [loader] = libraries.glob("ld-linux*.so.*")
    # A program's own search path is absolute, and so would miss the libraries that are kept in folders.
    search = ":".join(str(libraries / part) for part in ("", "ceph", "systemd", "pulseaudio"))
    for program in programs:
        [binary, *_] = [path for part in ("usr/bin", "usr/sbin") if (path := tree / part / program).exists()]
        command = shlex.join([str(loader), "--library-path", search, "--argv0", program, str(binary)])
        text = (
            "#!/bin/sh\n"
            f"export QEMU_MODULE_DIR={shlex.quote(str(libraries / 'qemu'))}\n"
            f"export MKE2FS_CONFIG={shlex.quote(str(tree / 'etc/mke2fs.conf'))}\n"
            f'exec {command} "$@"\n'
        )
        _install(scripts / program, text)
    return scripts


def _install(script: Path, text: str) -> None:
    if script.exists() and script.read_text() == text:
        return
    # Another test process may be running the old one.
    draft = script.with_name(f".{script.name}.{os.getpid()}")
    draft.write_text(text)
    draft.chmod(0o755)
    draft.replace(script)
