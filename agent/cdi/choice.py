"""From the setting to an injector."""

import os
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path

from agent.cdi.source import EditSource
from agent.engines.injection import EnvironmentInjector, Injection, Injector
from agent.hardware.backends import HardwareBackend, Site
from agent.hardware.interface import Partition
from agent.kubelet.directory import KubeletDirectory
from gpuplane.api.node_state import Problem

# In device-plugins/, beside the checkpoint that holds the names. A starting kubelet spares directories.
MARKER = "gpuplane-cdi"


class EnvironmentBesideCdi(EnvironmentInjector):
    """Device plugins answer with the variable. The GPUs that need specs all the same get them."""

    def __init__(self, open_cdi: Callable[[], Injector], *, in_use: bool, for_all: bool) -> None:
        """`in_use`: there may be specs already. `for_all`: Pods of any GPU may have started under CDI."""
        self._open_cdi = open_cdi
        self._cdi = open_cdi() if in_use else None
        self._for_all = for_all

    async def prepare(
        self,
        layouts: Mapping[str, Sequence[Partition] | None],
        driver_version: str,
        by_cdi: Collection[str] = (),
    ) -> dict[str, Problem]:
        if not (self._cdi or by_cdi):
            return {}
        self._cdi = self._cdi or self._open_cdi()
        wanted = {u: parts for u, parts in layouts.items() if self._for_all or u in by_cdi or parts is None}
        problems = await self._cdi.prepare(wanted, driver_version)
        # Trouble with CDI may be why the setting was changed, so it holds no other GPU back.
        return {uuid if uuid in by_cdi else "": problem for uuid, problem in problems.items()}


def edit_source(backend: HardwareBackend, site: Site) -> EditSource:
    from agent.cdi.nvidia import NvidiaEdits

    return backend.cdi_source or NvidiaEdits(site.host_root)


def choose_injector(
    injection: Injection, *, backend: HardwareBackend, site: Site, cdi_dir: Path, kubelet: KubeletDirectory
) -> Injector:
    marker = kubelet.plugins / MARKER
    for_all = injection is Injection.CDI or os.path.lexists(marker)

    def open_cdi() -> Injector:
        # Late, so that an agent that never used CDI loads no YAML parser.
        from agent.cdi.injector import CdiInjector

        return CdiInjector(edit_source(backend, site), cdi_dir, marker=marker if for_all else None)

    if injection is Injection.CDI:
        return open_cdi()
    # Only a node that has used DRA can have specs and no marker.
    return EnvironmentBesideCdi(open_cdi, in_use=for_all or os.path.lexists(kubelet.claims), for_all=for_all)
