"""The change that takes a GPU out of its pool for good, and the way back."""

import shlex
from collections.abc import Iterator, Mapping, Sequence

import msgspec

from gpuplane.api import names
from gpuplane.api.device import Device, assignments
from gpuplane.controllers.pool.automatic import wants_a_pool

# What a GPU's annotations were before its release, as JSON. It is written by the release itself, so
# that neither a crash nor a second run can lose it.
RELEASED = names.RELEASED

# A merge patch of annotations: None removes one.
Changes = dict[str, str | None]

_ASSIGNMENTS = (names.ASSIGNMENT, names.CLUSTER_ASSIGNMENT)
# Names have up to 253 characters, so a command stays far below any system's limit.
_DEVICES_PER_COMMAND = 100


def needs_release(device: Device) -> bool:
    return bool(assignments(device.metadata)) or wants_a_pool(device)


def release(device: Device) -> Changes:
    """Empty if the GPU is in no pool and none can take it."""
    if not needs_release(device):
        return {}
    annotations = device.metadata.annotations
    before = _recorded(device)
    changes: Changes = {key: None for key in _ASSIGNMENTS if key in annotations}
    if changes:
        before = {key: value for key, value in before.items() if key not in _ASSIGNMENTS}
    if device.status.auto_attach and annotations.get(names.AUTO_ASSIGN) != "false":
        changes[names.AUTO_ASSIGN] = "false"
    before |= {key: annotations.get(key) for key in changes}
    return changes | {RELEASED: msgspec.json.encode(before).decode()}


def undo(device: Device, *, planned: bool = False) -> Changes:
    """What puts back a GPU that has been released, or, if `planned`, one that is about to be."""
    record = planned and release(device).get(RELEASED)
    before = _decode(record) if record else _recorded(device)
    return before | {RELEASED: None} if before else {}


def former_pool(changes: Changes) -> str:
    return next(filter(None, map(changes.get, _ASSIGNMENTS)), "")


def commands(undos: Mapping[str, Changes], kubectl: Sequence[str]) -> Iterator[str]:
    """Shell commands that apply each device's changes."""
    alike: dict[tuple[str, ...], list[str]] = {}
    for name, changes in sorted(undos.items()):
        words = (f"{key}-" if value is None else f"{key}={value}" for key, value in changes.items())
        alike.setdefault(tuple(words), []).append(name)
    for annotations, devices in alike.items():
        for start in range(0, len(devices), _DEVICES_PER_COMMAND):
            some = devices[start : start + _DEVICES_PER_COMMAND]
            yield shlex.join([*kubectl, "annotate", "--overwrite", "gpudevices", *some, *annotations])


def pool_commands(pools: Sequence[str], kubectl: Sequence[str]) -> Iterator[str]:
    """Shell commands that take the mark off these pools, which are given by their keys."""
    for key in pools:
        namespace, _, name = key.rpartition("/")
        pool = ["gpupool", name, f"--namespace={namespace}"] if namespace else ["clustergpupool", name]
        yield shlex.join([*kubectl, "annotate", *pool, f"{RELEASED}-"])


def _recorded(device: Device) -> Changes:
    record = device.metadata.annotations.get(RELEASED)
    return _decode(record) if record else {}


def _decode(record: str) -> Changes:
    try:
        changes = msgspec.json.decode(record, type=Changes)
    except msgspec.DecodeError:
        return {}
    return {key: value for key, value in changes.items() if key in (*_ASSIGNMENTS, names.AUTO_ASSIGN)}
