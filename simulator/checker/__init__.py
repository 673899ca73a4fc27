"""The invariants, checked against the fakes' ground truth.

It reads stored JSON, the machines and the kubelets' books, and imports nothing from the code that it
checks. The names that it spells out again are those of the public API.
"""

from fakes.apiserver.storage import Storage
from fakes.kubelet.kubelet import Kubelet
from simulator.checker.exclusion import ExclusionCheck
from simulator.checker.status import StatusCheck


class Checker:
    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._kubelets: list[Kubelet] = []
        self._exclusion = ExclusionCheck(storage)
        self._seen: dict[str, None] = {}

    def watch(self, kubelet: Kubelet) -> None:
        """Check the node at each offer and container start, so that a passing overlap is caught too."""
        self._kubelets.append(kubelet)
        kubelet.observer = self._check_node

    def violations(self) -> list[str]:
        """All that was seen so far, and what is wrong now. Statuses lag, so the cluster must have settled."""
        for kubelet in self._kubelets:
            self._check_node(kubelet)
        return [*self._seen, *StatusCheck(self._storage, self._kubelets).violations()]

    def _check_node(self, kubelet: Kubelet) -> None:
        self._seen |= dict.fromkeys(self._exclusion.violations(kubelet))
