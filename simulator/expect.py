"""A scenario's `expect`: the user's own upper limits on a report."""

from collections.abc import Iterator

from simulator.faults.schedule import no_such_pool, pools_matching
from simulator.report import ExpectationResult, QueueWait, Report
from simulator.scenario.fault_format import WaitLimits
from simulator.scenario.plan import Plan

SECONDS = "seconds"


def check_expect(plan: Plan) -> None:
    """Raises `ScenarioError` for a limit that could never be missed."""
    document = plan.document
    expect = document.scenario.expect
    if expect.recovery is not None and not document.scenario.faults:
        raise document.error("expect.recovery", "the scenario has no `faults` to recover from")
    for pattern in expect.pools:
        if not pattern or not pools_matching(plan, pattern):
            raise document.error(f"expect.pools.{pattern}", no_such_pool(plan, pattern))


def judge(plan: Plan, report: Report) -> None:
    report.set_expectations(
        [
            ExpectationResult(name, limit, measured, measured is not None and measured <= limit, unit)
            for name, limit, measured, unit in _measures(plan, report)
            if limit is not None
        ]
    )


def misses(report: Report) -> Iterator[str]:
    for result in report.expectations:
        if not result.met:
            unit = " s" if result.unit == SECONDS else ""
            measured = "never" if result.measured is None else f"{result.measured:,.10g}{unit}"
            yield f"expect.{result.name}: {measured}, where the limit is {result.limit:,.10g}{unit}"


# A name, its limit, what was measured, and the unit.
Measure = tuple[str, float | None, float | None, str]


def _measures(plan: Plan, report: Report) -> Iterator[Measure]:
    expect = plan.document.scenario.expect
    yield "converge", expect.converge, report.converged_seconds, SECONDS
    times = [fault.recovery_seconds for fault in report.faults]
    yield "recovery", expect.recovery, None if None in times else max(filter(None, times), default=0), SECONDS
    yield from _waits("queueWait", expect.queue_wait, report.queue_wait)
    for pattern, limits in expect.pools.items():
        # A shard's report has only its own pools.
        for name in filter(report.pools.__contains__, pools_matching(plan, pattern)):
            yield from _waits(f"pools.{name}.queueWait", limits.queue_wait, report.pools[name].queue_wait)
    yield "writes", expect.writes, report.control_plane_writes, ""
    for phase in expect.pods.__struct_fields__:
        yield f"pods.{phase}", getattr(expect.pods, phase), getattr(report.pods, phase), ""


def _waits(name: str, limits: WaitLimits, wait: QueueWait) -> Iterator[Measure]:
    for figure in limits.__struct_fields__:
        yield f"{name}.{figure}", getattr(limits, figure), getattr(wait, figure), SECONDS
