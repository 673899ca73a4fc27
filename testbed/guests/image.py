"""What a guest boots from: QEMU and Debian 13's kernel, from the cache, and a small initial file system."""

import compileall
import fcntl
import lzma
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from simulator.live.binaries import Unavailable
from testbed.node.debian import with_dependencies
from testbed.storage.programs import launchers

CHECKOUT = Path(__file__).resolve().parents[2]
# tiny-initramfs is the lightest way to meet the kernel package's need for such a tool.
_PACKAGES = ("qemu-system-x86", "tiny-initramfs", "linux-image-amd64", "busybox-static", "kmod")
# In the order of their dependencies. A guest loads any other from the kernel's own folder.
_BOOT_MODULES = (
    *("netfs", "9pnet", "9pnet_virtio", "9p", "overlay"),
    *("virtio_blk", "failover", "net_failover", "virtio_net"),
)


class Image:
    def __init__(self) -> None:
        if platform.machine() != "x86_64":
            raise Unavailable("the guests run this machine's own programs, and are x86-64 only")
        self._root = with_dependencies(_PACKAGES)
        self._programs = launchers(self._root, ("qemu-system-x86_64", "depmod"))
        [self.modules] = (self._root / "usr/lib/modules").iterdir()
        self.kernel = self._root / "boot" / f"vmlinuz-{self.modules.name}"
        with (self._root / "prepare.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            # The last of the indexes that depmod writes.
            if not (self.modules / "modules.devname").exists():
                depmod = self._programs / "depmod"
                subprocess.run([depmod, "-b", self._root / "usr", self.modules.name], check=True)

    def emulator(self) -> list[str]:
        share = self._root / "usr/share"
        return [str(self._programs / "qemu-system-x86_64"), "-L", f"{share}/qemu", "-L", f"{share}/seabios"]

    def write_initramfs(self, target: Path, settings: Mapping[str, str | Path]) -> None:
        busybox = self._root / "usr/bin/busybox"
        with tempfile.TemporaryDirectory() as scratch, target.open("wb") as archive:
            tree = Path(scratch)
            shutil.copy(busybox, tree)
            shutil.copy(Path(__file__).with_name("init.sh"), tree / "init")
            (tree / "init").chmod(0o755)
            lines = (f"{name}={shlex.quote(str(value))}\n" for name, value in settings.items())
            (tree / "settings").write_text("".join(lines))
            (tree / "modules").mkdir()
            for position, name in enumerate(_BOOT_MODULES):
                [packed] = self.modules.rglob(f"{name}.ko.xz")
                (tree / "modules" / f"{position:02}-{name}.ko").write_bytes(
                    lzma.decompress(packed.read_bytes())
                )
            names = "\n".join(str(path.relative_to(tree)) for path in sorted(tree.rglob("*")))
            pack: Sequence[str | Path] = (busybox, "cpio", "-o", "-H", "newc")
            subprocess.run(pack, input=names.encode(), cwd=tree, stdout=archive, check=True)


def compile_checkout() -> None:
    """A guest cannot write byte code, and would compile each module again, slowly, at each start."""
    for package in ("gpuplane", "agent", "testbed"):
        compileall.compile_dir(CHECKOUT / package, quiet=2)


def python_settings() -> dict[str, str | Path]:
    # Debian 13's packages bring a python3 of their own, which would hide the one that ours may lead to.
    system = Path("/usr/bin/python3")
    return {
        "checkout": CHECKOUT,
        "python": sys.prefix,
        "system_python": system.resolve() if system.is_symlink() else "",
    }
