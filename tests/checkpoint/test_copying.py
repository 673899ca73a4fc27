import os
import threading
import tracemalloc
from functools import partial
from pathlib import Path

import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agent.checkpoint.checksum import PIECE_BYTES, checksum, piece_hash
from agent.checkpoint.copying import Crew, Transfer, carry_out
from agent.checkpoint.errors import CheckpointError

MIB = 2**20


def descriptors(folder):
    """Not all of them: what earlier tests have left open may be closed at any time."""
    return sum(Path(file.path).parent == folder for file in psutil.Process().open_files())


def transfer(source, target, finished, size=None):
    size = source.stat().st_size if size is None else size
    target.touch()
    os.truncate(target, size)
    opens = partial(os.open, source, os.O_RDONLY), partial(os.open, target, os.O_WRONLY)
    return Transfer(f"copy {source.name}", size, *opens, finished)


def write(path, size, marks):
    with path.open("wb") as file:
        file.truncate(size)
        for offset in marks:
            os.pwrite(file.fileno(), f"{offset}".encode(), offset)
        file.truncate(size)


# Around the ends of pieces and of runs.
places = st.builds(
    lambda piece, off: max(0, piece * PIECE_BYTES + off), st.integers(0, 70), st.integers(-1, 1)
)


@settings(max_examples=20)
@given(size=places, marks=st.lists(places, max_size=6))
def test_a_copy_is_exact_and_its_checksum_is_that_of_every_piece(tmp_path_factory, size, marks):
    folder, found = tmp_path_factory.mktemp("copy"), []
    write(folder / "source", size, [mark for mark in marks if mark < size])
    carry_out([transfer(folder / "source", folder / "target", found.append)])
    data = memoryview((folder / "source").read_bytes())
    assert data.obj == (folder / "target").read_bytes()
    starts = range(0, size, PIECE_BYTES)
    assert found == [checksum(piece_hash(data[at : at + PIECE_BYTES], at // PIECE_BYTES) for at in starts)]


def test_memory_and_descriptors_do_not_grow_with_the_files(tmp_path):
    write(tmp_path / "source", 2**34, [2**34 - 99])
    held = []

    def finished(_):
        held.append(descriptors(tmp_path))

    tracemalloc.start()
    try:
        carry_out(transfer(tmp_path / "source", tmp_path / "target", finished) for _ in range(40))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < MIB
    assert len(held) == 40
    assert 0 < max(held) <= 2 * 16
    assert descriptors(tmp_path) == 0


def test_the_first_failure_stops_the_crew_and_is_reported_at_once(tmp_path):
    write(tmp_path / "short", MIB, range(0, MIB, 4096))
    told = threading.Event()

    def endless():
        while True:
            yield transfer(tmp_path / "short", tmp_path / "target", print, size=2 * MIB)

    with Crew(endless(), on_failure=told.set) as crew:
        assert told.wait(60)
        with pytest.raises(CheckpointError, match="could not copy short: it ends too soon"):
            crew.finish()
    assert descriptors(tmp_path) == 0
