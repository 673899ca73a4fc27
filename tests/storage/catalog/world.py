"""The catalog's rules, with layers that are dictionaries and actors that may stop between any two steps."""

from dataclasses import dataclass

from agent.storage.catalog import attaching, layers, merging, owning, provisioning
from agent.storage.catalog.merging import Merge
from agent.storage.catalog.model import Attachment, Catalog, Export
from agent.storage.catalog.provisioning import UNIT, Blank, Order, SizeRange

NODES = ("a", "b")
MOVABLE = Attachment(block=True, multi_node=True)


@dataclass
class Daemon:
    """What a node really has open, which the catalog hears of later."""

    node: str
    chain: tuple[str, ...]


class World:
    def __init__(self):
        self.catalog = Catalog(mark="0", nodes=NODES)
        # By LV, the blocks that it holds.
        self.lun = {}
        self.daemons = {}
        self._names = 0

    def apply(self, rule, *arguments):
        """Each rule is applied twice, as after an answer that was lost."""
        self.catalog = rule(self.catalog, *arguments)
        assert rule(self.catalog, *arguments) == self.catalog, f"{rule.__name__} is not idempotent"

    def blanks(self, sizes):
        maker = self._name()
        self.apply(layers.draft, maker, len(sizes))
        names = layers.drafts_of(self.catalog, maker)
        self.lun |= {name: {} for name in names}
        return [Blank(name, size) for name, size in zip(names, sizes, strict=True)]

    def order(self, export=Export.AUTO, **source):
        return Order(self._name(), SizeRange(0 if source else UNIT), export, **source)

    def create(self, **source):
        order = self.order(**source)
        blanks = self.blanks(provisioning.blanks_for_volume(self.catalog, order))
        self.apply(provisioning.create_volume, order, blanks)
        return provisioning.existing_volume(self.catalog, order).id

    def snapshot(self, volume):
        name = self._name()
        blanks = self.blanks(provisioning.blanks_for_snapshot(self.catalog, name, volume))
        self.apply(provisioning.create_snapshot, name, volume, 1, blanks)
        return provisioning.existing_snapshot(self.catalog, name, volume).id

    def stage(self, volume, node="a"):
        self.apply(attaching.attach, volume, node, MOVABLE)
        chain = self.catalog.chain_of(volume)
        self.apply(owning.claim, volume, node, chain)
        self.daemons[volume] = Daemon(node, chain)

    def write(self, volume, block, value):
        self.lun[self.daemons[volume].chain[-1]][block] = value

    def switch(self, volume):
        self.daemons[volume].chain = self.catalog.chain_of(volume)

    def report(self, volume):
        daemon = self.daemons[volume]
        self.apply(owning.applied, volume, daemon.node, daemon.chain, self.catalog.volume(volume).size)

    def unstage(self, volume):
        """Also for an owner that has died, once its leases have expired."""
        self.daemons.pop(volume, None)
        if owner := self.catalog.volume(volume).owner:
            self.apply(owning.release, volume, owner.node)
        self.apply(attaching.detach, volume, "")

    def touch(self, volume, block=0, value="data"):
        self.stage(volume)
        self.write(volume, block, value)
        self.unstage(volume)

    def copy(self, fold):
        """Returns the layer that was written."""
        target = self.blanks([UNIT])[0].name if isinstance(fold, Merge) else fold.head
        self.lun[target] = self.read((*fold.layers, target))
        return target

    def finish(self, fold, target):
        if isinstance(fold, Merge):
            self.catalog = merging.merged(self.catalog, fold, target)
        else:
            self.apply(owning.streamed, fold.volume, fold.head, fold.layers)

    def wipe(self):
        leased = {layer for daemon in self.daemons.values() for layer in daemon.chain}
        for name in layers.removable(self.catalog):
            if name not in leased:
                del self.lun[name]
                self.apply(layers.forget, name)

    def settle(self):
        """With no owners about. Each fold shortens a chain, so this ends."""
        while folds := merging.folds(self.catalog):
            before = self._total_depth()
            self.finish(folds[0], self.copy(folds[0]))
            assert self._total_depth() < before
        self.wipe()

    def read(self, chain):
        return {block: value for layer in chain for block, value in self.lun[layer].items()}

    def chain(self, name):
        if name in self.catalog.volumes:
            return self.catalog.chain_of(name)
        return self.catalog.chain(self.catalog.snapshots[name].layer)

    def _total_depth(self):
        return sum(len(self.chain(name)) for name in (*self.catalog.volumes, *self.catalog.snapshots))

    def _name(self):
        self._names += 1
        return f"name-{self._names}"
