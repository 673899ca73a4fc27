"""The node's files that HAMi-core needs in a container, apart from where they are kept."""

from collections.abc import Collection
from typing import NamedTuple, Protocol

LIBRARY_MISSING = "HAMiLibraryMissing"
FILES_UNAVAILABLE = "HAMiFilesUnavailable"


class ContainerFiles(NamedTuple):
    """Paths on the node."""

    library: str
    # Names the library, at its path in the container.
    preload: str
    # In it the container's processes add up what they use. It also stands for the container's whole set.
    cache: str
    # A folder that all containers share.
    locks: str


class HamiFiles(Protocol):
    async def prepare(self) -> None:
        """Make `create` ready, with the library as it is now. Raises `Obstacle`."""

    async def outdated(self) -> None:
        """Returns once the library is no longer the one that was prepared."""

    def create(self) -> ContainerFiles:
        """For one container. Quick enough for the loop. Raises `OSError`."""

    async def caches(self) -> list[str]:
        """One for each container that has files, from an earlier agent or boot too. Never raises."""

    async def remove(self, caches: Collection[str]) -> None:
        """All the files of those containers. Never raises: what stays is listed again."""
