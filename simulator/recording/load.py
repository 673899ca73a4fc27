"""The API server's load, by the component that causes it."""

from collections.abc import Mapping
from itertools import islice
from operator import attrgetter

from fakes.apiserver.traffic import Traffic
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
    "scheduler": "scheduler",
    "admin": "people",
}


def component_of(user: str) -> str | None:
    if user.startswith(OBSERVER_USER):
        return None
    return "kubelets" if user.startswith("system:node:") else _BY_USER.get(user, "other")


class LoadMeter:
    def __init__(self, traffic: Mapping[str, Traffic]) -> None:
        """`traffic` is the server's own, by user. It only grows."""
        self._traffic = traffic
        self._sorted = 0
        self._members: dict[str, list[Traffic]] = {component: [] for component in COMPONENTS}
        self._rates = {(component, what): Series() for component in COMPONENTS for what in CHARTED}
        self._counts = dict.fromkeys(self._rates, 0)
        self.sampled_at = 0.0

    def sample(self, now: float) -> None:
        """Note the mean rates since the last sample."""
        if now <= self.sampled_at:
            return
        self._sort_new_users()
        for key, series in self._rates.items():
            count = self._sum(*key)
            rate = (count - self._counts[key]) / (now - self.sampled_at)
            series.add(self.sampled_at, float(f"{rate:.3g}") if rate else 0)
            self._counts[key] = count
        self.sampled_at = now

    def totals(self) -> dict[str, ApiLoad]:
        self._sort_new_users()
        return {
            component: ApiLoad(*(self._sum(component, what) for what in ApiLoad.__struct_fields__))
            for component, members in self._members.items()
            if members
        }

    def curves(self) -> dict[str, dict[str, Curve]]:
        return {
            component: {what: self._rates[component, what].curve() for what in CHARTED}
            for component, members in self._members.items()
            if members
        }

    def _sum(self, component: str, what: str) -> int:
        return sum(map(attrgetter(what), self._members[component]))

    def _sort_new_users(self) -> None:
        if self._sorted < len(self._traffic):
            for user, traffic in islice(self._traffic.items(), self._sorted, None):
                if component := component_of(user):
                    self._members[component].append(traffic)
            self._sorted = len(self._traffic)
