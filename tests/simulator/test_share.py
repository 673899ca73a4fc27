from collections import Counter

import pytest

from simulator.live.share import PREFIX, RUN_LABEL, Shard, share_of

SCENARIO = """
fleet: [{model: H100-80GB, nodes: 7, gpusPerNode: 4}]
pools:
  - {name: wide, namespace: a, gpus: 18}
  - {name: narrow, gpus: 2, deviceSelector: {include: {inventoryIDs: ["node-00004-0000:20:00.0"]}}}
  - name: eager
    nodeSelector: {matchLabels: {topology.kubernetes.io/zone: zone-1}}
    deviceAssignment: {autoApproveSelector: {matchLabels: {a: b}}}
  - {name: own, namespace: default, gpus: 1}
workloads:
  - {pool: wide, pods: 18}
  - {pool: "*", pods: 3}
"""


def shares(plan, count):
    return [share_of(plan, Shard(number, count)) for number in range(count)]


@pytest.mark.parametrize("count", range(1, 8))
def test_the_shards_together_are_the_scenario_and_each_is_whole_in_itself(plan_of, count):
    plan = plan_of(SCENARIO)
    parts = shares(plan, count)
    (run,) = {part.run for part in parts}
    assert [n.name for part in parts for n in part.plan.nodes] == [f"sim-{run}-{n.name}" for n in plan.nodes]
    assert sorted(p.name for part in parts for p in part.plan.pods) == sorted(
        f"sim-{run}-{p.name}" for p in plan.pods
    )
    assert sum(len(pool.slots) for part in parts for pool in part.plan.pools) == 21
    users = Counter(pool.ref.name for part in parts for pool in part.plan.pools)
    for part in parts:
        nodes, pools = {n.name for n in part.plan.nodes}, {p.ref.name for p in part.plan.pools}
        assert nodes and {node for pool in part.plan.pools for node, _ in pool.slots} <= nodes
        assert {pod.pool.name for pod in part.plan.pods} <= pools
        assert part.whole_pools == {name for name in pools if users[name] == 1}
        assert all(name.startswith(f"sim-{run}-") for name in part.plan.namespaces)
        assert {pod.namespace for pod in part.plan.pods} <= set(part.plan.namespaces)


def test_pods_are_dealt_in_proportion_to_each_shards_gpus(plan_of):
    for part in shares(plan_of(SCENARIO.replace('  - {pool: "*", pods: 3}', "")), 3):
        assert len(part.plan.pods) == sum(len(p.slots) for p in part.plan.pools if p.ref.name == "wide")


def test_a_pool_is_kept_to_the_runs_nodes_and_keeps_its_own_selectors(plan_of):
    (share,) = shares(plan_of(SCENARIO), 1)
    specs = {pool.ref.name: pool.spec for pool in share.plan.pools}
    assert specs["wide"].node_selector.match_labels == {RUN_LABEL: share.run}
    assert specs["eager"].node_selector.match_labels == {f"{PREFIX}zone": "zone-1", RUN_LABEL: share.run}
    assert [specs["eager"].node_selector.matches(n.labels) for n in share.plan.nodes[:2]] == [False, True]
    assert specs["narrow"].device_selector.include.inventory_ids == (
        f"sim-{share.run}-node-00004-0000:20:00.0",
    )


def test_another_seed_or_split_is_another_run(plan_of):
    runs = [shares(plan_of(SCENARIO, seed), count)[0].run for seed, count in [(1, 1), (2, 1), (1, 2)]]
    assert len(set(runs)) == 3
