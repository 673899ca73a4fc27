"""The outcome of a load test, and what limited it."""

from typing import Literal

import msgspec

from simulator.loadtest.tally import Load, PathTally, Problem, Tally

# A process that runs, or waits for a core, this much of the time makes its work queue up.
BUSY = 0.85
# This much of `--rate` counts as all of it.
REACHED = 0.95

Bottleneck = Literal["generator", "webhook", "users"]


class Row(msgspec.Struct, rename="camel"):
    reviews: int
    per_second: float
    # Of the reviews that got a verdict.
    p50_ms: float | None
    p95_ms: float | None
    p99_ms: float | None
    wrong_verdicts: int
    errors: int


class Result(msgspec.Struct, rename="camel"):
    ok: bool
    url: str
    pools: int
    seed: int
    users: int
    rate: float | None
    seconds: float
    overall: Row
    paths: dict[str, Row]
    rules: dict[str, int]
    problems: list[Problem]
    # Shares of one core.
    generator_cpu: float
    generator_queued: float
    webhook_cpu: float | None
    reviews_per_webhook_cpu_second: float | None
    rate_reached: bool | None
    bottleneck: Bottleneck | None

    def to_json(self) -> bytes:
        return msgspec.json.format(msgspec.json.encode(self)) + b"\n"


def _row(tally: PathTally, seconds: float) -> Row:
    p50, p95, p99 = map(tally.percentile, (50, 95, 99))
    reviews, per_second = tally.verdicts + tally.errors, round(tally.verdicts / seconds, 1)
    return Row(reviews, per_second, p50, p95, p99, tally.wrong, tally.errors)


def summarise(tally: Tally, load: Load, *, url: str, pools: int, seed: int) -> Result:
    overall = _row(tally.overall(), tally.seconds)
    cpu, queued = tally.generator_cpu_seconds / tally.seconds, tally.generator_queued_seconds / tally.seconds
    server = tally.server_cpu_seconds
    # One review of slack, as a short and slow test may end just before its last is due.
    reached = None if load.rate is None else overall.reviews + 1 >= REACHED * load.rate * load.seconds
    bottleneck: Bottleneck | None = None
    if server and server / tally.seconds >= BUSY:
        bottleneck = "webhook"
    elif cpu + queued >= BUSY:
        bottleneck = "generator"
    elif not reached:
        bottleneck = "users"
    return Result(
        ok=bool(overall.reviews) and not (overall.wrong_verdicts or overall.errors),
        url=url,
        pools=pools,
        seed=seed,
        users=load.users,
        rate=load.rate,
        seconds=round(tally.seconds, 3),
        overall=overall,
        paths={path: _row(tally.paths[path], tally.seconds) for path in sorted(tally.paths)},
        rules=dict(sorted(tally.rules.items())),
        problems=sorted(tally.problems, key=lambda problem: -problem.count),
        generator_cpu=round(cpu, 3),
        generator_queued=round(queued, 3),
        webhook_cpu=None if server is None else round(server / tally.seconds, 3),
        reviews_per_webhook_cpu_second=round(overall.reviews / server) if server else None,
        rate_reached=reached,
        bottleneck=bottleneck,
    )
