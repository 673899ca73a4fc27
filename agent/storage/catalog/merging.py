"""Which layers to fold together. A hidden layer is a frozen one that no snapshot names.

No fold changes what anybody reads, so one that was planned stays right for as long as its layers exist.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from msgspec.structs import replace

from agent.storage.catalog.layers import adopt, collect
from agent.storage.catalog.model import MAX_DEPTH, Catalog, Layer, Volume
from agent.storage.errors import Stale

# From this depth on, hidden layers are folded even though clones share them, which costs room for good.
CROWDED = MAX_DEPTH - 4


@dataclass(frozen=True)
class Merge:
    """Copy these frozen layers, given from the bottom up, into a new one that takes the place of the last."""

    layers: tuple[str, ...]


@dataclass(frozen=True)
class Stream:
    """Copy these frozen layers into the head that lies on them."""

    layers: tuple[str, ...]
    volume: str
    head: str


def folds(catalog: Catalog) -> list[Merge | Stream]:
    """All that could start now, the urgent first. They may overlap, so ask again after each."""
    heads = {volume.head: volume for volume in catalog.volumes.values()}
    hidden = catalog.layers.keys() - heads - {snapshot.layer for snapshot in catalog.snapshots.values()}
    children = Counter(layer.parent for layer in catalog.layers.values())

    def unshared(name: str) -> bool:
        return name in hidden and children[name] == 1

    found = [fold for volume in heads.values() for fold in _for_depth(catalog, volume, hidden)]
    for top in catalog.layers:
        if not unshared(top) and (run := _beneath(catalog, top, unshared)):
            found.append(Stream(run, heads[top].id, top) if top in heads else Merge((*run, top)))
    written = catalog.being_written()
    return [fold for fold in dict.fromkeys(found) if written.isdisjoint(catalog.chain(fold.layers[-1]))]


def stands(catalog: Catalog, fold: Merge | Stream) -> bool:
    """Whether its layers still lie on each other."""
    if isinstance(fold, Stream):
        layers = (*fold.layers, fold.head)
        if fold.volume not in catalog.volumes or catalog.volumes[fold.volume].head != fold.head:
            return False
    else:
        layers = fold.layers
    return layers[-1] in catalog.layers and catalog.chain(layers[-1])[-len(layers) :] == layers


def merged(catalog: Catalog, merge: Merge, copy: str) -> Catalog:
    """`copy`, a draft, has all the bytes of the merge's layers and is flushed."""
    if not stands(catalog, merge):
        raise Stale("the layers have changed during their merge")
    old = merge.layers[-1]
    catalog = adopt(catalog, copy, Layer(catalog.layers[merge.layers[0]].parent))
    catalog = replace(
        catalog,
        layers={k: replace(v, parent=copy) if v.parent == old else v for k, v in catalog.layers.items()},
        snapshots={k: replace(v, layer=copy) if v.layer == old else v for k, v in catalog.snapshots.items()},
        volumes={k: v.without_order() if old in v.absorb else v for k, v in catalog.volumes.items()},
    )
    return collect(catalog)


def ordered(catalog: Catalog) -> list[Stream]:
    """An order outlasts controllers and owners, as does the room that the head has taken for it."""
    return [Stream(each.absorb, each.id, each.head) for each in catalog.volumes.values() if each.absorb]


def order(catalog: Catalog, stream: Stream, room: int) -> Catalog:
    """Tell the volume's owner, or its next one, to extend the head to `room` and then to stream."""
    if not stands(catalog, stream):
        return catalog
    return catalog.with_volume(replace(catalog.volume(stream.volume), absorb=stream.layers, absorb_room=room))


def call_off(catalog: Catalog, stream: Stream) -> Catalog:
    if stream not in ordered(catalog):
        return catalog
    return catalog.with_volume(catalog.volume(stream.volume).without_order())


def _beneath(catalog: Catalog, top: str, wanted: Callable[[str], bool]) -> tuple[str, ...]:
    """The unbroken run of wanted layers right beneath `top`, from the bottom up."""
    run: tuple[str, ...] = ()
    while (parent := catalog.layers[top].parent) and wanted(parent):
        run, top = (parent, *run), parent
    return run


def _for_depth(catalog: Catalog, volume: Volume, hidden: set[str]) -> Iterator[Merge | Stream]:
    chain = catalog.chain(volume.head)
    if len(chain) < CROWDED:
        return
    # The bottom layer is the largest and the most shared, as a rule, so it is the last to be copied.
    spared_in_turn = (chain[:1], ()) if len(chain) >= MAX_DEPTH else (chain[:1],)
    for spared in spared_in_turn:
        foldable = hidden.difference(spared)
        for top in reversed(chain):
            if top in hidden or not (run := _beneath(catalog, top, foldable.__contains__)):
                continue
            if len(run) > 1:
                yield Merge(run)
            elif top != volume.head:
                yield Merge((*run, top))
            elif len(chain) >= MAX_DEPTH:
                yield Stream(run, volume.id, top)
