"""A load test's result, for a terminal."""

from collections.abc import Iterator

from gpuplane.cli.layout import Column, Page
from gpuplane.operate.errors import MOST_LISTED, counted
from simulator.loadtest.result import Result, Row


def _milliseconds(value: float | None) -> str:
    return "-" if value is None else f"{value:,.2f}"


_COLUMNS: list[Column[tuple[str, Row]]] = [
    Column("PATH", lambda row: row[0]),
    Column("REVIEWS", lambda row: f"{row[1].reviews:,}", right=True),
    Column("PER SECOND", lambda row: f"{row[1].per_second:,.1f}", right=True),
    Column("p50 ms", lambda row: _milliseconds(row[1].p50_ms), right=True),
    Column("p95 ms", lambda row: _milliseconds(row[1].p95_ms), right=True),
    Column("p99 ms", lambda row: _milliseconds(row[1].p99_ms), right=True),
    Column("WRONG", lambda row: f"{row[1].wrong_verdicts:,}", right=True),
    Column("ERRORS", lambda row: f"{row[1].errors:,}", right=True),
]


def show(result: Result, page: Page) -> None:
    page.table(_COLUMNS, [*result.paths.items(), ("all", result.overall)])
    page.line()
    for sentence in _limits(result):
        page.prose(sentence)
    page.line()
    for problem in result.problems[:MOST_LISTED]:
        what = counted(problem.count, "wrong verdict" if problem.rule else "error")
        page.prose(f"{what} at {problem.path}{f' ({problem.rule})' if problem.rule else ''}, such as:")
        page.prose(problem.example, indent="  ")
    if len(result.problems) > MOST_LISTED:
        page.line(f"and {len(result.problems) - MOST_LISTED} more kinds, which -o json lists")
    overall = result.overall
    if result.ok:
        page.line(f"OK: {counted(overall.reviews, 'review')}, and every verdict is right", "green")
    elif overall.reviews:
        wrong, errors = counted(overall.wrong_verdicts, "wrong verdict"), counted(overall.errors, "error")
        page.line(f"FAILED: {wrong} and {errors}", "red")
    else:
        page.line("FAILED: no review was sent; give a longer --duration", "red")


def _limits(result: Result) -> Iterator[str]:
    queued = result.generator_queued
    waited = f", and waited for one {queued:.0%} of the time" if queued >= 0.1 else ""
    yield f"The load generator used {result.generator_cpu:.0%} of a core{waited}."
    if result.reviews_per_webhook_cpu_second:
        yield (
            f"The webhook used {result.webhook_cpu:.0%} of a core: "
            f"{result.reviews_per_webhook_cpu_second:,.0f} reviews per CPU-second."
        )
    if result.rate_reached is False:
        yield f"The rate of {result.rate:,g} a second was not reached."
    if result.bottleneck == "generator":
        yield (
            "The load generator was the bottleneck, so the webhook may take more, and the latencies include "
            "time spent in the generator. For true latencies give a lower --rate. For more load use "
            "--export, and Locust's workers."
        )
    elif result.bottleneck == "webhook":
        yield "The webhook was the bottleneck."
    elif result.bottleneck == "users":
        yield (
            f"The load was limited by --users {result.users}, as each waits for its answer. Give more: "
            "if the throughput then stays the same, the webhook or the network is the bottleneck."
        )
