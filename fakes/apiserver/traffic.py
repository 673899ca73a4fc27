"""What each user asks of the server."""

from dataclasses import dataclass


@dataclass(slots=True)
class Traffic:
    """Requests count as they arrive, whether or not they then succeed."""

    reads: int = 0
    writes: int = 0
    # A list of several pages counts once.
    lists: int = 0
    # Those of the lists that the same connection had made before.
    relists: int = 0
    watches: int = 0
    # Events sent to its watches, bookmarks aside.
    deliveries: int = 0
