"""What `assign` and `unassign` would change. It reads and checks, and writes nothing."""

from collections import Counter
from collections.abc import Sequence
from contextlib import aclosing
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from gpuplane.api.conditions import find_condition
from gpuplane.api.device import DeviceState
from gpuplane.api.node_state import Problem
from gpuplane.api.pool import CONFIGURED, SUPPORTED, Pool, PoolRef
from gpuplane.operate.errors import BadInput, Refused, counted, itemised
from gpuplane.operate.fleet import NODES_PER_LIST, Fleet
from gpuplane.operate.gpu import Gpu, short_product
from gpuplane.operate.seating import Seating
from gpuplane.operate.selection import Selection, require_models, select, selected_batches, why_none
from gpuplane.operate.status import tally


class Change(NamedTuple):
    gpu: Gpu
    # None takes it out of its pool.
    pool: Pool | None


@dataclass
class Plan:
    seating: Seating
    changes: list[Change] = field(default_factory=list)
    # Already as asked.
    unchanged: list[Gpu] = field(default_factory=list)
    skipped: list[tuple[Gpu, Problem]] = field(default_factory=list)


def is_out(gpu: Gpu) -> bool:
    return not gpu.marks.claims and gpu.marks.opted_out


def require_usable(pool: Pool) -> None:
    for type in (CONFIGURED, SUPPORTED):
        condition = find_condition(pool.status.conditions, type)
        if condition and condition.status == "False":
            raise Refused(f"{pool.ref} takes no GPUs ({condition.reason}): {condition.message}")


def refusal(unsuited: Sequence[tuple[Gpu, Problem]]) -> Refused:
    lines = [f"{gpu.name}: {problem.reason}: {problem.message}" for gpu, problem in unsuited]
    return Refused(itemised(f"nothing was changed: {counted(len(lines), 'GPU')} cannot be assigned", lines))


async def _named(fleet: Fleet, selection: Selection) -> list[Gpu]:
    """A GPU that is named, and that another flag rules out, is a mistake."""
    gpus = await select(fleet, Selection(selection.devices))
    if selection == Selection(selection.devices):
        return gpus
    by_name = replace(selection, devices=tuple(gpu.name for gpu in gpus))
    kept = {gpu.name: gpu for gpu in await select(fleet, by_name)}
    if selection.pool or selection.namespace:
        # One that is out already is in no pool, and a repeat must succeed.
        anywhere = await select(fleet, replace(by_name, pool=None, namespace=""))
        kept = {gpu.name: gpu for gpu in anywhere if gpu.name in kept or is_out(gpu)}
    lines = [
        f"{gpu.name}: {short_product(gpu.product)} on {gpu.node}, in {gpu.pool_name or 'no pool'}"
        for gpu in gpus
        if gpu.name not in kept or _moved_on(gpu, selection.pool)
    ]
    if lines:
        raise BadInput(itemised("nothing was changed: the other flags rule out GPUs that are named", lines))
    return list(kept.values())


def _moved_on(gpu: Gpu, pool: PoolRef | None) -> bool:
    """A member that was moved a moment ago is already another pool's."""
    return pool is not None and bool(gpu.marks.claims) and pool.claim not in gpu.marks.claims


async def _load(fleet: Fleet, selection: Selection) -> tuple[Plan, list[Gpu]]:
    gpus = await (_named if selection.devices else select)(fleet, selection)
    if not gpus and not selection.pool:
        raise Refused(await why_none(fleet, selection))
    await require_models(fleet, selection.models, gpus)
    plan = Plan(Seating(fleet))
    whole_nodes = replace(selection, nodes=(), node_labels="").everything
    await plan.seating.load({gpu.node for gpu in gpus}, gpus if whole_nodes else None)
    return plan, gpus


