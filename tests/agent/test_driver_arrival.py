"""The real pynvml and the real loader, with a driver that comes, goes and changes under a running process."""

from pathlib import Path

import pytest

from agent.hardware.backends import Site, open_backend
from agent.hardware.host import resolve_below
from agent.hardware.nvml_library import LIBRARY
from agent.options import DRIVER_ROOTS


def hardware_on(host, roots=DRIVER_ROOTS):
    return open_backend("nvml", Site("n1", host.root, roots)).hardware


def test_one_process_follows_the_driver_from_absent_through_an_upgrade(host):
    hardware = hardware_on(host)
    problem = hardware.survey().driver_problem
    assert problem.reason == "DriverMissing" and "/run/nvidia/driver or /;" in problem.message
    host.install_library("1.0")
    assert hardware.survey().driver_problem.reason == "DriverNotLoaded"
    host.module.write_text("1.0")
    survey = hardware.survey()
    [card] = [gpu.hardware for gpu in survey.gpus]
    assert (survey.driver_version, card.product, card.memory_mib) == ("1.0", "Tesla T4", 15360)
    assert (card.pci.address, card.pci.vendor, card.pci.device) == ("0000:1a:00.0", "10de", "1eb8")

    host.module.write_text("2.0")
    assert hardware.survey().driver_problem.reason == "DriverVersionMismatch"
    host.install_library("2.0")
    assert hardware.survey().driver_version == "2.0"


@pytest.mark.parametrize("root", ["/", "/run/nvidia/driver"])
def test_absolute_links_are_followed_within_their_root(host, root):
    """Debian reaches the library through its alternatives."""
    host.install_library("1.0", f"{root}/usr/lib/nvidia/current")
    host.path(f"{root}/etc/alternatives/ml").symlink_to(f"/usr/lib/nvidia/current/{LIBRARY}")
    host.path(f"{root}/usr/lib64/{LIBRARY}").symlink_to("/etc/alternatives/ml")
    host.module.write_text("1.0")
    assert hardware_on(host).survey().driver_version == "1.0"


def test_a_driver_elsewhere_is_found_only_under_a_named_root(host):
    host.install_library("1.0", "/opt/nvidia/lib64")
    host.module.write_text("1.0")
    assert hardware_on(host).survey().driver_problem.reason == "DriverMissing"
    assert hardware_on(host, (Path("/opt/nvidia"),)).survey().driver_version == "1.0"


def test_a_damaged_library_is_named_and_a_sound_one_further_on_is_used(host):
    hardware, damaged = hardware_on(host), host.path(f"/run/nvidia/driver/usr/lib64/{LIBRARY}")
    damaged.write_text("half a download")
    assert f"cannot be loaded ({damaged}" in hardware.survey().driver_problem.message
    host.install_library("1.0", "/usr/lib64")
    host.module.write_text("1.0")
    assert hardware.survey().driver_version == "1.0"


def test_links_neither_leave_the_root_nor_loop(tmp_path):
    (tmp_path / "up").symlink_to("../../../etc")
    (tmp_path / "loop").symlink_to("/loop")
    assert resolve_below(tmp_path, Path("/up/passwd")) == tmp_path / "etc/passwd"
    assert resolve_below(tmp_path, Path("/loop")) == tmp_path / "loop"
