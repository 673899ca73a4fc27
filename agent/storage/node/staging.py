"""The node's note of a staged volume. It is written first, and removed once all else is undone."""

import shutil
from collections.abc import Mapping
from pathlib import Path

import msgspec

from agent.storage.catalog.model import Attachment, Record
from agent.storage.export.plan import Plan
from agent.storage.lun.errors import NewerFormat

VERSION = 1
_FILE = "staging.json"


class Target(Record, frozen=True):
    read_only: bool
    # CSI's access mode.
    mode: int
    flags: tuple[str, ...] = ()


class Staging(Record, frozen=True):
    version: int
    volume: str
    path: str
    asked: Attachment
    # What was asked for, narrowed by how the controller has attached the volume.
    attachment: Attachment
    plan: Plan
    flags: tuple[str, ...] = ()
    # What was handed out. Empty until the volume is wholly staged.
    device: str = ""
    targets: Mapping[str, Target] = {}


def save(folder: Path, staging: Staging) -> None:
    """It needs no fsync: like the daemons and the mounts, it ends with the boot."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    (folder / _this_boot()).touch()
    draft = folder / f"{_FILE}.new"
    draft.write_bytes(msgspec.json.encode(staging))
    draft.replace(folder / _FILE)


def forget(folder: Path) -> None:
    (folder / _FILE).unlink(missing_ok=True)
    shutil.rmtree(folder)


def recover(volumes: Path) -> list[Staging]:
    """Those of this boot. The folders of all others are removed."""
    volumes.mkdir(mode=0o700, parents=True, exist_ok=True)
    found = []
    for folder in sorted(volumes.iterdir()):
        if (folder / _this_boot()).exists() and (folder / _FILE).exists():
            found.append(_load(folder / _FILE))
        else:
            forget(folder)
    return found


def _load(file: Path) -> Staging:
    try:
        staging = msgspec.json.decode(file.read_bytes(), type=Staging)
        if staging.version == VERSION:
            return staging
        reason = f"it has version {staging.version}"
    except msgspec.DecodeError as error:
        reason = str(error)
    raise NewerFormat(f"this release cannot read {file} ({reason}): upgrade the driver, or restart the node")


def _this_boot() -> str:
    return "boot-" + Path("/proc/sys/kernel/random/boot_id").read_text().strip()
