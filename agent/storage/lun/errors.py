"""What can go wrong on the LUN. A program that fails in any other way raises a `HostError`."""


class LunError(Exception):
    pass


class NoSpace(LunError):
    """The volume group has too few free extents."""


class HeldElsewhere(LunError):
    """Another holder, on this host or another, has a lease that conflicts. It may be free later."""


class NoSuchVolume(LunError):
    """There is no logical volume of ours by that name."""


class StillOpen(LunError):
    """A process on this host has the device open, so its lease cannot be given up."""


class Unusable(LunError):
    """Retrying cannot help: an administrator must act, and the message says how."""


class NewerFormat(Unusable):
    """A later release wrote the catalog."""


class Damaged(Unusable):
    """The catalog cannot be read back as it was written."""


class RecordFull(LunError):
    """The catalog would outgrow its slot. Nothing was written."""
