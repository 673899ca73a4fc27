"""LVM's commands, confined to the devices of one volume group."""

import asyncio
import json
import random
import re
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from agent.storage.host import Argument, Host, ProgramFailed
from agent.storage.lun.errors import HeldElsewhere, LunError, NoSpace, NoSuchVolume, StillOpen

TAG = "gpuplane"

_SETTINGS = (
    # What is inside a logical volume is a tenant's.
    "devices/scan_lvs=0",
    # A discard would run under the group's lock, and hold up every thin extension.
    "devices/issue_discards=0",
    # Otherwise each thin extension leaves a file on the node.
    "backup/archive=0",
    # Setting up and tearing down asynchronous I/O takes longer than reading a few devices.
    "global/use_aio=0",
    "log/report_command_log=0",
)
# LVM has one exit status for every failure.
_MEANINGS: tuple[tuple[str, type[LunError]], ...] = (
    (r"LV locked by other host|already locked with incompatible mode", HeldElsewhere),
    (r"[Ii]nsufficient (free|suitable)|exceeds maximum metadata size|too large for circular buffer", NoSpace),
    (r"Failed to find logical volume|Logical volume \S+ not found", NoSuchVolume),
    (r"Logical volume \S+ (in use|is used by another device|contains a filesystem in use)", StillOpen),
)
# Another host is changing the metadata. That takes a moment, but lvmlockd keeps no queue.
_GROUP_BUSY = re.compile(
    r"(VG \S+|Global) lock (failed|skipped): (held by other host|lock start in progress)"
)
_GROUP_PATIENCE = 60


@dataclass(frozen=True)
class LogicalVolume:
    size: int
    tags: frozenset[str]
    first_extent: int | None


class Lvm:
    def __init__(
        self,
        host: Host,
        group: str,
        devices: Sequence[Path],
        *,
        settings: Sequence[str] = (),
        environment: Mapping[str, str] | None = None,
        find_devices: Callable[[], Awaitable[Sequence[Path]]] | None = None,
    ) -> None:
        """`find_devices` is asked when the group turns out to have grown by a device."""
        self.host = host
        self.group = group
        self._devices = devices
        self._settings = " ".join((*_SETTINGS, *settings))
        self._environment = environment
        self._find_devices = find_devices

    def command(self, action: str, *arguments: Argument) -> list[str]:
        devices = ",".join(map(str, self._devices))
        return ["lvm", action, "--devices", devices, "--config", self._settings, *map(str, arguments)]

    async def run(
        self, action: str, *arguments: Argument, keep: Sequence[int] = (), timeout: float = 120
    ) -> str:
        clock = asyncio.get_running_loop().time
        deadline = clock() + _GROUP_PATIENCE
        while True:
            try:
                # Lasting, because a command that is killed may leave a device suspended.
                return await self.host.run(
                    *self.command(action, *arguments),
                    timeout=timeout,
                    environment=self._environment,
                    keep=keep,
                    lasting=True,
                )
            except ProgramFailed as failure:
                if "is missing PV" in failure.stderr and await self.follow_new_devices():
                    continue
                for pattern, meaning in _MEANINGS:
                    if re.search(pattern, failure.stderr):
                        raise meaning(_last_words(failure)) from failure
                if not _GROUP_BUSY.search(failure.stderr):
                    raise
                if clock() > deadline:
                    raise HeldElsewhere(
                        f"another host holds the lock of volume group {self.group}"
                    ) from failure
            await asyncio.sleep(random.uniform(0.05, 0.5))

    async def follow_new_devices(self) -> bool:
        before = self._devices
        if self._find_devices:
            self._devices = await self._find_devices()
        return self._devices != before

    async def report(self, action: str, columns: str, *arguments: Argument) -> list[dict[str, str]]:
        options = ("--reportformat=json", "--units=b", "--nosuffix", f"--options={columns}")
        [report] = json.loads(await self.run(action, *options, *arguments))["report"]
        return [row for rows in report.values() for row in rows]

    async def volumes(self) -> dict[str, LogicalVolume]:
        """Those that carry our tag."""
        found: dict[str, LogicalVolume] = {}
        for row in await self.report("lvs", "lv_name,lv_size,lv_tags,seg_pe_ranges", self.group):
            tags = frozenset(row["lv_tags"].split(","))
            start = re.search(r":(\d+)-\d+", row["seg_pe_ranges"])
            if TAG in tags:
                volume = LogicalVolume(int(row["lv_size"]), tags, int(start[1]) if start else None)
                found.setdefault(row["lv_name"], volume)
        return found

    async def create(self, name: str, size: int, *options: Argument, keep: Sequence[int] = ()) -> None:
        await self.run(
            "lvcreate",
            *(f"--name={name}", f"--size={size}b", f"--addtag={TAG}", "--type=linear", "--yes"),
            *("--activate=n", "--zero=n", "--wipesignatures=n"),
            # Neither a boot nor an administrator's `vgchange -ay` may take a volume's lease.
            *("--setautoactivation=n", "--setactivationskip=y"),
            self.group,
            *options,
            keep=keep,
        )

    async def reduce(self, name: str, size: int, *, keep: Sequence[int]) -> None:
        arguments = ("--force", f"--size={size}b", f"{self.group}/{name}")
        try:
            await self.run("lvreduce", "--fs=ignore", *arguments, keep=keep)
        except ProgramFailed as failure:
            # Older releases lack the option, and never probe the volume for a file system.
            if "unrecognized option" not in failure.stderr:
                raise
            await self.run("lvreduce", *arguments, keep=keep)


def _last_words(failure: ProgramFailed) -> str:
    lines = (line.strip() for line in failure.stderr.splitlines())
    return "; ".join(line for line in lines if line and not line.startswith("WARNING"))
