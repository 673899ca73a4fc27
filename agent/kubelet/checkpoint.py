"""Reads the file in which the kubelet's device manager keeps its books. It is JSON, and no stable API."""

import os
import stat
from collections.abc import Iterable, Mapping
from pathlib import Path

import msgspec
from google.protobuf.message import DecodeError

from agent.engines.plugin import Checkpoint, CheckpointEntry
from agent.kubelet.directory import KubeletDirectory
from agent.kubelet.wire.deviceplugin_pb2 import ContainerAllocateResponse

# 64 GPUs of 7 instances of 64 slices, all offered and all held, take 4 MiB.
MOST_BYTES = 8 << 20
UNREADABLE = (msgspec.MsgspecError, UnicodeError, RecursionError)


class Entry(msgspec.Struct, rename="pascal"):
    pod_uid: str = msgspec.field(name="PodUID")
    container_name: str
    resource_name: str
    # By NUMA node, with -1 for none. Before Kubernetes 1.20 it was a plain list.
    device_ids: dict[int, list[str]] | list[str] = msgspec.field(name="DeviceIDs")
    alloc_resp: bytes | None


class Books(msgspec.Struct, rename="pascal"):
    pod_device_entries: list[Entry] | None
    registered_devices: dict[str, list[str]] | None


class File(msgspec.Struct, rename="pascal"):
    data: Books
    checksum: int


def read(directory: KubeletDirectory) -> Checkpoint:
    """Blocks. Raises `OSError`, and `FileNotFoundError` if there is none."""
    path = directory.checkpoint
    try:
        content, version = content_of(path)
    except FileNotFoundError:
        raise FileNotFoundError(f"its device checkpoint {path} is missing") from None
    try:
        file = msgspec.json.decode(content, type=File)
    except UNREADABLE as error:
        raise OSError(f"its device checkpoint {path} is damaged, or in an unknown format: {error}") from None
    entries = tuple(
        CheckpointEntry(entry.pod_uid, entry.resource_name, _ids(entry), _host_paths(entry))
        for entry in file.data.pod_device_entries or ()
    )
    return Checkpoint(
        entries, file.data.registered_devices or {}, version, file.checksum == checksum(file.data)
    )


def content_of(path: Path) -> tuple[bytes, int]:
    """With a number that differs from one write to the next."""
    # Opening a pipe must not block.
    with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as file:
        found = os.fstat(file.fileno())
        if not stat.S_ISREG(found.st_mode):
            raise OSError(f"{path} is not a plain file")
        if found.st_size > MOST_BYTES:
            raise OSError(f"{path} is larger than {MOST_BYTES >> 20} MiB")
        # Each write is a new file that is renamed over the last.
        return file.read(found.st_size), hash((found.st_ino, found.st_mtime_ns))


def _ids(entry: Entry) -> tuple[str, ...]:
    groups = entry.device_ids.values() if isinstance(entry.device_ids, dict) else [entry.device_ids]
    return tuple(dict.fromkeys(unit for group in groups for unit in group))


def _host_paths(entry: Entry) -> tuple[str, ...]:
    try:
        answer = ContainerAllocateResponse.FromString(entry.alloc_resp or b"")
    except DecodeError:
        return ()  # Nor could the kubelet start a container from it.
    return tuple(mount.host_path for mount in answer.mounts)


def checksum(books: Books) -> int:
    """The kubelet's: 32-bit FNV-1a, not of the JSON, but of its Go value as go-spew prints it."""
    entries = None if books.pod_device_entries is None else map(_printed_entry, books.pod_device_entries)
    printed = (
        f"(checkpoint.checkpointData){{PodDeviceEntries:([]checkpoint.PodDevicesEntry){_printed(entries)} "
        f"RegisteredDevices:(map[string][]string){_printed(books.registered_devices)}}}"
    )
    value = 0x811C9DC5
    for byte in printed.encode():
        value = (value ^ byte) * 0x01000193 & 0xFFFFFFFF
    return value


def _printed_entry(entry: Entry) -> str:
    return (
        f"{{PodUID:(string){entry.pod_uid} ContainerName:(string){entry.container_name} "
        f"ResourceName:(string){entry.resource_name} "
        f"DeviceIDs:(checkpoint.DevicesPerNUMA){_printed(entry.device_ids)} "
        f"AllocResp:([]uint8){_printed(entry.alloc_resp)}}}"
    )


def _printed(value: Iterable[object] | None) -> str:
    if value is None:
        return "<nil>"
    if isinstance(value, Mapping):
        return "map" + _printed(f"{key}:{_printed(value[key])}" for key in sorted(value))
    return f"[{' '.join(map(str, value))}]"
