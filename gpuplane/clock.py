"""Wall time and jitter, the two things a process takes from its surroundings besides the loop."""

import random
import time
from collections.abc import Callable
from functools import lru_cache


class Clock:
    """Durations are measured on the event loop; this is for timestamps and spreading retries."""

    def __init__(self, *, now: Callable[[], float] = time.time, rng: random.Random | None = None) -> None:
        self.now = now
        self._rng = rng or random.Random()

    def timestamp(self) -> str:
        """Now, as a Kubernetes `Time`."""
        return format_second(int(self.now()))

    def micro_timestamp(self) -> str:
        """Now, as a Kubernetes `MicroTime`."""
        now = self.now()
        return f"{format_second(int(now))[:-1]}.{int(now % 1 * 1e6):06d}Z"

    def jitter(self, seconds: float) -> float:
        """Between `seconds` and twice that, so that a fleet does not act in step."""
        return seconds * (1 + self._rng.random())


@lru_cache(maxsize=1)
def format_second(second: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(second))
