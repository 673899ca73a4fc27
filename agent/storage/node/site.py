"""What every part of the node's driver works with."""

from dataclasses import dataclass
from pathlib import Path

from agent.storage.catalog.keeper import Keeper
from agent.storage.host import Host
from agent.storage.lun.group import VolumeGroup
from agent.storage.node.options import NodeOptions


@dataclass(frozen=True)
class Site:
    host: Host
    group: VolumeGroup
    keeper: Keeper
    options: NodeOptions

    @property
    def volumes(self) -> Path:
        """It has a folder for each staged volume, in which that volume's daemon runs."""
        return self.options.state.resolve() / "volumes"
