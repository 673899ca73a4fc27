"""Checkpoints of format version 1, one for each engine. Never rewrite the sample: add one for a new version.

Its images are placeholders, since CRIU's fit only the machine that made them.
"""

import struct
import subprocess
from pathlib import Path

from xxhash import xxh3_64_intdigest

from agent.checkpoint.coordinator import verify
from agent.checkpoint.directory import open_checkpoint
from agent.checkpoint.manifest import Buffer, Gpu, Machine, Process
from tests.checkpoint.engines.rigs import uuid

SAMPLE = Path(__file__).with_name("version-1.tar.gz")


def opened(folder, engine):
    subprocess.run(["tar", "--no-same-owner", "-xf", SAMPLE, "-C", folder, engine], check=True)
    checkpoint = open_checkpoint(folder / engine)
    verify(checkpoint)
    assert checkpoint.manifest.engine == engine
    return checkpoint.manifest


def test_version_1_opens_with_all_that_it_held(tmp_path):
    manifest = opened(tmp_path, "fake")
    assert (manifest.machine, manifest.criu) == (Machine("gpu-7", "x86_64", "6.12.0", 4096), "4.1.1")
    assert manifest.processes == (
        Process(7, 1, (7, 9), True, "train --epochs 3"),
        Process(8, 2, (8,), False, "tee log"),
    )
    assert (manifest.shell_job, manifest.terminal, manifest.streams) == (True, True, ("pipe:[12]",))
    assert manifest.gpus == (Gpu("GPU-0", "Fake", 2**30),)
    assert manifest.buffers == (Buffer(7, "GPU-0", 1, 2**19 + 9, "device/7-1"),)


def test_a_checksum_is_what_the_docs_say(tmp_path):
    [file] = opened(tmp_path, "fake").files_in("device")
    data = (tmp_path / "fake" / file.name).read_bytes()
    pieces = enumerate(data[start : start + 2**18] for start in range(0, len(data), 2**18))
    terms = [xxh3_64_intdigest(struct.pack("<QQ", xxh3_64_intdigest(p), n)) for n, p in pieces if any(p)]
    assert (len(terms), file.checksum) == (2, f"{sum(terms) % 2**64:016x}")


def test_the_nvidia_engine_reads_its_state_of_version_1(nvidia):
    assert nvidia.open_engine().check(opened(nvidia.folder, "nvidia"), {uuid(0): uuid(1)})


def test_the_amd_engine_reads_its_state_of_version_1(amd):
    assert amd.open_engine().check(opened(amd.folder, "amd"), {})
