"""What this process may do with real GPUs, found out without trying it."""

import os
import re
from pathlib import Path

from gpuplane.api.node_state import Problem

_CAP_SYS_ADMIN = 21
_BE_PRIVILEGED = "run as root and, in a Pod, in a privileged container"


def device_access(dev: Path = Path("/dev")) -> Problem | None:
    control = dev / "nvidiactl"
    for path in (control, *sorted(dev.glob("nvidia[0-9]*"))):
        try:
            # Only opening shows a refusal by the device cgroup.
            os.close(os.open(path, os.O_RDWR))
        except PermissionError:
            return Problem(
                "NoPermission",
                f"{path} may not be opened; {_BE_PRIVILEGED}",
            )
        except OSError as error:
            # A card that has gone leaves its file behind, and is for NVML to report.
            if path == control:
                return Problem(
                    "DeviceFilesMissing",
                    f"{path}: {error.strerror}; load the NVIDIA kernel module, and {_BE_PRIVILEGED}",
                )
    return None


def mig_privilege(status: Path = Path("/proc/self/status")) -> Problem | None:
    try:
        found = re.search(r"^CapEff:\s*([0-9a-f]+)$", status.read_text(errors="replace"), re.MULTILINE)
    except OSError:
        found = None
    if found and int(found[1], 16) >> _CAP_SYS_ADMIN & 1:
        return None
    return Problem("NoPermission", f"changing a GPU's MIG mode takes CAP_SYS_ADMIN; {_BE_PRIVILEGED}")
