"""Which of a node's block devices LVM may look at: a tenant can write a volume group's label too."""

from pathlib import Path


def trusted_disks(sysfs: Path = Path("/sys")) -> list[Path]:
    """Disks and partitions that are neither an export, a logical volume, nor built on either."""
    entries = sorted((sysfs / "class/block").iterdir())
    return [Path("/dev", entry.name.replace("!", "/")) for entry in entries if _trusted(entry.resolve())]


def _trusted(entry: Path) -> bool:
    try:
        if int((entry / "size").read_text()) == 0:
            return False
        if (entry / "partition").exists():
            return _trusted(entry.parent)
        if entry.name.startswith(("loop", "nbd", "ublk")) or "vduse" in entry.parts:
            return False
        beneath = [link.resolve() for link in entry.glob("slaves/*")]
        # A map with nothing beneath it is waiting for a path, and would hang whoever reads it.
        if (entry / "dm").exists() and (not beneath or (entry / "dm/uuid").read_text().startswith("LVM-")):
            return False
        return all(map(_trusted, beneath))
    except OSError:
        return False
