"""`gpuplane agent`."""

import os
import re
import sys
from typing import Annotated

import typer

from agent import options
from agent.settings import Settings
from gpuplane.api.names import MAX_OBJECT_NAME
from gpuplane.api.selectors import DNS_LABEL
from gpuplane.process.options import (
    KubeconfigOption,
    LogFormat,
    LogFormatOption,
    LogLevel,
    LogLevelOption,
    MetricsAddressOption,
    option,
)

EXAMPLES = """Examples:

gpuplane agent --node-name gpu-7 --host-root /host --metrics-address :8080

gpuplane agent --node-name lab-1 --kubeconfig lab.yaml --hardware fake:H100-80GB:8
"""

app = typer.Typer()


def _parse_node_name(text: str) -> str:
    if len(text) > MAX_OBJECT_NAME or not all(re.fullmatch(DNS_LABEL, part) for part in text.split(".")):
        raise typer.BadParameter(f"{text!r} is not a Node's name: use a-z, 0-9, '-' and '.'")
    return text


@app.command("agent", epilog=EXAMPLES)
def agent(
    node_name: Annotated[
        str, option("--node-name", "The Node that this runs on.", metavar="NAME", parser=_parse_node_name)
    ],
    pod_name: Annotated[
        str,
        option(
            "--pod-name",
            "The agent's own Pod. Until the kubelet lists it, no GPU is taken to be free.",
            metavar="NAME",
        ),
    ] = "",
    hardware: options.HardwareOption = "nvml",
    kubelet_dir: options.KubeletDirOption = options.KUBELET_DIR,
    host_root: options.HostRootOption = options.HOST_ROOT,
    driver_roots: options.DriverRootsOption = None,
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
        pod_name=pod_name,
        kubeconfig=kubeconfig,
        metrics_address=metrics_address,
        log_level=log_level,
        log_format=log_format,
    )
    options.quiet_grpc()
    # To parse flags, typer has loaded pydantic, which would take a sixth of the agent's memory on every node
    # for good. So the process starts afresh, under the same id. -P keeps the working directory off its path.
    os.execv(sys.executable, [sys.executable, "-P", "-m", "agent", settings.encode()])
