"""The scheduler's view of DRA: for each node and extended resource, the devices that are free."""

from collections import Counter
from collections.abc import Callable, Iterable

from fakes.dra.kinds import CLAIM, DEVICE_CLASS, RESOURCE_SLICE, Claim, DeviceClass, DeviceKey, ResourceSlice
from fakes.dra.selectors import ClassSelector, Trait, traits
from gpuplane.kube.client import Client
from gpuplane.kube.informer import Informer
from gpuplane.tasks import TaskScope

# A driver, and the name of one of its pools of slices.
_Pool = tuple[str, str]


class Inventory:
    def __init__(self, client: Client, *, on_change: Callable[[str], None]) -> None:
        """`on_change` is told of a node whose free devices may differ, other than by `hold`."""
        self.claims = Informer(client, CLAIM)
        self._classes = Informer(client, DEVICE_CLASS)
        self._slices = Informer(client, RESOURCE_SLICE)
        self._on_change = on_change
        self._by_node = self._slices.index(lambda piece: (piece.spec.node_name,))
        self._by_pod = self.claims.index(lambda claim: (claim.pod.uid,) if claim.pod else ())
        self._by_resource = self._classes.index(lambda found: (found.spec.extended_resource_name,))
        # By resource; and by their anchor, then by resource.
        self._selectors: dict[str, ClassSelector] = {}
        self._anchored: dict[Trait | None, dict[str, ClassSelector]] = {}
        # By node, then by resource: all the devices that its class selects, in the order of first fit.
        self._selected: dict[str, dict[str, list[DeviceKey]]] = {}
        self._node_of: dict[_Pool, str] = {}
        self._held: Counter[DeviceKey] = Counter()

    async def run(self) -> None:
        async with TaskScope() as scope:
            self._classes.on_change(self._on_class)
            self.claims.on_change(self._on_claim)
            scope.spawn(self._classes.run())
            scope.spawn(self.claims.run())
            # Until all allocations are known, no device is.
            await self.claims.wait_synced()
            self._slices.on_change(self._on_slice)
            await self._slices.run()

    def free(self, node: str) -> dict[str, list[DeviceKey]]:
        return {
            resource: [device for device in devices if device not in self._held]
            for resource, devices in self._selected.get(node, {}).items()
        }

    def publishes(self, node: str, resource: str, devices: Iterable[DeviceKey]) -> bool:
        return set(devices) <= set(self._selected.get(node, {}).get(resource, ()))

    def class_of(self, resource: str) -> str:
        return self._selectors[resource].name

    def claims_of(self, pod_uid: str) -> list[Claim]:
        return self._by_pod[pod_uid]

    def hold(self, devices: Iterable[DeviceKey], change: int) -> None:
        for device in devices:
            self._held[device] += change
            if not self._held[device]:
                del self._held[device]

    def _on_claim(self, old: Claim | None, new: Claim | None) -> None:
        before, after = old.devices if old else [], new.devices if new else []
        if before != after:
            self.hold(before, -1)
            self.hold(after, +1)
            for node in dict.fromkeys(self._node_of.get(device[:2]) for device in (*before, *after)):
                if node:
                    self._on_change(node)

    def _on_class(self, old: DeviceClass | None, new: DeviceClass | None) -> None:
        changed = []
        for resource in dict.fromkeys(found.spec.extended_resource_name for found in (old, new) if found):
            if gone := self._selectors.pop(resource, None):
                del self._anchored[gone.anchor][resource]
                changed.append(gone)
            if resource and (rivals := self._by_resource[resource]):
                # The newest serves the resource, and of two as new the first by name.
                rivals.sort(key=lambda rival: rival.metadata.name)
                selector = ClassSelector(max(rivals, key=lambda rival: rival.metadata.creation_timestamp))
                self._selectors[resource] = self._anchored.setdefault(selector.anchor, {})[resource] = (
                    selector
                )
                changed.append(selector)
        anchors = {selector.anchor for selector in changed}
        for node in list(self._by_node.keys()) if changed else ():
            if None in anchors or any(
                trait in anchors
                for piece in self._by_node[node]
                for device in piece.spec.devices
                for trait in traits(piece.spec.driver, device)
            ):
                self._survey(node)

    def _on_slice(self, old: ResourceSlice | None, new: ResourceSlice | None) -> None:
        for node in dict.fromkeys(piece.spec.node_name for piece in (old, new) if piece):
            self._survey(node)

    def _survey(self, node: str) -> None:
        if not node:
            return
        selected = self._selected[node] = {}
        for piece in usable(self._by_node[node]):
            driver, pool = piece.spec.driver, piece.spec.pool.name
            self._node_of[driver, pool] = node
            for device in piece.spec.devices:
                for anchor in (None, *traits(driver, device)):
                    for resource, selector in self._anchored.get(anchor, {}).items():
                        if selector.selects(driver, device):
                            selected.setdefault(resource, []).append(DeviceKey(driver, pool, device.name))
        self._on_change(node)


def usable(slices: list[ResourceSlice]) -> Iterable[ResourceSlice]:
    """Of each pool its newest generation, even a part of it, unless that names a device twice."""
    pools: dict[_Pool, list[ResourceSlice]] = {}
    for piece in sorted(slices, key=lambda piece: piece.metadata.name):
        pools.setdefault((piece.spec.driver, piece.spec.pool.name), []).append(piece)
    for pieces in pools.values():
        generation = max(piece.spec.pool.generation for piece in pieces)
        newest = [piece for piece in pieces if piece.spec.pool.generation == generation]
        names = [device.name for piece in newest for device in piece.spec.devices]
        if len(set(names)) == len(names):
            yield from newest
