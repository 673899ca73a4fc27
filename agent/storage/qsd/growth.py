"""How much room a head gets, and when it gets more. `size` is virtual; `room` is its logical volume's."""

from dataclasses import dataclass

from agent.storage.qsd.images import MIB, full_size

MIN_CHUNK = 8 * MIB
# Only clusters leaked by crashes take an image past its full size, so there the steps are small.
_LAST_MARGIN = 2 * MIB


@dataclass(frozen=True)
class Growth:
    chunk: int = 1024 * MIB
    """A head's first room, and each step. Four fifths of one are kept free ahead of the writer."""

    def __post_init__(self) -> None:
        if self.chunk < MIN_CHUNK:
            raise ValueError(f"the growth chunk must be at least {MIN_CHUNK // MIB} MiB")

    def initial(self, size: int) -> int:
        return min(self.chunk, full_size(size))

    def threshold(self, size: int, room: int) -> int:
        """A write past this offset calls for more room."""
        return room - _LAST_MARGIN if room >= full_size(size) else max(room - self._margin, 1)

    def wanted(self, size: int, room: int, highest: int) -> int:
        """The room for a head that has been written up to `highest`."""
        if highest <= self.threshold(size, room):
            return room
        if max(room, highest + _LAST_MARGIN) >= full_size(size):
            return max(room, highest) + MIN_CHUNK
        return min(max(room, highest + self._margin) + self.chunk, full_size(size))

    @property
    def _margin(self) -> int:
        return self.chunk * 4 // 5
