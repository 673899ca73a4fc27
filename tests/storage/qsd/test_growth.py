from hypothesis import given, settings
from hypothesis import strategies as st

from agent.storage.qsd.growth import MIN_CHUNK, Growth
from agent.storage.qsd.images import MIB, full_size


@settings(derandomize=True, max_examples=200, deadline=None)
@given(
    size=st.integers(1, 2**20).map(lambda count: count * MIB),
    chunk=st.integers(MIN_CHUNK, 4096 * MIB),
    fractions=st.lists(st.floats(0, 1), max_size=10).map(sorted),
)
def test_a_head_grows_only_past_its_threshold_and_soon_has_the_writer_below_it_again(size, chunk, fractions):
    growth = Growth(chunk)
    room = growth.initial(size)
    for highest in (int(fraction * full_size(size)) for fraction in fractions):
        assert (growth.wanted(size, room, highest) > room) == (highest > growth.threshold(size, room))
        for _ in range(2):
            room = growth.wanted(size, room, highest)
        assert highest <= growth.threshold(size, room) < room <= full_size(size) + 2 * MIN_CHUNK
