"""The taints that a node's pools call for. An annotation on the Node lists those that we added."""

from collections.abc import Collection
from typing import Any

from gpuplane.api import names
from gpuplane.api.core import Node, Taint
from gpuplane.api.pool import Pool


def wanted_taints(pools: Collection[Pool], common_key: str) -> list[Taint]:
    taints = []
    if any(pool.spec.scheduling.taints_enabled for pool in pools):
        taints.append(Taint(common_key, "NoSchedule"))
    # Beside another pool, a pool's own taints would keep that one's Pods off their GPUs.
    if len(pools) == 1:
        taints += [Taint(t.key, t.effect, t.value) for pool in pools for t in pool.own_taints]
    return taints


def taint_patch(node: Node, wanted: list[Taint]) -> dict[str, Any] | None:
    """A merge patch that brings the node to `wanted`, or None if it is there."""
    recorded = node.metadata.annotations.get(names.OWNED_TAINTS)
    owned = (recorded or "").split(",")
    taints = {_identity(taint): taint for taint in node.spec.taints if _spelling(taint) not in owned}
    ours = []
    for taint in wanted:
        if _identity(taint) not in taints:
            taints[_identity(taint)] = taint
            ours.append(_spelling(taint))
    record = ",".join(ours) or None
    if record == recorded and set(taints.values()) == set(node.spec.taints):
        return None
    return {
        "metadata": {"annotations": {names.OWNED_TAINTS: record}},
        "spec": {"taints": [*taints.values()] or None},
    }


def _spelling(taint: Taint) -> str:
    """With its value, so that a taint of ours that someone has overwritten becomes theirs."""
    return f"{taint.key}={taint.value}:{taint.effect}"


def _identity(taint: Taint) -> str:
    """A node holds one taint for each key and effect."""
    return f"{taint.key}:{taint.effect}"
