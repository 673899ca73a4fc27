"""The fake GPU, and the sample job whose result the other tests rely on."""

import os
import tempfile
from pathlib import Path

import pytest

from agent.checkpoint.errors import BadInput
from fakes.gpu import wire
from fakes.gpu.bench import cache
from tests.checkpoint.lab import SMALL, Lab, until

pytestmark = [pytest.mark.sockets, pytest.mark.xdist_group("fake-gpu")]


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    with Lab(tmp_path_factory.mktemp("gpu"), Path("criu")) as lab:
        lab.start_gpu("--gpus", "1", "--memory-mib", "5200")
        yield lab


def test_one_bit_of_device_memory_past_4_gib_changes_the_result(lab):
    job = *SMALL, "--sparse-mib", "5120", "--steps", "1"
    result = lab.finish(lab.start_job(*job))
    pid = lab.start_job(*job)
    *_, (_, handle, _) = wire.call(lab.socket, "buffers", pid=pid)["buffers"]
    memory = wire.call(lab.socket, "export", pid=pid, handle=handle)["fd"]
    os.pwrite(memory, bytes([os.pread(memory, 1, 2**32 + 7)[0] ^ 1]), 2**32 + 7)
    os.close(memory)
    assert lab.finish(pid) != result
    until(lambda: lab.gpu()["used"] == {"fake-0": 0})


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (["sample-job", "--sparse-mib", "6000", *SMALL], "fake-0 is out of memory"),
        (["sample-job", "--gpus", "2", *SMALL], "there is no GPU 1"),
        (["fake-gpu"], "already running"),
    ],
)
def test_what_the_gpu_cannot_give_is_refused_and_it_serves_on(lab, arguments, reason):
    code, errors = lab.attempt(*arguments)
    assert code == 1
    assert reason in errors
    assert lab.gpu()["used"] == {"fake-0": 0}


def test_the_benchmark_does_not_take_memory_for_a_disk():
    with tempfile.NamedTemporaryFile(dir="/dev/shm", buffering=0) as file:
        file.write(b"x" * 2**16)
        with pytest.raises(BadInput, match="tmpfs"):
            cache.evict([Path(file.name)])
