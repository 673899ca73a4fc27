"""How often each rule comes up, and the cases for a cluster."""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import NamedTuple

from simulator.loadtest import objects, rules
from simulator.loadtest.cases import Case
from simulator.loadtest.cluster import PoolFacts, Snapshot
from simulator.loadtest.rules import Draft, Stage

# Enough for 1,000 pools to come up at both Pod paths.
CASES = 4000


class Rule(NamedTuple):
    name: str
    path: str
    percent: float
    build: Callable[[Stage, PoolFacts], Draft | None]


MIX = (
    Rule("new Pod", "/mutate/pod", 44, rules.mutated),
    Rule("Pod patched before", "/mutate/pod", 4, rules.already_mutated),
    Rule("good Pod", "/validate/pod", 38, rules.admitted),
    Rule("pool with no GPUs", "/validate/pod", 2, rules.empty_pool),
    Rule("more than the pool has", "/validate/pod", 2, rules.too_many_units),
    Rule("missing pool", "/validate/pod", 1.5, rules.missing_pool),
    Rule("two pools", "/validate/pod", 0.5, rules.two_pools),
    Rule("namespace not enabled", "/validate/pod", 0.5, rules.disabled_namespace),
    Rule("pool of the other kind", "/validate/pod", 0.5, rules.other_kind),
    Rule("another namespace's pool", "/validate/pod", 0.5, rules.foreign_pool),
    Rule("pool not configured", "/validate/pod", 0.5, rules.unconfigured_pool),
    Rule("new pool", "/validate/pool", 1, rules.new_pool),
    Rule("changed pool", "/validate/pool", 0.5, rules.changed_pool),
    Rule("name taken", "/validate/pool", 0.25, rules.taken_name),
    Rule("unusable selector", "/validate/pool", 0.25, rules.unusable_selector),
    Rule("good assignment", "/validate/device", 2.5, rules.assignment),
    Rule("two annotations", "/validate/device", 0.25, rules.two_annotations),
    Rule("ignored GPU", "/validate/device", 0.25, rules.ignored_gpu),
    Rule("assignment to a missing pool", "/validate/device", 0.25, rules.assignment_to_missing_pool),
    Rule("annotation of the other kind", "/validate/device", 0.25, rules.other_annotation),
    Rule("GPU outside the selector", "/validate/device", 0.25, rules.excluded_gpu),
    Rule("GPU without the MIG profile", "/validate/device", 0.25, rules.missing_profile),
)


def build_cases(snapshot: Snapshot, *, seed: int, taint_key: str, count: int = CASES) -> list[Case]:
    """Shuffled. A rule that no pool of this cluster can show is left out."""
    stage = Stage(snapshot, seed=seed, taint_key=taint_key)
    cases = [
        Case(rule.name, rule.path, objects.request(draft.obj, draft.old), draft.expected)
        for rule in MIX
        for draft in islice(_drafts(rule, stage), max(1, round(count * rule.percent / 100)))
    ]
    stage.rng.shuffle(cases)
    return cases


def left_out(cases: list[Case]) -> list[str]:
    present = {case.rule for case in cases}
    return [rule.name for rule in MIX if rule.name not in present]


def _drafts(rule: Rule, stage: Stage) -> Iterator[Draft]:
    """Round and round the pools that can show the rule."""
    pools = stage.rng.sample(stage.snapshot.pools, len(stage.snapshot.pools))
    while pools:
        able = []
        for pool in pools:
            if draft := rule.build(stage, pool):
                able.append(pool)
                yield draft
        pools = able
