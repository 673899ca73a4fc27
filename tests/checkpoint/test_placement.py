"""Where a restored job goes: its GPUs, and its process ids."""

import threading
from itertools import permutations

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agent.checkpoint.compatibility import place
from agent.checkpoint.errors import BadInput, Incompatible
from agent.checkpoint.manifest import Gpu, Process
from agent.checkpoint.processes import step_past_ids

gpus = st.lists(
    st.builds(Gpu, st.sampled_from("abcdef"), st.sampled_from("XY"), st.integers(1, 3)),
    unique_by=lambda gpu: gpu.id,
    max_size=4,
)
A, B, C = (Gpu(name, "X", 8) for name in "abc")


def fits(old, new):
    return old.model == new.model and old.memory_bytes <= new.memory_bytes


@given(saved=gpus, present=gpus)
def test_a_job_is_placed_exactly_when_its_gpus_can_be_matched(saved, present):
    if not any(all(map(fits, saved, choice)) for choice in permutations(present, len(saved))):
        with pytest.raises(Incompatible, match="no GPU is left"):
            place(saved, present, {})
        return
    placement, by_id = place(saved, present, {}), {gpu.id: gpu for gpu in present}
    assert len(set(placement.values())) == len(saved)
    assert all(fits(gpu, by_id[placement[gpu.id]]) for gpu in saved)


def test_a_gpu_that_is_still_there_keeps_its_share_unless_the_user_says_otherwise():
    assert place([A, B], [C, B], {}) == {"a": "c", "b": "b"}
    assert place([A, B], [A, B], {"a": "b"}) == {"a": "b", "b": "a"}


@pytest.mark.parametrize(
    ("chosen", "kind", "reason"),
    [
        ({"z": "a"}, BadInput, "did not use z"),
        ({"a": "c", "b": "c"}, BadInput, "c is named for two"),
        ({"a": "z"}, Incompatible, "there is no GPU z"),
        ({"a": "small"}, Incompatible, "cannot take the place of a"),
    ],
)
def test_a_choice_that_cannot_be_met_is_refused(chosen, kind, reason):
    with pytest.raises(kind, match=reason):
        place([A, B], [A, B, C, Gpu("small", "X", 7)], chosen)


def next_id():
    thread = threading.Thread()
    thread.start()
    thread.join()
    return thread.native_id


def test_a_restore_takes_none_of_the_ids_that_its_job_is_about_to_need():
    now = next_id()
    step_past_ids([Process(now + 100, now + 100, (now + 300,), uses_gpu=False, command="job")])
    assert not now < next_id() <= now + 300
