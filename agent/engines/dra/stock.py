"""The units that a claim can be answered with: those that are served, and some that were."""

from collections.abc import Callable, Container, Iterator

from agent.engines.dra.units import Unit, UnitKey

# Units that left the slices together. The scheduler may have given one away just before.
Withdrawal = dict[UnitKey, None]


class Stock:
    def __init__(self, still_works: Callable[[Unit], bool]) -> None:
        """`still_works` tells of a GPU that is no longer served, as no `Serving` does any more."""
        self.served: dict[UnitKey, Unit] = {}
        self._still_works = still_works
        # Each is held without a break from when it was last served, or else forgotten.
        self._departed: dict[UnitKey, Unit] = {}
        self._withdrawals: list[Withdrawal] = []

    def update(self, units: dict[UnitKey, Unit]) -> Withdrawal:
        """What it returns is in flight until `land` is called with it."""
        before, self.served = self.served, units
        self._departed = {key: unit for key, unit in (self._departed | before).items() if key not in units}
        offered = {key for key, unit in units.items() if unit.offered}
        for earlier in self._withdrawals:
            for key in [key for key in earlier if key in offered]:
                del earlier[key]
        withdrawal = {
            key: None for key, u in before.items() if u.offered and key not in offered and self.fit(key)
        }
        if withdrawal:
            self._withdrawals.append(withdrawal)
        return withdrawal

    def inherit(self, units: dict[UnitKey, Unit]) -> Withdrawal:
        """What an earlier agent offered is in flight too, unless this one offers it again."""
        self._departed |= {key: unit for key, unit in units.items() if key not in self.served}
        withdrawal = {key: None for key in units if not (key in self.served and self.served[key].offered)}
        self._withdrawals.append(withdrawal)
        return withdrawal

    def land(self, withdrawal: Withdrawal) -> None:
        self._withdrawals = [other for other in self._withdrawals if other is not withdrawal]

    def find(self, key: UnitKey) -> Unit | None:
        return self.served.get(key) or self._departed.get(key)

    def exists(self, key: UnitKey) -> bool:
        """Whether it is there, or may come back. Nothing is made anew on a GPU that has left its pool."""
        return key in self.served or (key in self._departed and not self._departed[key].serving.shaken)

    def fit(self, key: UnitKey) -> bool:
        """Whether a Pod could start on it, were it not for a cordon or a move."""
        unit = self.find(key)
        return unit is not None and unit.sound and (key in self.served or self._still_works(unit))

    def is_in_flight(self, key: UnitKey) -> bool:
        return any(key in withdrawal for withdrawal in self._withdrawals)

    def in_flight(self) -> Iterator[UnitKey]:
        return (key for withdrawal in self._withdrawals for key in withdrawal)

    def forget_unless(self, claimed: Container[UnitKey]) -> None:
        """Call it before telling who holds what: a GPU that is once found free may be another pool's."""
        for withdrawal in self._withdrawals:
            for key in [key for key in withdrawal if not self.fit(key)]:
                del withdrawal[key]
        self._departed = {
            k: unit for k, unit in self._departed.items() if k in claimed or self.is_in_flight(k)
        }
