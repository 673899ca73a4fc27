"""`manifest.json`: what a checkpoint holds and what it needs. docs/checkpoint-format.md describes it."""

import os
from collections import Counter
from datetime import datetime
from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from agent.checkpoint.checksum import checksum, piece_hash
from agent.checkpoint.errors import CheckpointError, Damaged, Incompatible

VERSION = 1
# Room for some 80,000 buffers.
MAX_BYTES = 16 * 2**20

HOST = "host"
DEVICE = "device"

Pid = Annotated[int, Meta(ge=1, lt=2**31)]
Size = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Checksum = Annotated[str, Meta(pattern=r"\A[0-9a-f]{16}\Z")]
# One level deep, so that no name leads out of the checkpoint.
FileName = Annotated[str, Meta(pattern=rf"\A({HOST}|{DEVICE})/\w[\w.-]*\Z", max_length=255)]


class _Record(msgspec.Struct, frozen=True, rename="camel"):
    pass


class Gpu(_Record, frozen=True):
    # A UUID, or whatever else the engine's users call it.
    id: str
    model: str
    memory_bytes: Size


class File(_Record, frozen=True):
    name: FileName
    size: Size
    checksum: Checksum


class Buffer(_Record, frozen=True):
    """Device memory that the coordinator fills."""

    pid: Pid
    gpu: str
    # The engine's name for it.
    handle: int
    size: Size
    file: FileName


class Machine(_Record, frozen=True):
    name: str
    architecture: str
    kernel: str
    page_bytes: Size

    @classmethod
    def here(cls) -> "Machine":
        system = os.uname()
        return cls(system.nodename, system.machine, system.release, os.sysconf("SC_PAGE_SIZE"))


class Process(_Record, frozen=True):
    pid: Pid
    # In its own PID namespace.
    inner_pid: Pid
    threads: tuple[Pid, ...]
    uses_gpu: bool
    command: str


class Manifest(_Record, frozen=True, kw_only=True):
    created: Annotated[datetime, Meta(tz=True)]
    machine: Machine
    criu: str
    # The root of the tree comes first.
    processes: Annotated[tuple[Process, ...], Meta(min_length=1)]
    # It shares its session or its terminal with the shell that started it.
    shell_job: bool = False
    # CRIU's names, such as `pipe:[12]`, for the output that led outside the job.
    streams: tuple[str, ...] = ()
    # It had a terminal open that was not its own.
    terminal: bool = False
    # The numbers in /dev/pts of those that it made itself, which CRIU gives back.
    own_terminals: tuple[int, ...] = ()
    # None for a job that uses no GPU.
    engine: str | None
    # JSON that only the engine reads.
    engine_state: msgspec.Raw = msgspec.Raw(b"null")
    gpus: tuple[Gpu, ...] = ()
    buffers: tuple[Buffer, ...] = ()
    files: tuple[File, ...] = ()

    def files_in(self, folder: str) -> list[File]:
        return [file for file in self.files if file.name.startswith(f"{folder}/")]


class _Header(_Record, frozen=True):
    """All that every version has in common."""

    format: Literal["gpuplane-checkpoint"]
    version: Annotated[int, Meta(ge=1)]


class _Envelope(_Header, frozen=True):
    checksum: Checksum
    checkpoint: msgspec.Raw


def _checksum_of(body: bytes | msgspec.Raw) -> str:
    """Of the text without its layout, so that a tool may indent the file."""
    return checksum([piece_hash(msgspec.json.format(body, indent=-1), 0)])


def encode(manifest: Manifest) -> bytes:
    body = msgspec.json.encode(manifest)
    envelope = _Envelope("gpuplane-checkpoint", VERSION, _checksum_of(body), msgspec.Raw(body))
    data = msgspec.json.format(msgspec.json.encode(envelope), indent=1) + b"\n"
    try:
        decode(data)
    except Damaged as error:
        # Better now, while the job still runs, than at the restore.
        raise CheckpointError(f"the checkpoint could not be read back: {error}") from None
    return data


def decode(data: bytes) -> Manifest:
    if len(data) > MAX_BYTES:
        raise Damaged(f"the manifest is larger than {MAX_BYTES // 2**20} MiB")
    try:
        version = msgspec.json.decode(data, type=_Header).version
        if version > VERSION:
            raise Incompatible(
                f"the checkpoint has format version {version}, and this release reads up to {VERSION}; "
                "upgrade gpuplane"
            )
        envelope = msgspec.json.decode(data, type=_Envelope)
        if _checksum_of(envelope.checkpoint) != envelope.checksum:
            raise Damaged("the manifest does not match its own checksum")
        manifest = msgspec.json.decode(envelope.checkpoint, type=Manifest)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise Damaged(f"the manifest is unreadable: {error}") from None
    except RecursionError:
        raise Damaged("the manifest is nested too deeply") from None
    _check_references(manifest)
    return manifest


def _check_references(manifest: Manifest) -> None:
    for kind, names in (
        ("file", [file.name for file in manifest.files]),
        ("GPU", [gpu.id for gpu in manifest.gpus]),
        ("buffer", [buffer.file for buffer in manifest.buffers]),
    ):
        for name, count in Counter(names).items():
            if count > 1:
                raise Damaged(f"the manifest lists the {kind} {name} twice")
    sizes = {file.name: file.size for file in manifest.files_in(DEVICE)}
    gpus, pids = {gpu.id for gpu in manifest.gpus}, {process.pid for process in manifest.processes}
    for buffer in manifest.buffers:
        if sizes.pop(buffer.file, None) != buffer.size or buffer.gpu not in gpus or buffer.pid not in pids:
            raise Damaged(f"the manifest lacks the file, the GPU or the process of the buffer {buffer.file}")
    if sizes:
        raise Damaged(f"the manifest lists {min(sizes)}, which belongs to no buffer")
