"""`/mutate/pod`: labels, tolerations and scheduling hints. A second call finds nothing left to add."""

from collections.abc import Iterator
from typing import Any

from gpuplane.admission.lookup import Lookup
from gpuplane.admission.pod_types import NewPod, NewPodSpec
from gpuplane.admission.review import ALLOW, Verdict
from gpuplane.api import names
from gpuplane.api.core import Taint
from gpuplane.api.pod_requests import pool_requests
from gpuplane.api.pool import Pool, Strategy
from gpuplane.api.selectors import is_label_value

Operation = dict[str, Any]

_LABEL_PATHS = {
    key: f"/metadata/labels/{key.replace('/', '~1')}" for key in (names.POOL_LABEL, names.POOL_SCOPE_LABEL)
}


async def mutate_pod(pod: NewPod, namespace: str, *, lookup: Lookup, taint_key: str) -> Verdict:
    """Never denies: what is wrong with a Pod is for validation to say."""
    claims = list(pool_requests(pod.spec))
    if len(claims) != 1 or not is_label_value(claims[0].name):
        return ALLOW
    claim = claims[0]
    ref = claim.seen_from(namespace)
    pool = lookup.pools.get(ref) or await lookup.fresh_pool(ref)
    labels = {
        names.POOL_LABEL: claim.name,
        names.POOL_SCOPE_LABEL: "cluster" if claim.cluster else "namespaced",
    }
    patch = [*_labels(pod, labels), *_tolerations(pod.spec, pool, taint_key)]
    if pool:
        patch += _scheduling(pod.spec, pool, labels)
    return Verdict(patch=patch)


def _add(path: str, value: object) -> Operation:
    return {"op": "add", "path": path, "value": value}


def _append(path: str, present: bool, items: list[Any]) -> list[Operation]:
    if present:
        return [_add(f"{path}/-", item) for item in items]
    return [_add(path, items)] if items else []


def _labels(pod: NewPod, labels: dict[str, str]) -> Iterator[Operation]:
    if not pod.metadata.labels:
        yield _add("/metadata/labels", labels)
        return
    for key, value in labels.items():
        if pod.metadata.labels.get(key) != value:
            yield _add(_LABEL_PATHS[key], value)


def _tolerations(spec: NewPodSpec, pool: Pool | None, taint_key: str) -> list[Operation]:
    present = spec.tolerations or ()
    added = []
    # Whatever its value: another tool may have put this taint on the node before us.
    common = Taint(taint_key, "NoSchedule")
    for toleration in present:
        if toleration.operator == "Exists" and toleration.tolerates(common):
            break
    else:
        added.append({"key": taint_key, "operator": "Exists", "effect": common.effect})
    for own in dict.fromkeys(pool.own_taints) if pool else ():
        if not any(t.tolerates(Taint(own.key, own.effect, own.value)) for t in present):
            added.append({"key": own.key, "operator": "Equal", "value": own.value, "effect": own.effect})
    return _append("/spec/tolerations", bool(present), added)


def _scheduling(spec: NewPodSpec, pool: Pool, labels: dict[str, str]) -> Iterator[Operation]:
    scheduling = pool.spec.scheduling
    # The API server has filled in the default name by now, so that one counts as no choice.
    if scheduling.scheduler_name not in ("", spec.scheduler_name) and spec.scheduler_name in (
        "",
        "default-scheduler",
    ):
        yield _add("/spec/schedulerName", scheduling.scheduler_name)
    if scheduling.strategy is Strategy.SPREAD:
        yield from _spread(spec, scheduling.topology_key or "topology.kubernetes.io/zone", labels)
    elif scheduling.strategy is Strategy.BIN_PACK:
        term: dict[str, Any] = {
            "labelSelector": {"matchLabels": labels},
            "topologyKey": scheduling.topology_key or "kubernetes.io/hostname",
        }
        if not pool.metadata.namespace:
            term["namespaceSelector"] = {}
        yield from _prefer_affinity(spec, {"weight": 100, "podAffinityTerm": term})


def _spread(spec: NewPodSpec, key: str, labels: dict[str, str]) -> Iterator[Operation]:
    present = spec.topology_spread_constraints or ()
    # The Pod's own constraint on this key stands, and the API server would refuse a twin.
    if all(constraint.get("topologyKey") != key for constraint in present):
        constraint = {
            "maxSkew": 1,
            "topologyKey": key,
            "whenUnsatisfiable": "ScheduleAnyway",
            "labelSelector": {"matchLabels": labels},
        }
        yield from _append("/spec/topologySpreadConstraints", bool(present), [constraint])


def _prefer_affinity(spec: NewPodSpec, preference: dict[str, Any]) -> Iterator[Operation]:
    field = "preferredDuringSchedulingIgnoredDuringExecution"
    affinity = spec.affinity or {}
    pod_affinity = affinity.get("podAffinity") or {}
    preferred = pod_affinity.get(field) or []
    if preference not in preferred:
        yield _add(
            "/spec/affinity", {**affinity, "podAffinity": {**pod_affinity, field: [*preferred, preference]}}
        )
