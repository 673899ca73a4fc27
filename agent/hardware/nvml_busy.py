"""What NVML calls are under way, so that later ones can go round one that hangs."""

from agent.obstacle import not_responding

DRIVER, EVENTS, TOPOLOGY = "driver", "events", "topology"

# One of the names above, or a GPU's index or UUID.
Subject = int | str


class Alone:
    """Marks the subject of a call as busy. It is a class, as a generator would cost more than most calls."""

    __slots__ = ("_busy", "_subject")

    def __init__(self, busy: set[Subject], subject: Subject) -> None:
        self._busy = busy
        self._subject = subject

    def __enter__(self) -> None:
        if self._subject in self._busy:
            raise not_responding("the driver" if self._subject == DRIVER else "the GPU")
        self._busy.add(self._subject)

    def __exit__(self, *_: object) -> None:
        self._busy.discard(self._subject)
