"""How often to ask, and how long to wait after a failure."""

import asyncio

# One that has to wait at all waits this much longer. Tokens gather meanwhile, so the calls that follow need
# no timer, and those for one node stay together.
GATHER_SECONDS = 0.2


class TokenBucket:
    """`burst` calls at once, and `qps` a second after that. A waiter keeps its token."""

    def __init__(self, qps: float, burst: int) -> None:
        if qps <= 0 or burst < 1:
            raise ValueError(f"qps must be above 0 and burst at least 1, not {qps} and {burst}")
        self._interval = 1 / qps
        self._credit = (burst - 1) / qps
        self._full_at = float("-inf")

    def reserve(self) -> float:
        """Take a token. Returns the seconds until it may be used."""
        now = asyncio.get_running_loop().time()
        start = max(self._full_at, now)
        self._full_at = start + self._interval
        wait = start - self._credit - now
        return wait + min(GATHER_SECONDS, self._credit) if wait > 1e-9 else 0.0

    def try_take(self) -> bool:
        """Take a token only if it may be used now."""
        before = self._full_at
        if self.reserve():
            self._full_at = before
            return False
        return True


def backoff(failures: int, *, first: float, most: float) -> float:
    """The wait after the given number of failures in a row: `first`, doubling up to `most`."""
    return min(most, first * 2.0 ** min(failures - 1, 32))
