import ctypes
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from agent.hardware.host import TOOLKIT_PATHS
from agent.hardware.nvml_library import LIBRARY, NvmlLibrary


@pytest.fixture
def kubelet_dir():
    """Short, as `tmp_path` leaves no room for a socket's name, and with what a URL would misread."""
    with tempfile.TemporaryDirectory(prefix="k %41?#", dir="/tmp") as folder:
        yield Path(folder)


class Host:
    """A node's files, onto which a test installs a driver that the real pynvml loads."""

    def __init__(self, root):
        self.root = root
        self.module = root / "module"

    def path(self, on_node):
        path = self.root / on_node.lstrip("/")
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def install_toolkit(self):
        self.path(TOOLKIT_PATHS[0]).touch()

    def install_library(self, version, folder="/run/nvidia/driver/usr/lib64"):
        if not shutil.which("cc"):
            pytest.skip("no C compiler, to build a stand-in for NVIDIA's library")
        built, link = self.path(f"{folder}/libnvidia-ml.so.{version}"), self.path(f"{folder}/{LIBRARY}")
        source = Path(__file__).with_name("stand_in_nvml.c")
        flags = "-shared", "-fPIC", "-w", f"-Wl,-soname,{LIBRARY}", f'-DVERSION="{version}"'
        subprocess.run(["cc", *flags, "-o", built, source], check=True)
        link.unlink(missing_ok=True)
        link.symlink_to(built.name)
        return link


@pytest.fixture
def host(tmp_path, monkeypatch):
    try:
        ctypes.CDLL(LIBRARY)
    except OSError:
        pass
    else:
        # The loader would prefer it, and these tests are to touch no real card.
        pytest.skip("this machine has a real driver")
    host = Host(tmp_path / "host")
    host.root.mkdir()
    monkeypatch.setenv("STAND_IN_MODULE", str(host.module))
    yield host
    NvmlLibrary(host.root, ()).unload()
