"""What DRA pools offer on each node, which a Node's allocatable does not show."""

from collections import Counter, defaultdict
from collections.abc import Iterable

from gpuplane.api import dra
from gpuplane.api.meta import Object
from gpuplane.api.model import Model


class _Text(Model, frozen=True):
    string: str = ""


class _Attributes(Model, frozen=True):
    pool: _Text = _Text()


class _Unit(Model, frozen=True):
    attributes: _Attributes = _Attributes()


class _SliceSpec(Model, frozen=True):
    node_name: str = ""
    # The API server gives null for none.
    devices: tuple[_Unit, ...] | None = None


class Slice(Object, frozen=True):
    spec: _SliceSpec = _SliceSpec()


SLICE = dra.RESOURCE_SLICE.view(Slice)
OUR_SLICES = f"spec.driver={dra.DRIVER}"


class Published:
    """Units by node, and by the name of their pool."""

    def __init__(self) -> None:
        self.on: dict[str, Counter[str]] = defaultdict(Counter)

    def add(self, slices: Iterable[Slice]) -> None:
        for each in slices:
            units = each.spec.devices or ()
            self.on[each.spec.node_name].update(unit.attributes.pool.string for unit in units)
