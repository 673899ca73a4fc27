"""`sim run --kubeconfig`: a scenario's fake nodes visit a real cluster, and leave again."""

import asyncio
import os
import signal
from collections.abc import Callable
from typing import NamedTuple

from gpuplane.kube.credentials import Credentials
from gpuplane.kube.errors import ApiError
from simulator.live.guest import Guest, Unwelcome
from simulator.live.nodes import FakeNodes
from simulator.live.play import Play
from simulator.live.realtime import stop_signals
from simulator.live.share import Share
from simulator.report import Report
from simulator.run import Progress

REMOVAL_ATTEMPTS = 4
_THE_REST = "in a minute, the same command starts by removing the rest"


class Visit(NamedTuple):
    # None if a signal stopped the run.
    report: Report | None
    signal: int


async def visit(
    access: Credentials, share: Share, *, show: Callable[[Progress], None], say: Callable[[str], None]
) -> Visit:
    """Raises `Unwelcome` or `ScenarioError`. Whatever happens once it has begun, it cleans up."""
    async with access.connect() as client:
        guest = Guest(client, share)
        try:
            await guest.look_around()
        except ApiError as error:
            raise Unwelcome(str(error)) from None
        say(f"{len(share.plan.nodes):,} fake nodes join, labelled {share.selector}")
        nodes = FakeNodes(client, guest_pods=share.selector)
        play = Play(client, share.plan, guest, nodes, selector=share.selector, whole_pools=share.whole_pools)
        playing = asyncio.create_task(play.to_the_end(show))
        signals: list[int] = []

        def stop(number: int) -> None:
            signals.append(number)
            # Not on a hang-up, which the terminal and the shell may both send.
            if signals[1:] and number != signal.SIGHUP:
                say(f"stopped at once; {_THE_REST}")
                os._exit(128 + number)
            if not signals[1:]:
                playing.cancel()

        for number in stop_signals():
            asyncio.get_running_loop().add_signal_handler(number, stop, number)
        report = None
        try:
            report = await playing
        except asyncio.CancelledError:
            if not signals:
                raise
        finally:
            say("removing the run's nodes, pools and Pods")
            if problem := await _leave(guest, say):
                say(problem)
        if report and problem:
            report.ok, report.violations = False, [*report.violations, problem]
        return Visit(report, signals[0] if signals else 0)


async def _leave(guest: Guest, say: Callable[[str], None]) -> str | None:
    for attempt in range(REMOVAL_ATTEMPTS):
        await asyncio.sleep(attempt**2)
        try:
            if stuck := await guest.leave():
                say(f"the cluster has yet to finish deleting the namespaces {', '.join(stuck)}")
        except ApiError as error:
            failure = error
        else:
            return None
    return f"not all of the run could be removed ({failure}); {_THE_REST}"
