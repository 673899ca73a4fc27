"""A review for each rule of admission. A builder gives None for a pool that cannot show its rule."""

import random
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from fakes.nvml.models import MODELS
from gpuplane.api import names
from simulator.loadtest import objects, oracle
from simulator.loadtest.cases import Expected, Json
from simulator.loadtest.cluster import PoolFacts, Snapshot


class Draft(NamedTuple):
    obj: Json
    expected: Expected
    old: Json | None = None


class Stage:
    """A cluster, and the seeded choices made in it."""

    def __init__(self, snapshot: Snapshot, *, seed: int, taint_key: str) -> None:
        self.rng = random.Random(f"loadtest/{seed}")
        self.snapshot = snapshot
        self.taint_key = taint_key
        self._enabled = set(snapshot.enabled)
        self._pools_named = Counter(pool.name for pool in snapshot.pools)
        self._gpus = [objects.device(self.rng, model) for model in MODELS.values()]

    def home(self, pool: PoolFacts) -> str | None:
        """An enabled namespace that reaches the pool."""
        if pool.namespace:
            return pool.namespace if pool.namespace in self._enabled else None
        return self.rng.choice(self.snapshot.enabled) if self._enabled else None

    def unique(self, pool: PoolFacts) -> bool:
        return self._pools_named[pool.name] == 1

    def unused_name(self) -> str:
        while True:
            name = f"loadtest-{self.rng.getrandbits(40):010x}"
            if name not in self._pools_named and name not in self._enabled:
                return name

    def pod(self, pool: PoolFacts, limits: dict[str, int] | None = None) -> Json | None:
        """By default, one that asks the pool for no more than it has."""
        units = min(self.rng.choice((1, 1, 1, 2, 4, 8)), pool.total or 1)
        namespace = self.home(pool)
        return objects.pod(self.rng, namespace, limits or {pool.resource: units}) if namespace else None

    def gpu(self, suits: Callable[[Json], bool] = lambda _: True) -> Json | None:
        suiting = [gpu for gpu in self._gpus if suits(gpu)]
        return self.rng.choice(suiting) if suiting else None


def _denied(obj: Json | None, *phrases: str) -> Draft | None:
    return Draft(obj, Expected(denial=(obj["metadata"]["name"], *phrases))) if obj else None


def mutated(stage: Stage, pool: PoolFacts) -> Draft | None:
    pod = stage.pod(pool)
    return Draft(pod, oracle.mutation(pod, pool, stage.taint_key)) if pod else None


def already_mutated(stage: Stage, pool: PoolFacts) -> Draft | None:
    if not (first := mutated(stage, pool)):
        return None
    first.obj["metadata"]["labels"] = first.expected.labels
    first.obj["spec"] |= first.expected.spec
    return Draft(first.obj, Expected())


def _let_in(stage: Stage, pool: PoolFacts, *warning: str) -> Draft | None:
    """Validation comes after mutation, so it sees the patched Pod."""
    if pool.unsupported:
        warning = pool.name, "is not supported", pool.unsupported
    draft = already_mutated(stage, pool)
    return Draft(draft.obj, Expected(warning=warning)) if draft else None


def admitted(stage: Stage, pool: PoolFacts) -> Draft | None:
    return _let_in(stage, pool) if pool.total and not pool.unconfigured else None


def empty_pool(stage: Stage, pool: PoolFacts) -> Draft | None:
    return None if pool.total or pool.unconfigured else _let_in(stage, pool, pool.name, "has no GPUs")


def too_many_units(stage: Stage, pool: PoolFacts) -> Draft | None:
    if not pool.total or pool.unconfigured:
        return None
    most = pool.most_per_pod
    return _denied(stage.pod(pool, {pool.resource: most + 1}), f"request at most {most},")


def unconfigured_pool(stage: Stage, pool: PoolFacts) -> Draft | None:
    return _denied(stage.pod(pool), "is not configured", pool.unconfigured) if pool.unconfigured else None


def two_pools(stage: Stage, pool: PoolFacts) -> Draft | None:
    other = stage.rng.choice(stage.snapshot.pools).resource
    limits = {pool.resource: 1, (pool.other_prefix + pool.name if other == pool.resource else other): 1}
    return _denied(stage.pod(pool, limits), "one pool only")


def disabled_namespace(stage: Stage, pool: PoolFacts) -> Draft | None:
    namespace = stage.rng.choice(stage.snapshot.disabled or [stage.unused_name()])
    return _denied(objects.pod(stage.rng, namespace, {pool.resource: 1}), "namespace is not enabled")


