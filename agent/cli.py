"""`gpuplane agent`."""

import os
import re
import sys
from typing import Annotated

import typer

from agent import options
from agent.engines.injection import Injection
from agent.health.xids import APPLICATION_XIDS
from agent.settings import Settings
from gpuplane.process.options import (
    KubeconfigOption,
    LogFormat,
    LogFormatOption,
    LogLevel,
    LogLevelOption,
    MetricsAddressOption,
    option,
    parse_node_name,
)

EXAMPLES = """Examples:

gpuplane agent --node-name gpu-7 --host-root /host --metrics-address :8080

gpuplane agent --node-name lab-1 --kubeconfig lab.yaml --hardware fake:H100-80GB:8
"""

app = typer.Typer()


def _parse_xids(text: str | None) -> tuple[int, ...]:
    if text is None:
        # Typer takes an empty variable for an absent one.
        return () if os.environ.get("GPUPLANE_APPLICATION_XIDS") == "" else APPLICATION_XIDS
    words = [] if text.strip().lower() == "none" else re.findall(r"[^\s,;]+", text)
    for word in words:
        if not re.fullmatch(r"[1-9][0-9]{0,3}", word):
            raise typer.BadParameter(
                f"{word[:40]!r} is no XID; write numbers from 1 to 9999, as in 13,31, or none",
                param_hint="'--application-xids'",
            )
    return tuple(sorted(set(map(int, words))))


@app.command("agent", epilog=EXAMPLES)
def agent(
    node_name: Annotated[
        str, option("--node-name", "The Node that this runs on.", metavar="NAME", parser=parse_node_name)
    ],
    # Accepted, because manifests written for an older agent set it.
    pod_name: Annotated[str, option("--pod-name", "Has no effect.", hidden=True)] = "",
    hardware: options.HardwareOption = "nvml",
    kubelet_dir: options.KubeletDirOption = options.KUBELET_DIR,
    host_root: options.HostRootOption = options.HOST_ROOT,
    driver_roots: options.DriverRootsOption = None,
    injection: options.InjectionOption = Injection.ENV,
    cdi_dir: options.CdiDirOption = options.CDI_DIR,
    hami_library: options.HamiLibraryOption = None,
    hami_dir: options.HamiDirOption = options.HAMI_DIR,
    application_xids: Annotated[
        str | None,
        option(
            "--application-xids",
            "XIDs that are an application's fault and leave the GPU healthy: comma-separated, or none. "
            f"Default: {','.join(map(str, APPLICATION_XIDS))}.",
            metavar="LIST",
        ),
    ] = None,
    kubeconfig: KubeconfigOption = None,
    metrics_address: MetricsAddressOption = None,
    log_level: LogLevelOption = LogLevel.INFO,
    log_format: LogFormatOption = LogFormat.JSON,
) -> None:
    """Run a node's agent: report its GPUs, and offer them to the kubelet as their pools say."""
    site = options.site(node_name, host_root, driver_roots)
    options.hardware_backend(hardware, site)
    settings = Settings(
        site=site,
        hardware=hardware,
        kubelet_dir=options.kubelet_directory(kubelet_dir).root,
        injection=injection,
        cdi_dir=cdi_dir.absolute(),
        hami_library=hami_library,
        hami_dir=hami_dir,
        application_xids=_parse_xids(application_xids),
        kubeconfig=kubeconfig,
        metrics_address=metrics_address,
        log_level=log_level,
        log_format=log_format,
    )
    options.quiet_grpc()
    # To parse flags, typer has loaded pydantic, which would take a sixth of the agent's memory on every node
    # for good. So the process starts afresh, under the same id. -P keeps the working directory off its path.
    os.execv(sys.executable, [sys.executable, "-P", "-m", "agent", settings.encode()])