async def plan_assign(fleet: Fleet, pool: Pool, selection: Selection, *, move: bool = False) -> Plan:
    """GPUs that are named must all suit. Of a broad selection, those that do not are skipped."""
    require_usable(pool)
    plan, gpus = await _load(fleet, selection)
    plan.seating.expect(pool)
    may_move = move or bool(selection.devices)
    joining = [g for g in gpus if g.marks.claims != (pool.ref.claim,) and (may_move or not g.marks.claims)]
    problems = plan.seating.take_together(joining, pool)
    for gpu in gpus:
        claims = gpu.marks.claims
        if claims == (pool.ref.claim,):
            if gpu.marks.opted_out:
                plan.changes.append(Change(gpu, pool))
            else:
                plan.unchanged.append(gpu)
        elif claims and not may_move:
            plan.skipped.append((gpu, Problem("InAnotherPool", "taking it from its pool needs --move")))
        elif problem := problems.get(gpu.name):
            plan.skipped.append((gpu, problem))
        else:
            plan.changes.append(Change(gpu, pool))
    if plan.skipped and (selection.devices or not (plan.changes or plan.unchanged)):
        raise refusal(plan.skipped)
    return plan


async def plan_count(fleet: Fleet, pool: Pool, selection: Selection, count: int) -> Plan:
    """`count` more, node by node in the order of their names. It stops reading once it has them."""
    require_usable(pool)
    if selection.devices:
        selection = Selection(tuple(gpu.name for gpu in await _named(fleet, selection)))
    plan = Plan(Seating(fleet))
    seating = plan.seating
    passed: Counter[str] = Counter()
    async with aclosing(selected_batches(fleet, replace(selection, state=DeviceState.READY))) as batches:
        async for batch in batches:
            free = [gpu for gpu in batch if not gpu.marks.claims]
            while free:
                # Few nodes are read for a few GPUs, and more at a time as they turn out not to suit.
                size = max(count - len(plan.changes), min(passed.total(), NODES_PER_LIST * 8))
                some, free = free[:size], free[size:]
                await seating.load({gpu.node for gpu in some})
                await seating.load_reports({gpu.node for gpu in some})
                seating.expect(pool)
                for gpu in some:
                    if problem := seating.take_free(gpu, pool):
                        passed[problem.reason] += 1
                        continue
                    plan.changes.append(Change(gpu, pool))
                    if len(plan.changes) == count:
                        return plan
    if not (plan.changes or passed) and not await select(fleet, selection):
        raise Refused(await why_none(fleet, selection))
    others = f"; of the free ones, passed over: {tally(passed)}" if passed else ""
    raise Refused(
        f"nothing was changed: {pool.ref} was to get {counted(count, 'GPU')}, and only "
        f"{len(plan.changes):,} of those selected are free, healthy and suitable{others}"
    )


async def plan_unassign(fleet: Fleet, selection: Selection, count: int | None = None) -> Plan:
    plan, gpus = await _load(fleet, selection)
    gpus = [gpu for gpu in gpus if not _moved_on(gpu, selection.pool)]
    if count is not None:
        gpus = await _least_missed(plan.seating, [gpu for gpu in gpus if gpu.marks.claims], count)
    for gpu in gpus:
        if is_out(gpu):
            plan.unchanged.append(gpu)
        elif gpu.marks.ignored and not gpu.marks.claims and not selection.devices:
            plan.skipped.append((gpu, Problem("Ignored", "it is in no pool, and is never touched")))
        else:
            plan.changes.append(Change(gpu, None))
    return plan


async def _least_missed(seating: Seating, gpus: list[Gpu], count: int) -> list[Gpu]:
    """Those that do not serve, then those on nodes where their pool has no Pod; the last by name first."""
    if len(gpus) < count:
        raise Refused(f"nothing was changed: {count:,} were to go, and only {len(gpus):,} are assigned")
    busy = {(use.node, use.pool) for use in await seating.fleet.uses_on(seating.gpus) or ()}

    def worth(gpu: Gpu) -> tuple[bool, bool]:
        return gpu.why_not(seating.nodes.get(gpu.node)) is None, (gpu.node, gpu.pool) in busy

    last_first = sorted(gpus, key=lambda gpu: gpu.name, reverse=True)
    return sorted(sorted(last_first, key=worth)[:count], key=lambda gpu: gpu.name)
