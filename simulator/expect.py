"""A scenario's `expect`: the user's own upper limits on a report."""

from collections.abc import Iterator

from simulator.faults.schedule import NOTHING, no_such_pool, pools_matching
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
    if expect.queue_wait != WaitLimits() and not plan.pods:
        raise document.error("expect.queueWait", "the scenario has no Pods that could wait")
    asked = _asked_for(plan)
    for pattern, limits in expect.pools.items():
        place = f"expect.pools.{pattern}"
        if not pattern or not (names := pools_matching(plan, pattern)):
            raise document.error(place, no_such_pool(plan, pattern))
        if limits.queue_wait == WaitLimits():
            raise document.error(place, "sets no limit; write such as {queueWait: {p95: 10m}}")
        if asked.isdisjoint(names):
            raise document.error(place, "no Pod of the scenario asks for it, so none could wait")


def _asked_for(plan: Plan) -> set[str]:
    return {pod.pool.name for pod in plan.pods} if plan.document.scenario.expect.pools else set()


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
    yield "converge", expect.converge, _convergence(report), SECONDS
    yield "recovery", expect.recovery, _longest_recovery(report), SECONDS
    yield from _waits("queueWait", expect.queue_wait, report.queue_wait, report)
    # A shard's report has only its own pools.
    judged = _asked_for(plan) & report.pools.keys()
    for pattern, limits in expect.pools.items():
        for name in filter(judged.__contains__, pools_matching(plan, pattern)):
            wait = report.pools[name].queue_wait
            yield from _waits(f"pools.{name}.queueWait", limits.queue_wait, wait, report)
    yield "writes", expect.writes, report.control_plane_writes, ""
    for phase in expect.pods.__struct_fields__:
        yield f"pods.{phase}", getattr(expect.pods, phase), getattr(report.pods, phase), ""


def _convergence(report: Report) -> float | None:
    """A cluster in which no GPU joins a pool settles at once. Faults may have taken them all since."""
    joined = report.assigned_devices or report.faults
    return report.converged_seconds if joined and not report.denied_assignments else None


def _longest_recovery(report: Report) -> float | None:
    """With `perHour`, a seed may rightly draw no fault at all."""
    times = [fault.recovery_seconds for fault in report.faults if fault.target != NOTHING]
    if None in times or (report.faults and not times):
        return None
    return max(filter(None, times), default=0)


def _waits(name: str, limits: WaitLimits, wait: QueueWait, report: Report) -> Iterator[Measure]:
    all_denied = report.pods.denied and not wait.pods
    for figure in limits.__struct_fields__:
        measured = None if all_denied else wait.figure(figure)
        yield f"{name}.{figure}", getattr(limits, figure), measured, SECONDS
