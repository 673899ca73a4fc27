"""The invariants, checked against the fakes' ground truth.

It reads stored JSON, the machines and the kubelets' books, and imports nothing from the code that it
checks. The names and rules that it spells out again are those of the public API.
"""

from collections.abc import Collection

from fakes.apiserver.storage import Storage
from fakes.kubelet.kubelet import Kubelet
from simulator.checker.devices import DeviceCheck
from simulator.checker.exclusion import ExclusionCheck
from simulator.checker.pods import capacity_violations, pod_violations
from simulator.checker.terms import Json, Snapshot


class Checker:
    def __init__(self, storage: Storage, approval: Json) -> None:
        """`approval` is the setting `deviceApproval`."""
        self._storage = storage
        self._approval = approval
        self._kubelets: list[Kubelet] = []
        self._exclusion = ExclusionCheck(storage)
        self._seen: dict[str, None] = {}

    def watch(self, kubelet: Kubelet) -> None:
        """Check the node at each offer and container start, so that a passing overlap is caught too."""
        self._kubelets.append(kubelet)
        kubelet.observer = self._check_node

    def violations(self, *, disturbed: bool = False, shared: Collection[str] = ()) -> list[str]:
        """All that was seen so far, and what is wrong now. Statuses lag, so the cluster must have settled.

        `disturbed` says that GPUs were withdrawn while Pods were starting, for which a kubelet may fail them.
        The `shared` pools also have GPUs on nodes that are not watched, so their figures cannot be judged.
        """
        for kubelet in self._kubelets:
            self._check_node(kubelet)
        cluster = Snapshot(self._storage, self._kubelets)
        devices = DeviceCheck(cluster, self._approval)
        return [
            *self._seen,
            *devices.violations(),
            *capacity_violations(cluster, devices.totals, shared),
            *pod_violations(cluster, disturbed=disturbed),
        ]

    def _check_node(self, kubelet: Kubelet) -> None:
        self._seen |= dict.fromkeys(self._exclusion.violations(kubelet))
