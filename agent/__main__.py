"""What `gpuplane agent` turns into once it has checked its flags."""

import sys
from functools import partial

import typer

from agent.cdi.choice import choose_injector
from agent.engines.hami.folder import HamiFolder
from agent.hardware.backends import open_backend
from agent.kubelet.directory import KubeletDirectory
from agent.process import serve_node
from agent.settings import Settings
from gpuplane.process.run import run_process


def main(settings: Settings) -> None:
    backend = open_backend(settings.hardware, settings.site)
    directory = KubeletDirectory(settings.kubelet_dir, host_root=settings.site.host_root)
    injector = choose_injector(
        settings.injection, backend=backend, site=settings.site, cdi_dir=settings.cdi_dir, kubelet=directory
    )
    library, host_root = settings.hami_library, settings.site.host_root
    hami = HamiFolder(settings.hami_dir, library=library, host_root=host_root) if library else None
    run_process(
        partial(
            serve_node,
            node=settings.site.node,
            hardware=backend.hardware,
            directory=directory,
            injector=injector,
            hami_files=hami,
            application_xids=settings.application_xids,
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