def missing_pool(stage: Stage, pool: PoolFacts) -> Draft | None:
    return _denied(stage.pod(pool, {pool.prefix + stage.unused_name(): 1}), "there is no")


def other_kind(stage: Stage, pool: PoolFacts) -> Draft | None:
    pod = stage.pod(pool, {pool.other_prefix + pool.name: 1}) if stage.unique(pool) else None
    return _denied(pod, f"is a {pool.kind}; request {pool.resource}")


def foreign_pool(stage: Stage, pool: PoolFacts) -> Draft | None:
    some = stage.rng.sample(stage.snapshot.enabled, min(2, len(stage.snapshot.enabled)))
    others = [namespace for namespace in some if namespace != pool.namespace]
    if not (others and pool.namespace and stage.unique(pool)):
        return None
    return _denied(objects.pod(stage.rng, others[0], {pool.resource: 1}), "serves another namespace")


def new_pool(stage: Stage, pool: PoolFacts) -> Draft | None:
    selector = {"matchLabels": {"topology.kubernetes.io/zone": "a"}}
    return Draft(
        objects.pool(stage.rng, stage.unused_name(), pool.namespace, nodeSelector=selector), Expected()
    )


def changed_pool(stage: Stage, pool: PoolFacts) -> Draft | None:
    old = objects.pool(stage.rng, pool.name, pool.namespace, resource=pool.spec["resource"])
    return Draft(old | {"spec": old["spec"] | {"scheduling": {"strategy": "BinPack"}}}, Expected(), old)


def taken_name(stage: Stage, pool: PoolFacts) -> Draft | None:
    twin = objects.pool(stage.rng, pool.name, "" if pool.namespace else "default")
    return _denied(twin, "pool names are unique") if stage.unique(pool) else None


def unusable_selector(stage: Stage, pool: PoolFacts) -> Draft | None:
    selector = {"matchExpressions": [{"key": "zone", "operator": "In"}]}
    obj = objects.pool(stage.rng, stage.unused_name(), pool.namespace, nodeSelector=selector)
    return _denied(obj, "selector that cannot be used")


def _assigned(gpu: Json | None, annotations: dict[str, str], denial: str = "", **labels: str) -> Draft | None:
    if gpu is None:
        return None
    old = gpu | {"metadata": gpu["metadata"] | {"labels": gpu["metadata"]["labels"] | labels}}
    new = old | {"metadata": old["metadata"] | {"annotations": annotations}}
    return Draft(new, Expected(denial=(gpu["metadata"]["name"], denial) if denial else ()), old)


def _to(pool: PoolFacts) -> dict[str, str]:
    return {f"{pool.prefix}assignment": pool.name}


def assignment(stage: Stage, pool: PoolFacts) -> Draft | None:
    gpu = stage.gpu(
        lambda gpu: not (oracle.excluded_by_selector(gpu, pool) or oracle.lacks_profile(gpu, pool))
    )
    return _assigned(gpu, _to(pool))


def two_annotations(stage: Stage, pool: PoolFacts) -> Draft | None:
    both = {names.ASSIGNMENT: pool.name, names.CLUSTER_ASSIGNMENT: pool.name}
    return _assigned(stage.gpu(), both, "remove one of them")


def ignored_gpu(stage: Stage, pool: PoolFacts) -> Draft | None:
    return _assigned(stage.gpu(), _to(pool), "remove the label", **{names.IGNORE_LABEL: "true"})


def assignment_to_missing_pool(stage: Stage, pool: PoolFacts) -> Draft | None:
    return _assigned(stage.gpu(), dict.fromkeys(_to(pool), stage.unused_name()), "create the pool first")


def other_annotation(stage: Stage, pool: PoolFacts) -> Draft | None:
    gpu = stage.gpu() if stage.unique(pool) else None
    remedy = f"use the annotation {pool.prefix}assignment"
    return _assigned(gpu, {f"{pool.other_prefix}assignment": pool.name}, remedy)


def excluded_gpu(stage: Stage, pool: PoolFacts) -> Draft | None:
    gpu = stage.gpu(lambda gpu: stage.unique(pool) and oracle.excluded_by_selector(gpu, pool))
    return _assigned(gpu, _to(pool), "spec.deviceSelector")


def missing_profile(stage: Stage, pool: PoolFacts) -> Draft | None:
    gpu = stage.gpu(
        lambda gpu: oracle.lacks_profile(gpu, pool) and not oracle.excluded_by_selector(gpu, pool)
    )
    return _assigned(gpu if stage.unique(pool) else None, _to(pool), "needs the MIG profile")
