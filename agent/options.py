"""The flags that `gpuplane agent` and `gpuplane doctor` share."""

import os
from pathlib import Path
from typing import Annotated

import typer

from agent.engines.injection import Injection
from agent.hardware.backends import HardwareBackend, Site, open_backend
from agent.kubelet.directory import KubeletDirectory
from gpuplane.process.options import option

KUBELET_DIR = Path("/var/lib/kubelet")
CDI_DIR = Path("/var/run/cdi")
HAMI_DIR = Path("/var/lib/gpuplane/hami")
HOST_ROOT = Path("/")
# The GPU Operator's driver container, and the node's own packages.
DRIVER_ROOTS = (Path("/run/nvidia/driver"), Path("/"))

HardwareOption = Annotated[
    str, option("--hardware", "nvml for the node's GPUs, or fake:MODEL:COUNT.", metavar="SPEC")
]
KubeletDirOption = Annotated[
    Path, option("--kubelet-dir", "The kubelet's root directory.", metavar="DIR", readable=False)
]
HostRootOption = Annotated[
    Path,
    option("--host-root", "Where the node's files are mounted.", metavar="DIR", exists=True, file_okay=False),
]
DriverRootsOption = Annotated[
    list[str] | None,
    option(
        "--driver-root",
        "A path on the node below which to look for libnvidia-ml.so.1, before the loader is asked. "
        f"Repeatable. Default: {' and '.join(map(str, DRIVER_ROOTS))}.",
        metavar="DIR",
    ),
]
InjectionOption = Annotated[
    Injection,
    option(
        "--injection",
        "How GPUs reach a container: env, by NVIDIA's runtime and NVIDIA_VISIBLE_DEVICES; or cdi.",
        case_sensitive=False,
    ),
]
CdiDirOption = Annotated[
    Path,
    option(
        "--cdi-dir",
        "Where to write CDI specs. The container runtime must read it.",
        metavar="DIR",
        file_okay=False,
        readable=False,
    ),
]


def _parse_node_path(text: str | Path) -> Path:
    """The kubelet is told such a path, in a message that takes only UTF-8."""
    path = Path(text)
    if not (path.is_absolute() and path.name and str(path).isprintable()):
        raise typer.BadParameter(f"{str(text)!r} is not a plain, absolute path below /")
    return path


HamiLibraryOption = Annotated[
    Path | None,
    option(
        "--hami-library",
        "The path on the node of HAMi-core's libvgpu.so. Without it, no card is offered under HAMi.",
        metavar="FILE",
        parser=_parse_node_path,
    ),
]
HamiDirOption = Annotated[
    Path,
    option(
        "--hami-dir",
        "Where to keep the files that HAMi-core needs in each container. The same path here and on the node.",
        metavar="DIR",
        parser=_parse_node_path,
    ),
]


def kubelet_directory(path: Path) -> KubeletDirectory:
    try:
        return KubeletDirectory(path)
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint="'--kubelet-dir'") from None


def site(node: str, host_root: Path, driver_roots: list[str] | None) -> Site:
    for root in driver_roots or ():
        if not root.startswith("/"):
            raise typer.BadParameter(f"{root!r} is not an absolute path", param_hint="'--driver-root'")
    return Site(node, host_root.absolute(), tuple(map(Path, driver_roots or DRIVER_ROOTS)))


def hardware_backend(spec: str, site: Site) -> HardwareBackend:
    try:
        return open_backend(spec, site)
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint="'--hardware'") from None


def quiet_grpc() -> None:
    """Before it is imported. Its core writes to standard error in its own format, of what we report too."""
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
