"""The controller's metrics, read from its cache at each scrape. None has a series per device or node."""

from collections import Counter
from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from gpuplane.api.conditions import Conditions, find_condition
from gpuplane.api.device import DeviceState
from gpuplane.api.node_state import READY_FOR_POOLING
from gpuplane.api.pool import CONFIGURED
from gpuplane.controllers.cache import Cache
from gpuplane.controllers.manager import Leadership, Replica


def replica_metrics(replica: Replica) -> Iterator[Metric]:
    leadership = replica.leadership
    yield GaugeMetricFamily("gpuplane_leader", "Whether this replica holds the Lease.", bool(leadership))
    if leadership:
        synced = not leadership.unsynced()
        yield GaugeMetricFamily("gpuplane_cache_synced", "Whether the leader has listed everything.", synced)
        yield from _queues(leadership)
        # Half a cache would read as half a fleet.
        if synced:
            yield from _fleet(leadership.cache)
            yield from _pools(leadership.cache)


def _queues(leadership: Leadership) -> list[Metric]:
    depth = GaugeMetricFamily("gpuplane_queue_depth", "Keys that wait for a worker.", labels=["controller"])
    reconciles = CounterMetricFamily(
        "gpuplane_reconciles", "Reconciles; a failure is retried.", labels=["controller", "result"]
    )
    for queue in leadership.queues:
        depth.add_metric([queue.name], queue.depth)
        reconciles.add_metric([queue.name, "success"], queue.successes)
        reconciles.add_metric([queue.name, "failure"], queue.failures)
    return [depth, reconciles]


def _fleet(cache: Cache) -> list[Metric]:
    devices = GaugeMetricFamily("gpuplane_devices", "GPUDevices.", labels=["state"])
    states = Counter(device.status.state for device in cache.devices.values())
    for state in DeviceState:
        devices.add_metric([state.value], states[state])
    nodes = GaugeMetricFamily("gpuplane_nodes", "GPU nodes, by ReadyForPooling.", labels=["ready"])
    ready = Counter(_is(s.status.conditions, READY_FOR_POOLING, "True") for s in cache.node_states.values())
    nodes.add_metric(["true"], ready[True])
    nodes.add_metric(["false"], ready[False])
    return [devices, nodes]


def _pools(cache: Cache) -> list[Metric]:
    labels = ["pool", "pool_namespace"]
    total = GaugeMetricFamily("gpuplane_pool_capacity_units", "A pool's total.", labels=labels)
    used = GaugeMetricFamily("gpuplane_pool_used_units", "Units that its Pods hold.", labels=labels)
    faulted = GaugeMetricFamily("gpuplane_pool_faulted_devices", "Its faulted members.", labels=labels)
    configured = GaugeMetricFamily("gpuplane_pool_configured", "0 if Configured is False.", labels=labels)
    for pool in (pool for informer in cache.pools.informers for pool in informer.values()):
        key = [pool.metadata.name, pool.metadata.namespace]
        total.add_metric(key, pool.status.capacity.total)
        used.add_metric(key, pool.status.capacity.used)
        faulted.add_metric(
            key, sum(n for (_, is_faulted), n in cache.members(pool.ref).items() if is_faulted)
        )
        configured.add_metric(key, not _is(pool.status.conditions, CONFIGURED, "False"))
    return [total, used, faulted, configured]


def _is(conditions: Conditions, type: str, status: str) -> bool:
    condition = find_condition(conditions, type)
    return condition is not None and condition.status == status
