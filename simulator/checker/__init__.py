"""The invariants, checked against the fakes' ground truth.

It reads stored JSON, the machines and the kubelets' books, and imports nothing from the code that it
checks. The names and rules that it spells out again are those of the public API.
"""

from collections.abc import Collection

from fakes.apiserver.storage import Storage
from fakes.kubelet.kubelet import Kubelet
from simulator.checker.conduct import ConductCheck
from simulator.checker.devices import DeviceCheck
from simulator.checker.exclusion import ExclusionCheck
from simulator.checker.harm import Harm
from simulator.checker.nodes import node_violations
from simulator.checker.pods import capacity_violations, class_violations, pod_violations
from simulator.checker.terms import Json, Snapshot


class Checker:
    def __init__(self, storage: Storage, approval: Json) -> None:
        """`approval` is the setting `deviceApproval`."""
        self.storage = storage
        self.approval = approval
        self.kubelets: dict[str, Kubelet] = {}
        self._exclusion = ExclusionCheck(storage)
        self._conduct: ConductCheck | None = None
        self._seen: dict[str, None] = {}
        storage.on_slice = self._on_slice

    def watch(self, kubelet: Kubelet) -> None:
        """Check the node at each offer and container start, so that a passing overlap is caught too."""
        self.kubelets[kubelet.machine.name] = kubelet
        kubelet.observer = self._check_node

    def allow_for(self, harm: Harm) -> ConductCheck:
        """From now on, also check how the cluster behaves under faults."""
        self._conduct = ConductCheck(self.storage, harm)
        return self._conduct

    def note(self, violation: str) -> None:
        self._seen[violation] = None

    def violations(self, *, disturbed: bool = False, shared: Collection[str] = ()) -> list[str]:
        """All that was seen so far, and what is wrong now. Statuses lag, so the cluster must have settled.

        `disturbed` says that GPUs were withdrawn while Pods were starting, for which a kubelet may fail them.
        The `shared` pools also have GPUs on nodes that are not watched, so their figures cannot be judged.
        """
        now = self.wrong_now(disturbed=disturbed, shared=shared)
        return [*self._seen, *now]

    def excuse_failures(self) -> Collection[str]:
        """The failed Pods that faults account for. Call it before the harm done is forgotten."""
        return self._conduct.excused() if self._conduct else ()

    def seen(self) -> list[str]:
        return list(self._seen)

    def wrong_now(self, *, disturbed: bool = False, shared: Collection[str] = ()) -> list[str]:
        for kubelet in self.kubelets.values():
            self._check_node(kubelet)
        cluster = Snapshot(self.storage, self.kubelets.values())
        devices, conduct = DeviceCheck(cluster, self.approval), self._conduct
        return [
            *devices.violations(),
            *(node_violations(cluster, conduct.harm) if conduct else ()),
            *capacity_violations(cluster, devices.totals, shared),
            *class_violations(cluster),
            *pod_violations(cluster, disturbed=disturbed, excused=self.excuse_failures()),
        ]

    def _on_slice(self, piece: Json) -> None:
        if kubelet := self.kubelets.get(piece["spec"].get("nodeName")):
            self._check_node(kubelet)

    def _check_node(self, kubelet: Kubelet) -> None:
        self._seen |= dict.fromkeys(self._exclusion.violations(kubelet))
        if self._conduct:
            self._seen |= dict.fromkeys(self._conduct.violations(kubelet))
