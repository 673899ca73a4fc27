"""A series stays small without losing what a reader looks for."""

from bisect import bisect_right
from itertools import accumulate

from hypothesis import given, settings
from hypothesis import strategies as st

from simulator.recording.series import Series, running_sum

DAY = 86400
GAPS = st.sampled_from([0, 0.002, 1, 60, DAY])


def curve_of(points, most):
    series = Series(most)
    for time, value in points:
        series.add(time, value)
    return series.curve()


@settings(max_examples=50)
@given(st.lists(st.tuples(GAPS, st.integers(0, 1000)), min_size=30, max_size=120), st.integers(3, 20))
def test_thinning_keeps_the_bound_the_peak_and_the_end_and_invents_nothing(steps, most):
    times = accumulate(gap for gap, _ in steps)
    points = [(round(time, 3), value) for time, (_, value) in zip(times, steps, strict=True)]
    curve = curve_of(points, most)
    assert len(curve.times) <= most and curve.times == sorted(curve.times)
    assert max(curve.values, default=0) == max(value for _, value in points)
    assert [0, *curve.values][-1] == points[-1][1]
    assert set(zip(curve.times, curve.values, strict=True)) <= set(points)


def test_a_short_spike_and_a_short_dip_survive_149_days():
    points = [(time, 50 + time // 600 % 5) for time in range(0, 149 * DAY, 600)]
    points += [(40 * DAY + 1, 71), (40 * DAY + 2, 50), (90 * DAY + 1, 3), (90 * DAY + 2, 50)]
    curve = curve_of(sorted(points), 100)
    assert {(40 * DAY + 1, 71), (90 * DAY + 1, 3)} <= set(zip(curve.times, curve.values, strict=True))


def test_a_burst_in_a_long_quiet_run_keeps_its_detail():
    curve = curve_of([*((n / 10, n) for n in range(1, 1001)), (149 * DAY, 999)], 100)
    assert 450 <= curve.values[bisect_right(curve.times, 50) - 1] <= 500


def test_an_end_and_a_start_at_one_moment_make_no_peak():
    curve = running_sum([(5, 8), (9, -8), (5, -8), (1, 8)])
    assert (curve.times, curve.values) == ([1, 9], [8, 0])
