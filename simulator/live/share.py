"""One process's share of a scenario that runs as a guest in someone's cluster."""

import hashlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from fakes.kubelet.kubelet import HOSTNAME_LABEL
from gpuplane.api import names
from gpuplane.api.core import Taint
from gpuplane.api.pool import DeviceRules, DeviceSelector, PoolRef, PoolSpec
from gpuplane.api.selectors import LabelSelector
from simulator.scenario.plan import PLATFORM_LABELS, ZONE_LABEL, Plan, PlannedNode, PlannedPod
from simulator.scenario.pod_format import REQUIRED
from simulator.scenario.source import quoted

PREFIX = "sim.gpu.deckhouse.io/"
RUN_LABEL = f"{PREFIX}run"
SHARD_LABEL = f"{PREFIX}shard"
FAKE_TAINT = Taint(f"{PREFIX}fake", "NoSchedule", "true")

# Topology spread counts tainted nodes too, so under the usual keys a fake node would be an empty zone
# or host that the cluster's own Pods have to wait for. And its DaemonSets for Linux would count it.
_STAND_INS = {key: PREFIX + key.partition("/")[2] for key in (ZONE_LABEL, HOSTNAME_LABEL, *PLATFORM_LABELS)}
_NO_LOAD_BALANCER = "node.kubernetes.io/exclude-from-external-load-balancers"


class Shard(NamedTuple):
    number: int = 0
    of: int = 1


@dataclass(frozen=True)
class Share:
    """It is whole in itself, so shards need neither start together nor wait for each other."""

    plan: Plan
    # The same for every shard of one scenario and seed.
    run: str
    shard: Shard
    # Names of the pools that have no GPUs on other shards' nodes.
    whole_pools: frozenset[str]

    @property
    def labels(self) -> dict[str, str]:
        """Of its nodes and Pods."""
        return _labels(self.run, self.shard)

    @property
    def selector(self) -> str:
        return ",".join(f"{key}={value}" for key, value in self.labels.items())


def _labels(run: str, shard: Shard) -> dict[str, str]:
    return {RUN_LABEL: run, SHARD_LABEL: str(shard.number)}


def share_of(plan: Plan, shard: Shard) -> Share:
    """Raises `ScenarioError`."""
    scenario = plan.document.scenario
    run = hashlib.sha256(msgspec.json.encode((scenario, plan.seed, shard.of))).hexdigest()[:8]
    prefix = f"sim-{run}-"

    def own(namespace: str) -> str:
        return namespace and names.shorten(prefix + namespace, names.MAX_LABEL_VALUE)

    # In blocks, as a pool's GPUs are, so that few pools span shards.
    owner = {node.name: index * shard.of // len(plan.nodes) for index, node in enumerate(plan.nodes)}
    weights = {
        pool.ref: Counter(owner[node] for node, _ in pool.slots)
        if pool.slots and not pool.spec.device_assignment.auto_approve_selector
        else Counter(owner.values())
        for pool in plan.pools
    }
    nodes = [
        node._replace(name=prefix + node.name, labels=_node_labels(node) | _labels(run, shard))
        for node in plan.nodes
        if owner[node.name] == shard.number
    ]
    pools = [
        pool._replace(
            ref=PoolRef(pool.ref.name, own(pool.ref.namespace)),
            spec=_confined(pool.spec, run, prefix),
            slots=[(prefix + node, slot) for node, slot in pool.slots if owner[node] == shard.number],
        )
        for pool in plan.pools
        if weights[pool.ref][shard.number]
    ]
    pods = [
        pod._replace(
            name=names.shorten(prefix + pod.name, names.MAX_OBJECT_NAME), namespace=own(pod.namespace)
        )
        for pod, taker in _deal(plan, weights)
        if taker == shard.number
    ]
    used = dict.fromkeys([*(pool.ref.namespace for pool in pools), *(pod.namespace for pod in pods)])
    whole = frozenset(ref.name for ref, shards in weights.items() if shards.keys() == {shard.number})
    disabled = frozenset(map(own, plan.disabled_namespaces))
    part = Plan(plan.document, plan.seed, nodes, pools, pods, list(filter(None, used)), disabled, plan.notes)
    return Share(part, run, shard, whole)


def _deal(plan: Plan, weights: dict[PoolRef, Counter[int]]) -> Iterator[tuple[PlannedPod, int]]:
    """Each Pod goes to the shard whose part of its pool then has the least load."""
    by_name = {ref.name: shards for ref, shards in weights.items()}
    load: Counter[tuple[str, int]] = Counter()
    for pod in plan.pods:
        pool = pod.pool.name
        if pod.template and (foreign := [c.name for c in pod.template.requests() if c.name not in by_name]):
            raise pod.template.manifest.error(
                "",
                f"requests the pool {quoted(foreign[0])}, which is not the scenario's; "
                "with --kubeconfig, a run keeps away from the cluster's own pools",
            )
        _, taker = min(
            ((load[pool, shard] + pod.units) / weight, shard) for shard, weight in by_name[pool].items()
        )
        load[pool, taker] += pod.units
        yield pod, taker


def _node_labels(node: PlannedNode) -> dict[str, str]:
    labels = {HOSTNAME_LABEL: node.name, **node.labels}
    return {_STAND_INS.get(key, key): value for key, value in labels.items()} | {_NO_LOAD_BALANCER: "true"}


def _with_stand_ins(selector: LabelSelector) -> LabelSelector:
    return LabelSelector(
        {_STAND_INS.get(key, key): value for key, value in selector.match_labels.items()},
        tuple(replace(r, key=_STAND_INS.get(r.key, r.key)) for r in selector.match_expressions),
    )


def _confined(spec: PoolSpec, run: str, node_prefix: str) -> PoolSpec:
    """Such a pool can take no real GPU, automatically or by someone's annotation."""

    def renamed(rules: DeviceRules) -> DeviceRules:
        return replace(rules, inventory_ids=tuple(node_prefix + slot for slot in rules.inventory_ids))

    nodes, devices = _with_stand_ins(spec.node_selector or LabelSelector()), spec.device_selector
    automatic = spec.device_assignment.auto_approve_selector
    return replace(
        spec,
        device_assignment=replace(
            spec.device_assignment, auto_approve_selector=automatic and _with_stand_ins(automatic)
        ),
        node_selector=replace(nodes, match_labels=nodes.match_labels | {RUN_LABEL: run}),
        device_selector=devices and DeviceSelector(renamed(devices.include), renamed(devices.exclude)),
    )


def confine_pod(spec: dict[str, Any], share: Share) -> None:
    """Such a Pod can reach no real node, whatever selectors and tolerations of its own it has."""
    own = {_STAND_INS.get(key, key): value for key, value in spec.get("nodeSelector", {}).items()}
    for term in spec["affinity"]["nodeAffinity"][REQUIRED]["nodeSelectorTerms"] if "affinity" in spec else ():
        for requirement in term.get("matchExpressions", ()):
            requirement["key"] = _STAND_INS.get(requirement["key"], requirement["key"])
    spec |= {
        "nodeSelector": own | share.labels,
        "tolerations": [*spec.get("tolerations", ()), {"key": FAKE_TAINT.key, "operator": "Exists"}],
        "automountServiceAccountToken": False,
        # What the strictest Pod Security level asks, in case that is the cluster's default.
        "securityContext": {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}},
    }
    for container in (*spec.get("initContainers", ()), *spec["containers"]):
        container["securityContext"] = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}
