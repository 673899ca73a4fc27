"""Both kinds of pool as one cache."""

from gpuplane.api.pool import CLUSTER_GPU_POOL, GPU_POOL, Pool, PoolRef
from gpuplane.kube.client import Client
from gpuplane.kube.informer import Handler, Informer


class PoolCache:
    def __init__(self, client: Client) -> None:
        self.namespaced = Informer(client, GPU_POOL)
        self.cluster = Informer(client, CLUSTER_GPU_POOL)
        self.informers = (self.namespaced, self.cluster)
        self._by_name = self.namespaced.index(lambda pool: (pool.metadata.name,))

    def informer_of(self, ref: PoolRef) -> Informer[Pool]:
        return self.namespaced if ref.namespace else self.cluster

    def get(self, ref: PoolRef) -> Pool | None:
        return self.informer_of(ref).get(ref.name, ref.namespace)

    def named(self, name: str) -> list[Pool]:
        """One pool or none, unless two creations raced past the webhook."""
        cluster_pool = self.cluster.get(name)
        return [*self._by_name[name], cluster_pool] if cluster_pool else self._by_name[name]

    def on_change(self, handler: Handler[Pool]) -> None:
        for informer in self.informers:
            informer.on_change(handler)
