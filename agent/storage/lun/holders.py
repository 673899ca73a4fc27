"""Who on this host uses each logical volume. A lease belongs to a whole host, so LVM cannot tell."""

import shutil
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from agent.storage.lun.group import Lease


@dataclass(frozen=True)
class Holding:
    holders: dict[str, Lease] = field(default_factory=dict)
    settled: bool = False
    """False from before the host's lease is changed until after, so that a kill between is noticed."""

    def rival(self, holder: str, lease: Lease) -> str | None:
        others = ((other, held) for other, held in self.holders.items() if other != holder)
        return next((other for other, held in others if Lease.EXCLUSIVE in (held, lease)), None)


class Holders:
    """One file for each volume. They need no fsync: like a lease, their folder ends with the boot."""

    def __init__(self, folder: Path) -> None:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        self._folder = folder / boot
        self._folder.mkdir(parents=True, exist_ok=True)
        for earlier in folder.iterdir():
            if earlier != self._folder:
                shutil.rmtree(earlier, ignore_errors=True)

    def of(self, volume: str) -> Holding:
        try:
            return msgspec.json.decode((self._folder / f"{volume}.json").read_bytes(), type=Holding)
        except FileNotFoundError:
            return Holding()

    def all(self) -> dict[str, Holding]:
        return {file.stem: self.of(file.stem) for file in sorted(self._folder.glob("*.json"))}

    def put(self, volume: str, holding: Holding) -> None:
        file = self._folder / f"{volume}.json"
        if holding.holders:
            draft = file.with_suffix(".new")
            draft.write_bytes(msgspec.json.encode(holding))
            draft.replace(file)
        else:
            file.unlink(missing_ok=True)
