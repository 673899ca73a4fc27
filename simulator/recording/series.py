"""A value over time, in a bounded number of points."""

from collections.abc import Iterable
from itertools import groupby
from operator import itemgetter

from simulator.history import Curve

POINTS = 600
# Times are reported in milliseconds.
_FINEST_SECONDS = 0.001

_Point = tuple[float, float]
_time, _value = itemgetter(0), itemgetter(1)


class Series:
    """A step function from zero. Thinning keeps the lowest, highest and last point of each stretch of time.

    The stretches are no longer than they must be, so a short burst in a long, quiet run keeps its detail.
    """

    def __init__(self, most: int = POINTS) -> None:
        self._most = most
        self._points: list[_Point] = []
        self._stretch = _FINEST_SECONDS

    def add(self, time: float, value: float) -> None:
        """In order of time."""
        points = self._points
        if value != (points[-1][1] if points else 0):
            points.append((time, value))
            if len(points) > 2 * self._most:
                self._thin()

    def curve(self) -> Curve:
        self._thin()
        return Curve([round(time, 3) for time, _ in self._points], [value for _, value in self._points])

    def _thin(self) -> None:
        if len(self._points) > self._most:
            self._merge()
        while len(self._points) > self._most:
            self._stretch *= 2
            self._merge()

    def _merge(self) -> None:
        kept: list[_Point] = []
        for _, group in groupby(self._points, lambda point: point[0] // self._stretch):
            points = list(group)
            if len(points) > 2:
                chosen = min(points, key=_value), max(points, key=_value), points[-1]
                points = [point for point in points if any(point is one for one in chosen)]
            kept += points
        self._points = kept


def running_sum(changes: Iterable[tuple[float, int]], most: int = POINTS) -> Curve:
    """Of changes in any order. Those of one moment count as one."""
    series, total = Series(most), 0
    for time, group in groupby(sorted(changes), _time):
        total += sum(map(_value, group))
        series.add(time, total)
    return series.curve()
