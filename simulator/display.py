"""What a person sees of a run: live progress on stderr, and a summary at the end."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich import box, progress
from rich.console import Console
from rich.table import Table
from rich.text import Text

from gpuplane.cli.layout import printable
from simulator.report import ExpectationResult, FaultResult, QueueWait, Report
from simulator.run import Progress
from simulator.scenario.plan import Plan

SHOWN_POOLS = 12
SHOWN_LINES = 8
REDRAW_SECONDS = 0.2
# Where stderr is a file or a pipe, a line for each phase and otherwise this often.
LOG_SECONDS = 10.0
# From here on, the simulator and not the cluster may be what a real-time run measures.
OVERLOAD_SECONDS = 1.0


def _clock(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


def _length(seconds: float | None) -> str:
    if seconds is None:
        return "never"
    return f"{seconds:.3g} s" if seconds < 60 else _clock(seconds)


@contextmanager
def live_progress(
    plan: Plan, console: Console, time_name: str = "virtual time"
) -> Iterator[Callable[[Progress], None]]:
    gpus = sum(node.gpus for node in plan.nodes)
    totals = {
        "GPUs discovered": gpus,
        "GPUs assigned": sum(len(pool.slots) for pool in plan.pools) or gpus,
        "Pods started": len(plan.pods),
    }
    bars = progress.Progress(
        progress.TextColumn("{task.description}"),
        progress.BarColumn(),
        progress.TextColumn("{task.fields[figure]}"),
        console=console,
        auto_refresh=False,
        transient=True,
        disable=not console.is_interactive,
    )
    heading = bars.add_task("starting", total=None, figure="")
    tasks = [bars.add_task(title, total=total, figure="") for title, total in totals.items()]
    shown_at, shown_phase = 0.0, ""

    def show(now: Progress) -> None:
        nonlocal shown_at, shown_phase
        pause = REDRAW_SECONDS if console.is_interactive else LOG_SECONDS
        if now.phase == shown_phase and time.monotonic() < shown_at + pause:
            return
        shown_at, shown_phase = time.monotonic(), now.phase
        counts = now.discovered, now.assigned, now.pods_started
        state = f"{time_name} {_clock(now.virtual_seconds)}, {now.writes:,} writes"
        if console.is_interactive:
            bars.update(heading, description=now.phase, figure=state)
            for task, count, total in zip(tasks, counts, totals.values(), strict=True):
                bars.update(task, completed=count, figure=f"{count:,} / {total:,}")
            bars.refresh()
        else:
            figures = ", ".join(f"{count:,} {title}" for title, count in zip(totals, counts, strict=True))
            console.print(Text(f"{now.phase}: {figures}; {state}"), soft_wrap=True)

    with bars:
        yield show


def print_summary(report: Report, console: Console) -> None:
    if report.pools:
        console.print(_pool_table(report))
    console.print(_facts(report))
    for title, causes in (
        ("GPUs held back", report.held_back),
        ("Assignments denied", report.denied_assignments),
        ("Pods denied", report.denied_pods),
        ("Pods failed", report.failed_pods),
        ("Pods pending", report.pending_pods),
    ):
        _print_list(console, title, [f"{count:,} x {cause}" for cause, count in causes.items()], "yellow")
    slowest_first = sorted(report.faults, key=_recovery_seconds, reverse=True)
    _print_list(console, "Faults, slowest recovery first", list(map(_fault_line, slowest_first)), "yellow")
    for title, met, colour in (("Expectations met", True, "green"), ("Expectations missed", False, "red")):
        _print_list(
            console, title, [_expectation_line(e) for e in report.expectations if e.met is met], colour
        )
    _print_list(console, "Violations", report.violations, "red")
    console.print(Text(f"\n{_verdict(report)}", style="bold green" if report.ok else "bold red"))


def _verdict(report: Report) -> str:
    parts = [f"violations: {len(report.violations):,}" if report.violations else "no violations"]
    if missed := sum(not result.met for result in report.expectations):
        parts.append(f"expectations missed: {missed:,} of {len(report.expectations):,}")
    elif report.expectations:
        parts.append("all expectations met")
    return f"{'OK' if report.ok else 'FAILED'}: {'; '.join(parts)}"


def _recovery_seconds(fault: FaultResult) -> float:
    return math.inf if fault.recovery_seconds is None else fault.recovery_seconds


def _fault_line(fault: FaultResult) -> str:
    lasted = (fault.ended_seconds or fault.at_seconds) - fault.at_seconds
    when = f"at {_clock(fault.at_seconds)}" + (f" for {_length(lasted)}" if lasted else "")
    recovery = fault.recovery_seconds
    outcome = "never recovered" if recovery is None else f"recovered in {_length(recovery)}"
    return f"{fault.kind}, {fault.target}, {when}: {outcome}"


def _expectation_line(result: ExpectationResult) -> str:
    def figure(value: float | None) -> str:
        # Unrounded, or a near miss would look like a match.
        return "never" if value is None else f"{value:,.12g}{' s' if result.unit == 'seconds' else ''}"

    return f"{result.name}: {figure(result.measured)}, with a limit of {figure(result.limit)}"


def _wait_text(wait: QueueWait) -> str:
    titles = {"p50": "p50", "p95": "p95", "p99": "p99", "max": "longest"}
    text = ", ".join(f"{title} {_length(wait.figure(name))}" for name, title in titles.items())
    return f"{text}; {wait.waiting:,} still waiting" if wait.waiting else text


def _rank(wait: QueueWait) -> tuple[bool, int]:
    # Waits of under a second are no queue, and must not shuffle the scenario's order.
    return "p95" in wait.never, int(wait.p95)


def _pool_table(report: Report) -> Table:
    table = Table("Pool", "Scope", "Unit", box=box.SIMPLE_HEAD, padding=(0, 1, 0, 0), pad_edge=False)
    table.columns[0].overflow = "fold"
    for title in ("Total", "Used", "Peak", "Util.", "Wait p95"):
        table.add_column(title, justify="right")
    if (hidden := len(report.pools) - SHOWN_POOLS) > 0:
        table.caption = f"and {hidden:,} more pools; --json has them all"
    by_wait = sorted(report.pools.items(), key=lambda item: _rank(item[1].queue_wait), reverse=True)
    for name, pool in by_wait[:SHOWN_POOLS]:
        scope = "namespace" if pool.namespace else "cluster"
        table.add_row(
            Text(name),
            scope,
            Text(pool.unit),
            *(f"{units:,}" for units in (pool.total, pool.used, pool.peak_used)),
            f"{pool.utilisation:.0%}",
            _length(pool.queue_wait.figure("p95")) if pool.queue_wait.pods else "-",
        )
    return table


def _facts(report: Report) -> Table:
    pods, writes = report.pods, report.writes
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold")
    table.add_column(overflow="fold")
    facts = {
        "Scenario": f"{printable(report.scenario)}, seed {report.seed}",
        "Fleet": f"{report.devices:,} GPUs on {report.nodes:,} nodes; {report.assigned_devices:,} assigned "
        f"after {_clock(report.converged_seconds)}; at most {report.peak_gpus_in_use:,} in use",
        "Tenants": f"{len(report.pools):,} pools, {report.namespaces:,} namespaces",
        "Pods": f"{pods.running:,} running, {pods.succeeded:,} succeeded, {pods.pending:,} pending, "
        f"{pods.failed:,} failed, {pods.denied:,} denied",
        "Wait": _wait_text(report.queue_wait) if report.queue_wait.pods else "",
        "Faults": _faults_text(report.faults) if report.faults else "",
        "Writes": f"{report.control_plane_writes:,} by controllers and agents, Lease renewals included\n"
        f"until assigned: at most {writes.most_per_device} per GPU, and {writes.others_per_node:g} others "
        f"per node; once settled: {writes.when_settled}",
        "Time": f"{_clock(report.virtual_seconds)} simulated in {report.wall_seconds:.1f} s",
        "Digest": report.digest,
    }
    if report.lag_seconds:
        overloaded = (
            "; it was overloaded, so give it more shards" if report.lag_seconds > OVERLOAD_SECONDS else ""
        )
        facts["Writes"] = f"{report.control_plane_writes:,} by controllers and agents, as seen by watches"
        facts["Time"] = f"{_clock(report.wall_seconds)} in real time"
        facts["Lag"] = f"the simulator's own timers were up to {report.lag_seconds:.2f} s late{overloaded}"
        del facts["Digest"]
    for title, text in facts.items():
        if text:
            table.add_row(title, Text(text))
    return table


def _faults_text(faults: list[FaultResult]) -> str:
    if stuck := sum(fault.recovery_seconds is None for fault in faults):
        return f"{len(faults):,}; no recovery from {stuck:,}"
    return f"{len(faults):,}; the longest recovery took {_length(max(map(_recovery_seconds, faults)))}"


def _print_list(console: Console, title: str, lines: list[str], colour: str) -> None:
    if not lines:
        return
    console.print(Text(f"\n{title}", style=f"bold {colour}"))
    for line in lines[:SHOWN_LINES]:
        # A crash's traceback has several lines.
        console.print(Text("  " + "\n  ".join(map(printable, line.split("\n")))), soft_wrap=True)
    if hidden := lines[SHOWN_LINES:]:
        console.print(Text(f"  and {len(hidden):,} more; --json has them all"))
