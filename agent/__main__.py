"""What `gpuplane agent` turns into once it has checked its flags."""

import sys
from functools import partial

import typer

from agent.hardware.backends import open_backend
from agent.kubelet.directory import KubeletDirectory
from agent.process import serve_node
from agent.settings import Settings
from gpuplane.process.run import run_process


def main(settings: Settings) -> None:
    hardware = open_backend(settings.hardware, settings.site).hardware
    directory = KubeletDirectory(settings.kubelet_dir)
    run_process(
        partial(
            serve_node,
            node=settings.site.node,
            hardware=hardware,
            directory=directory,
            own_pod=settings.pod_name,
        ),
        kubeconfig=settings.kubeconfig,
        metrics_address=settings.metrics_address,
        log_level=settings.log_level,
        log_format=settings.log_format,
    )


if __name__ == "__main__":
    try:
        main(Settings.decode(sys.argv[1]))
    except typer.Exit as refusal:
        sys.exit(refusal.exit_code)
