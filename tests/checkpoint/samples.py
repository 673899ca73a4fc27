"""Small checkpoints, written through the real directory code. Their images are not CRIU's."""

from datetime import UTC, datetime

from agent.checkpoint.checksum import checksum, piece_hash
from agent.checkpoint.directory import draft
from agent.checkpoint.manifest import Buffer, File, Gpu, Machine, Manifest, Process

CONTENTS = {"host/core-7.img": b"registers", "host/pages-1.img": b"heap" * 100, "device/7-1": b"weights" * 9}


def process(pid, command="train"):
    return Process(pid=pid, inner_pid=pid, threads=(), uses_gpu=True, command=command)


def file_of(name, data):
    return File(name, len(data), checksum([piece_hash(data, 0)]))


def manifest_of(**changes):
    fields = {
        "created": datetime(2026, 1, 2, 3, 4, 5, tzinfo=UTC),
        "machine": Machine.here(),
        "criu": "4.1.1",
        "processes": (process(7),),
        "engine": "fake",
        "gpus": (Gpu("GPU-0", "Fake", 2**30),),
        "buffers": (Buffer(7, "GPU-0", 1, len(CONTENTS["device/7-1"]), "device/7-1"),),
        "files": tuple(file_of(name, data) for name, data in CONTENTS.items()),
    }
    return Manifest(**fields | changes)


def fill(path):
    for name, data in CONTENTS.items():
        (path / name).write_bytes(data)


def write_checkpoint(path, **changes):
    with draft(path) as unfinished:
        fill(unfinished.path)
        unfinished.publish(manifest_of(**changes))
    return path
