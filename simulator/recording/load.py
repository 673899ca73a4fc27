"""The API server's load, by the component that causes it."""

from collections.abc import Mapping
from itertools import islice
from operator import attrgetter

from fakes import scheduler
from fakes.apiserver.traffic import Traffic
from fakes.dra import claim_controller
from gpuplane.admission.manifests import AGENT_USER
from simulator.history import Curve
from simulator.ledger import CONTROLLER_USER
from simulator.recording.series import Series
from simulator.report import ApiLoad

# The simulator's own watches, which a real cluster would not have. Any user whose name starts so.
OBSERVER_USER = "observer"

COMPONENTS = ("controller", "agents", "webhook", "kubelets", "scheduler", "people", "other")
CHARTED = ("writes", "relists", "deliveries")

_BY_USER = {
    CONTROLLER_USER: "controller",
    AGENT_USER: "agents",
    "webhook": "webhook",
    scheduler.USER: "scheduler",
    claim_controller.USER: "scheduler",
    "admin": "people",
}


def component_of(user: str) -> str | None:
    if user.startswith(OBSERVER_USER):
        return None
    return "kubelets" if user.startswith("system:node:") else _BY_USER.get(user, "other")


class _Rate:
    """Of one counter, summed over a component's users."""

    def __init__(self, what: str, members: list[Traffic]) -> None:
        self._series = Series()
        self._read = attrgetter(what)
        self._members = members
        self._count = 0

    def sample(self, since: float, now: float) -> None:
        count = sum(map(self._read, self._members))
        self._series.add(since, (count - self._count) / (now - since))
        self._count = count

    def curve(self) -> Curve:
        curve = self._series.curve()
        return Curve(curve.times, [float(f"{rate:.3g}") for rate in curve.values])


class LoadMeter:
    def __init__(self, traffic: Mapping[str, Traffic]) -> None:
        """`traffic` is the server's own, by user. It only grows."""
        self._traffic = traffic
        self._sorted = 0
        self._members: dict[str, list[Traffic]] = {component: [] for component in COMPONENTS}
        self._rates = {
            (component, what): _Rate(what, members)
            for component, members in self._members.items()
            for what in CHARTED
        }
        self.sampled_at = 0.0

    def sample(self, now: float) -> None:
        """Note the mean rates since the last sample."""
        if now <= self.sampled_at:
            return
        self._sort_new_users()
        for rate in self._rates.values():
            rate.sample(self.sampled_at, now)
        self.sampled_at = now

    def totals(self) -> dict[str, ApiLoad]:
        self._sort_new_users()
        return {
            component: ApiLoad(*(sum(map(attrgetter(what), members)) for what in ApiLoad.__struct_fields__))
            for component, members in self._members.items()
            if members
        }

    def curves(self) -> dict[str, dict[str, Curve]]:
        return {
            component: {what: self._rates[component, what].curve() for what in CHARTED}
            for component, members in self._members.items()
            if members
        }

    def _sort_new_users(self) -> None:
        if self._sorted < len(self._traffic):
            for user, traffic in islice(self._traffic.items(), self._sorted, None):
                if component := component_of(user):
                    self._members[component].append(traffic)
            self._sorted = len(self._traffic)
