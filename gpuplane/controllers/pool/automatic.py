"""Finds the pools that would take a GPU automatically, without trying them all."""

from collections.abc import Iterator

from gpuplane.api import names
from gpuplane.api.core import Node
from gpuplane.api.device import Device, assignments
from gpuplane.api.eligibility import marker_problem
from gpuplane.api.pool import Pool
from gpuplane.controllers.cache import Cache
from gpuplane.controllers.node_rules import selects_gpu
from gpuplane.controllers.settings import DeviceApproval

# Labels that a GPU must have, sorted by key.
Needs = tuple[tuple[str, str | None], ...]


def wants_a_pool(device: Device) -> bool:
    """Approved for automatic assignment, not opted out, and in no pool."""
    return (
        device.status.auto_attach
        and device.metadata.annotations.get(names.AUTO_ASSIGN) != "false"
        and not assignments(device.metadata)
        and not marker_problem(device)
    )


class AutomaticPools:
    """A GPU costs one look-up for each distinct set of label keys that selectors use."""

    def __init__(self, cache: Cache, approval: DeviceApproval) -> None:
        self._cache = cache
        self._namespaces = {"", *approval.namespaces}
        self._indexes = [(i.index(self._key_sets), i.index(self._needs)) for i in cache.pools.informers]

    def takes_part(self, pool: Pool) -> bool:
        rules = pool.spec.device_assignment
        return (
            rules.auto_approve_selector is not None
            and not rules.auto_approve_selector.empty
            and not rules.require_annotation
            and pool.metadata.namespace in self._namespaces
        )

    def candidates(self, device: Device, node: Node) -> list[Pool]:
        """Oldest first."""
        own = device.metadata.labels
        views = node.metadata.labels | own, own | node.metadata.labels
        found = {
            pool.metadata.uid: pool
            for by_keys, by_needs in self._indexes
            for keys in by_keys.keys()  # noqa: SIM118
            for labels in views
            for pool in by_needs[tuple((key, labels.get(key)) for key in keys)]
        }
        matching = (
            pool
            for pool in found.values()
            if selects_gpu(pool.spec.device_assignment.auto_approve_selector, own, node)
            and self._cache.winner(pool.metadata.name) is pool
        )
        return sorted(matching, key=lambda pool: pool.seniority)

    def _needs(self, pool: Pool) -> Iterator[Needs]:
        """The selector's matchLabels, with each value of its first `In` requirement."""
        selector = pool.spec.device_assignment.auto_approve_selector
        if selector and self.takes_part(pool):
            choice = next((r for r in selector.match_expressions if r.operator == "In"), None)
            for extra in [{choice.key: value} for value in choice.values] if choice else [{}]:
                yield tuple(sorted((extra | selector.match_labels).items()))

    def _key_sets(self, pool: Pool) -> Iterator[tuple[str, ...]]:
        return (tuple(key for key, _ in needs) for needs in self._needs(pool))
