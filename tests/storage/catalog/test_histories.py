"""Random histories of the controller, the janitor and two nodes, against a model that knows no layers.

`GPUPLANE_SEEDS=100-2000` plays those in place of the usual ones.
"""

import os
import random
from collections import Counter

import pytest

from agent.storage.catalog import keeper, layers, merging, provisioning
from agent.storage.catalog.merging import Merge, Stream
from agent.storage.catalog.provisioning import UNIT, SizeRange
from agent.storage.errors import NotFound, Pending, WrongState
from tests.storage.catalog.world import NODES, World

FIRST, LAST = map(int, os.environ.get("GPUPLANE_SEEDS", "1-40").split("-"))
STEPS = 300
# Low, so that histories keep running into it.
DEPTH = 6
BLOCKS = 6
MOST_VOLUMES = 5


class NothingToChoose(Exception):
    pass


class History(World):
    def __init__(self, seed):
        super().__init__()
        self.chance = random.Random(seed)
        self.expected = {}
        # Snapshots and clones that are not cut yet, each with the volume whose writes still reach it.
        self.following = {}
        self.orders = []
        self.copies = []
        self.seen = Counter()

    def play(self):
        weights = {
            self.order_volume: 6,
            self.commit_volume: 6,
            self.take_snapshot: 10,
            self.delete_snapshot: 6,
            self.delete_volume: 2,
            self.expand: 1,
            self.open: 8,
            self.write_block: 20,
            self.follow: 12,
            self.tell: 12,
            self.close: 3,
            self.die: 1,
            self.start_fold: 8,
            self.finish_fold: 6,
            self.direct_owners: 3,
            self.obey: 4,
            self.restart_controller: 1,
            self.wipe: 4,
        }
        for step in self.chance.choices(list(weights), list(weights.values()), k=STEPS):
            try:
                step()
            except (NotFound, Pending, WrongState) as refusal:
                self.seen["too deep" if "limit of" in str(refusal) else type(refusal).__name__] += 1
            except NothingToChoose:
                continue
            self.check()

    def any(self, things):
        if not things:
            raise NothingToChoose
        return self.chance.choice(list(things))

    def order_volume(self):
        if len(self.catalog.volumes) < MOST_VOLUMES:
            sources = [{"from_volume": each} for each in self.catalog.volumes]
            sources += [{"from_snapshot": each} for each in self.catalog.snapshots]
            order = self.order(**self.any([{}, *sources]))
            self.orders.append((order, self.blanks(provisioning.blanks_for_volume(self.catalog, order))))

    def commit_volume(self):
        self.orders.remove(chosen := self.any(self.orders))
        order, blanks = chosen
        try:
            self.apply(provisioning.create_volume, order, blanks)
        finally:
            self.apply(layers.discard, [blank.name for blank in blanks])
        volume = provisioning.existing_volume(self.catalog, order)
        self.derive(volume.id, volume.source)

    def take_snapshot(self):
        volume = self.any(self.catalog.volumes)
        self.derive(self.snapshot(volume), volume)

    def derive(self, name, source):
        self.expected[name] = dict(self.expected.get(source, {}))
        if source in self.following:
            self.following[name] = self.following[source]
        elif source in self.daemons:
            self.following[name] = source

    def cut(self, volume):
        self.following = {name: source for name, source in self.following.items() if source != volume}

    def delete_snapshot(self):
        self.delete(provisioning.delete_snapshot, self.any(self.catalog.snapshots))

    def delete_volume(self):
        self.delete(provisioning.delete_volume, self.any(self.catalog.volumes))

    def delete(self, rule, name):
        self.apply(rule, name)
        del self.expected[name]
        self.following.pop(name, None)

    def expand(self):
        volume = self.any(self.catalog.volumes.values())
        self.apply(provisioning.expand, volume.id, SizeRange(volume.size + UNIT))

    def open(self):
        """Perhaps in the place of an owner that has died."""
        volume = self.any([each for each in self.catalog.volumes if each not in self.daemons])
        self.stage(volume, self.any(NODES))
        assert volume not in self.following
        # The janitor's offline copy had the head's lease, so it has given way.
        self.copies = [(fold, target) for fold, target in self.copies if target != self.chain(volume)[-1]]

    def write_block(self):
        volume, block, value = self.any(self.daemons), self.chance.randrange(BLOCKS), self.chance.random()
        self.write(volume, block, value)
        for name in (volume, *(name for name, source in self.following.items() if source == volume)):
            self.expected[name][block] = value

    def follow(self):
        self.switch(volume := self.any(self.daemons))
        self.cut(volume)

    def tell(self):
        self.report(self.any(self.daemons))

    def close(self):
        self.unstage(volume := self.any(self.catalog.volumes))
        self.cut(volume)

    def die(self):
        del self.daemons[volume := self.any(self.daemons)]
        self.cut(volume)

    def start_fold(self):
        fold = self.any(merging.folds(self.catalog))
        if isinstance(fold, Merge) or not self.catalog.volume(fold.volume).owner:
            self.copies.append((fold, self.copy(fold)))

    def finish_fold(self):
        self.copies.remove(chosen := self.any(self.copies))
        fold, target = chosen
        self.seen["overtaken" if not merging.stands(self.catalog, fold) else type(fold).__name__] += 1
        try:
            self.finish(fold, target)
        finally:
            if isinstance(fold, Merge):
                self.apply(layers.discard, [target])

    def direct_owners(self):
        streams = [fold for fold in merging.folds(self.catalog) if isinstance(fold, Stream)]
        for stream in merging.ordered(self.catalog):
            if self.chance.random() < 0.3:
                self.apply(merging.call_off, stream)
        for stream in streams:
            self.apply(merging.order, stream, UNIT)

    def obey(self):
        volume = self.catalog.volume(self.any(self.daemons))
        if volume.absorb and self.daemons[volume.id].chain == self.chain(volume.id):
            stream = Stream(volume.absorb, volume.id, volume.head)
            assert merging.stands(self.catalog, stream)
            self.copies.append((stream, self.copy(stream)))
            self.seen["obeyed"] += 1

    def restart_controller(self):
        """Or another one takes the drafts of this one, which carries on, for abandoned."""
        self.apply(layers.discard, list(self.catalog.drafts))

    def wipe(self):
        # A draft may be retired again after it was wiped, and removing an LV that is gone succeeds.
        self.lun = {name: {} for name in self.catalog.retired} | self.lun
        super().wipe()

    def check(self):
        catalog = self.catalog
        assert self.expected.keys() == {*catalog.volumes, *catalog.snapshots}
        chains = {name: self.chain(name) for name in self.expected}
        assert {name: self.read(chain) for name, chain in chains.items()} == self.expected
        for volume, daemon in self.daemons.items():
            assert self.read(daemon.chain) == self.expected[volume]
        assert max(map(len, chains.values()), default=0) <= DEPTH
        assert catalog.layers.keys() == {layer for chain in chains.values() for layer in chain}
        known = [*catalog.layers, *catalog.drafts, *catalog.retired]
        assert len(known) == len(set(known))
        assert self.lun.keys() <= set(known)
        assert all(merging.stands(catalog, stream) for stream in merging.ordered(catalog))
        assert all(bool(volume.absorb) == bool(volume.absorb_room) for volume in catalog.volumes.values())

    def wind_down(self):
        for volume in self.catalog.volumes:
            self.unstage(volume)
        self.following = {}
        self.restart_controller()
        self.wipe()
        self.settle()
        self.check()
        assert keeper.decode(keeper.encode(self.catalog)) == self.catalog
        named = {self.chain(name)[-1] for name in self.expected}
        children = Counter(layer.parent for layer in self.catalog.layers.values())
        assert all(children[layer] > 1 for layer in self.catalog.layers.keys() - named)
        for volume in self.catalog.volumes:
            if len(chain := self.chain(volume)) == DEPTH:
                assert named.issuperset(chain), "only snapshots keep a volume at the limit"
        while self.catalog.volumes:
            self.delete_volume()
        self.check()
        while self.catalog.snapshots:
            self.delete_snapshot()
        self.wipe()
        assert (self.lun, self.catalog.layers, self.catalog.retired) == ({}, {}, ())


@pytest.fixture(autouse=True)
def shallow(monkeypatch):
    monkeypatch.setattr(provisioning, "MAX_DEPTH", DEPTH)
    monkeypatch.setattr(merging, "MAX_DEPTH", DEPTH)
    monkeypatch.setattr(merging, "CROWDED", DEPTH - 1)


def test_all_read_their_own_bytes_within_the_depth_limit_and_no_layer_leaks():
    seen = Counter()
    for seed in range(FIRST, LAST + 1):
        history = History(seed)
        try:
            history.play()
            history.wind_down()
        except Exception as error:
            error.add_note(f"GPUPLANE_SEEDS={seed}-{seed}")
            raise
        seen += history.seen
    if LAST > FIRST:
        assert seen.keys() >= {"Merge", "Stream", "overtaken", "obeyed", "too deep", "Stale", "Pending"}
