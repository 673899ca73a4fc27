"""What is still wrong with one part of a cluster that is on the move. Each answer is "" once nothing is."""

from collections import Counter
from itertools import chain

from fakes.apiserver.table import Record, decode
from simulator.checker import Checker
from simulator.checker.devices import DeviceCheck
from simulator.checker.harm import Harm
from simulator.checker.nodes import node_violations
from simulator.checker.pods import needless_waits, units_in_use, was_not_admitted
from simulator.checker.terms import Json, PoolKey, Snapshot

# A member's pool, and how many instances of each profile it can hold.
_Member = tuple[PoolKey, dict[str, int]] | None


class Progress:
    """It is asked often, so it decodes no pool and no member again that has not changed."""

    def __init__(self, checker: Checker, harm: Harm) -> None:
        self._checker = checker
        self._harm = harm
        self._storage = checker.storage
        self._snapshot: tuple[int, Snapshot] | None = None
        self._members: dict[str, tuple[int, _Member]] = {}

    def of_node(self, name: str) -> str:
        cluster = self._cluster().only([self._checker.kubelets[name]])
        if not cluster.kubelets:
            return f"{name} has no Node"
        devices = DeviceCheck(cluster, self._checker.approval)
        return next(chain(devices.violations(), node_violations(cluster, self._harm)), "")

    def of_pools(self, names: dict[str, None], *, unknown_use: set[str]) -> str:
        """Takes those out of `names` that are right now. `unknown_use` holds resources."""
        cluster = self._cluster()
        totals: Counter[PoolKey] = Counter()
        for record in self._storage.tables["gpudevices"].records.values():
            if (member := self._member(record)) and member[0].name in names and member[0] in cluster.pools:
                resource = cluster.pools[member[0]]["spec"]["resource"]
                instances = member[1].get(resource["migProfile"], 0) if "migProfile" in resource else 1
                totals[member[0]] += instances * resource["slicesPerUnit"]
        used, problem = units_in_use(self._checker.kubelets.values()), ""
        for name in list(names):
            wrong = ""
            for key in cluster.by_name.get(name, ()):
                shown = cluster.pools[key].get("status", {}).get("capacity", {})
                if shown.get("total") != totals[key] or (
                    shown.get("used") != used[key] and key.resource not in unknown_use
                ):
                    wrong = f"pool {name} shows {shown}, and has {totals[key]} with {used[key]} in use"
            if not wrong:
                del names[name]
            problem = problem or wrong
        return problem

    def pending_pods(self) -> list[str]:
        return [record.key for record in self._storage.tables["pods"].where("status.phase=Pending")]

    def of_pods(self, keys: list[str], *, away: set[str]) -> str:
        """Whether each has reached a kubelet, or rightly waits. Nothing is asked of the nodes `away`."""
        records, unbound = self._storage.tables["pods"].records, []
        for pod in (decode(records[key].raw) for key in keys if key in records):
            if pod["status"]["phase"] != "Pending":
                continue
            if (node := pod["spec"].get("nodeName")) is None:
                unbound.append(pod)
            elif node not in away and not (self._is_initialising(pod, node) or was_not_admitted(pod)):
                return f"Pod {pod['metadata']['name']} is bound to {node}, and still Pending"
        there = (kubelet for name, kubelet in self._checker.kubelets.items() if name not in away)
        return next(needless_waits(self._cluster().only(there), unbound), "") if unbound else ""

    def _is_initialising(self, pod: Json, node: str) -> bool:
        bookings = self._checker.kubelets[node].devices.bookings
        return "initContainers" in pod["spec"] and pod["metadata"]["uid"] in bookings

    def _cluster(self) -> Snapshot:
        if self._snapshot is None or self._snapshot[0] != self._storage.version:
            self._snapshot = self._storage.version, Snapshot(self._storage, ())
        return self._snapshot[1]

    def _member(self, record: Record) -> _Member:
        known = self._members.get(record.key)
        if known is None or known[0] != record.version:
            status, member = decode(record.raw).get("status", {}), None
            if "poolRef" in status:
                types = status["hardware"].get("mig", {}).get("types", ())
                member = PoolKey.of(status["poolRef"]), {t["name"]: t["count"] for t in types}
            known = self._members[record.key] = record.version, member
        return known[1]
