"""What the load generator is asked for, and what it counts."""

import math
from collections import Counter

import msgspec


class Load(msgspec.Struct):
    cases_file: str
    tally_file: str
    users: int
    # Reviews a second, or None for as many as the users can send.
    rate: float | None
    seconds: float
    # If the webhook runs on this machine.
    server_pid: int | None


class Problem(msgspec.Struct):
    path: str
    # The rule whose verdict was wrong, or None for a review that got no verdict.
    rule: str | None
    count: int
    example: str


class PathTally(msgspec.Struct):
    # How many verdicts took each number of microseconds. Locust's own table has whole milliseconds.
    latencies: dict[int, int] = {}
    wrong: int = 0
    errors: int = 0

    def time(self, milliseconds: float) -> None:
        """To three digits, which keeps the table small however long the test."""
        microseconds = round(float(f"{milliseconds * 1000:.3g}"))
        self.latencies[microseconds] = self.latencies.get(microseconds, 0) + 1

    @property
    def verdicts(self) -> int:
        return sum(self.latencies.values())

    def percentile(self, percent: float) -> float | None:
        """By nearest rank, in milliseconds."""
        rank = math.ceil(self.verdicts * percent / 100)
        for microseconds in sorted(self.latencies):
            rank -= self.latencies[microseconds]
            if rank <= 0:
                return microseconds / 1000
        return None


class Tally(msgspec.Struct):
    paths: dict[str, PathTally] = {}
    # Verdicts, by the rule of their case.
    rules: dict[str, int] = {}
    problems: list[Problem] = []
    seconds: float = 0.0
    generator_cpu_seconds: float = 0.0
    # While it was ready to run, and had no core.
    generator_queued_seconds: float = 0.0
    server_cpu_seconds: float | None = None

    def overall(self) -> PathTally:
        latencies: Counter[int] = Counter()
        for path in self.paths.values():
            latencies.update(path.latencies)
        paths = self.paths.values()
        return PathTally(dict(latencies), sum(p.wrong for p in paths), sum(p.errors for p in paths))
