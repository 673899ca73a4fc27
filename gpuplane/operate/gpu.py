"""A GPUDevice cut down to what the commands need, so that a whole fleet of them is small."""

import re
from collections.abc import Hashable
from functools import lru_cache
from sys import intern
from typing import TypeVar, cast

import msgspec

from gpuplane.api import names
from gpuplane.api.conditions import Condition, find_condition
from gpuplane.api.device import (
    ASSIGNED,
    HEALTHY,
    INSTANCE_FAULTED,
    RESTORED,
    Device,
    DeviceState,
    Hardware,
    assignments,
    is_cordoned,
    is_ignored,
)
from gpuplane.api.eligibility import units_of
from gpuplane.api.node_state import Problem
from gpuplane.api.pool import Pool, PoolClaim, PoolRef
from gpuplane.operate.views import Node

H = TypeVar("H", bound=Hashable)

CORDONED = "Cordoned"
NODE_DOWN = "NodeDown"
NOT_ADVERTISED = "NotAdvertised"
AWAITING_CONTROLLER = "AwaitingController"


class Marks(msgspec.Struct, frozen=True, gc=False):
    """What people have asked of a GPU."""

    claims: tuple[PoolClaim, ...] = ()
    opted_out: bool = False
    cordoned: bool = False
    ignored: bool = False


class Gpu(msgspec.Struct, frozen=True, gc=False):
    name: str
    version: str
    node: str
    state: DeviceState
    hardware: Hardware | None
    marks: Marks
    pool: PoolRef | None
    # The pool that its annotation names, whether or not that takes it.
    named: PoolRef | None
    auto_attach: bool
    # Whether the kubelet has been told of its cordon.
    cordon_applied: bool
    # Why it does not serve, by its own object alone.
    problem: Problem | None
    holders: tuple[str, ...]

    @property
    def product(self) -> str:
        return self.hardware.product if self.hardware else ""

    @property
    def uuid(self) -> str:
        return self.hardware.uuid if self.hardware else ""

    @property
    def pool_name(self) -> str:
        """The pool that it is in, or is meant for."""
        claims = self.marks.claims
        return claims[0].name if claims else self.pool.name if self.pool else ""

    @property
    def holders_complete(self) -> bool:
        """Whether `holders` names every Pod on it. Under a failed MIG instance, it has that one's only."""
        if any(" " in holder for holder in self.holders):
            return False
        partial = self.problem is not None and self.problem.reason == INSTANCE_FAULTED
        return self.cordon_applied or (bool(self.holders) and not partial)

    def units(self, pool: Pool) -> int:
        return units_of(self.hardware.mig, pool.spec.resource) if self.hardware else 0

    def why_not(self, node: Node | None) -> Problem | None:
        """Its own status cannot show that its node, or its agent, has fallen silent."""
        if node and node.down:
            return Problem(NODE_DOWN, f"its node is not Ready: {node.down.message or node.down.reason}")
        if self.problem or not (node and self.pool):
            return self.problem
        if node.advertised(self.pool) == 0:
            resource = self.pool.claim.resource_name
            return Problem(NOT_ADVERTISED, f"its node shows no {resource}, so no Pod is sent there")
        return None


@lru_cache(maxsize=16384)
def _first_seen(value: Hashable) -> Hashable:
    return value


def _shared(value: H) -> H:
    """One copy of what many GPUs have alike."""
    return cast(H, _first_seen(value))


def troubles(device: Device) -> list[Condition]:
    """Its conditions that are not well. Assigned often only repeats Healthy."""
    found: dict[str, Condition] = {}
    for type in (HEALTHY, ASSIGNED, RESTORED):
        condition = find_condition(device.status.conditions, type)
        if condition and condition.status != "True":
            found.setdefault(condition.reason, condition)
    return list(found.values())


def marks_of(device: Device) -> Marks:
    metadata = device.metadata
    opted_out = metadata.annotations.get(names.AUTO_ASSIGN) == "false"
    return Marks(tuple(assignments(metadata)), opted_out, is_cordoned(metadata), is_ignored(metadata))


def unanswered(device: Device) -> Problem | None:
    """The controller has yet to describe the device, or to act on its annotation."""
    status, claims = device.status, assignments(device.metadata)
    if status.hardware is None:
        return Problem(AWAITING_CONTROLLER, "the controller has yet to describe it")
    if status.pool_ref:
        waiting = claims != [status.pool_ref.claim]
    else:
        waiting = bool(claims) and not find_condition(status.conditions, ASSIGNED)
    return (
        Problem(AWAITING_CONTROLLER, "the controller has yet to act on its assignment") if waiting else None
    )


def summarise(device: Device) -> Gpu:
    status, marks = device.status, marks_of(device)
    assigned = find_condition(status.conditions, ASSIGNED)
    cordon_applied = assigned is not None and assigned.reason == CORDONED
    problem = unanswered(device) or next((Problem(c.reason, c.message) for c in troubles(device)), None)
    if not problem and (marks.cordoned or cordon_applied):
        problem = Problem(CORDONED, "it takes no new Pods")
    hardware = status.hardware
    return Gpu(
        name=device.metadata.name,
        version=device.metadata.resource_version,
        node=intern(status.node_name or device.metadata.labels.get(names.NODE_LABEL, "")),
        state=status.state,
        hardware=hardware
        and msgspec.structs.replace(hardware, pci=_shared(hardware.pci), product=intern(hardware.product)),
        marks=_shared(marks),
        pool=_shared(status.pool_ref),
        named=_shared(status.last_pool_ref),
        auto_attach=status.auto_attach,
        cordon_applied=cordon_applied,
        problem=_shared(problem),
        holders=status.holders or (),
    )


def short_product(product: str) -> str:
    return product.removeprefix("NVIDIA ")


def _words(text: str) -> set[str]:
    return set(re.findall(r"[a-z0-9]+", re.sub(r"(?<=\d) gb\b", "gb", text.lower())))


@lru_cache(maxsize=1024)
def is_model(model: str, product: str, memory_mib: int) -> bool:
    """By whole words, so that L4 is no L40S."""
    wanted, has = _words(model), _words(product) | {"nvidia"}
    sizes = {word for word in wanted if re.fullmatch(r"\d{1,6}gb", word)}
    if sizes and not any(word.endswith("gb") for word in has):
        # A name such as "Tesla T4" has no size. NVML shows up to a tenth less than the data sheet.
        has |= {size for size in sizes if 0.9 <= memory_mib / 1024 / max(1, int(size[:-2])) <= 1.02}
    return bool(wanted) and wanted <= has
