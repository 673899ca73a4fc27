"""For how long each GPU was busy or faulted, and where it ended up."""

import math

import msgspec

from fakes.apiserver.storage import Storage
from fakes.nvml.machine import slot_address
from gpuplane.api import names
from gpuplane.api.device import GPU_DEVICE, DeviceState
from simulator.history import FleetMap
from simulator.recording.series import Series
from simulator.scenario.plan import Plan

# The state of a slot that has no GPUDevice.
MISSING = "Missing"


class Spells:
    """For how long something held of each GPU, and of how many at a time."""

    def __init__(self) -> None:
        self.count = Series()
        self.peak = 0
        self._since: dict[str, float] = {}
        self._seconds: dict[str, float] = {}

    def set(self, device: str, holds: bool, now: float) -> None:
        if holds:
            self._since.setdefault(device, now)
        elif (since := self._since.pop(device, None)) is not None:
            self._seconds[device] = self._seconds.get(device, 0) + now - since

    def take_count(self, now: float) -> None:
        """Once all the changes of a moment are set, as their order would make up peaks."""
        self.count.add(now, len(self._since))
        self.peak = max(self.peak, len(self._since))

    def seconds(self, until: float) -> dict[str, float]:
        totals = dict(self._seconds)
        for device, since in self._since.items():
            totals[device] = totals.get(device, 0) + max(0, until - since)
        return totals


class _Ref(msgspec.Struct, gc=False):
    name: str = ""


class _Status(msgspec.Struct, rename="camel", gc=False):
    state: str = DeviceState.DISCOVERED.value
    pool_ref: _Ref | None = None


class _Device(msgspec.Struct, gc=False):
    status: _Status = msgspec.field(default_factory=_Status)


def fleet_map(
    plan: Plan, storage: Storage, *, busy_share: dict[str, float], faulted_seconds: dict[str, float]
) -> FleetMap:
    records, decode = storage.tables[GPU_DEVICE.plural].records, msgspec.json.Decoder(_Device).decode
    addresses = [slot_address(slot) for slot in range(max((node.gpus for node in plan.nodes), default=0))]
    states: dict[str, int] = {}
    pools = {"": 0}
    state, pool, busy, faulted = [], [], [], {}
    for place, name in enumerate(
        names.device_name(node.name, address) for node in plan.nodes for address in addresses[: node.gpus]
    ):
        status = decode(record.raw).status if (record := records.get(name)) else _Status(MISSING)
        state.append(states.setdefault(status.state, len(states)))
        pool.append(pools.setdefault(status.pool_ref.name if status.pool_ref else "", len(pools)))
        # Up, so that zero means never.
        busy.append(min(100, math.ceil(100 * busy_share.get(name, 0))))
        if name in faulted_seconds:
            faulted[place] = round(faulted_seconds[name], 1)
    return FleetMap(
        nodes=[node.name for node in plan.nodes],
        models=[node.model for node in plan.nodes],
        gpus=[node.gpus for node in plan.nodes],
        addresses=addresses,
        states=list(states),
        pools=list(pools),
        state=state,
        pool=pool,
        busy_percent=busy,
        faulted_seconds=faulted,
    )
