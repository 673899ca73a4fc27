"""The pools of the embedded cluster. Every ten are alike, so that only their number differs between sizes."""

from fakes.nvml.models import MODELS
from gpuplane.api import crds, names
from gpuplane.api.core import NAMESPACE
from gpuplane.api.pool import PoolRef, capacity_fields
from gpuplane.kube.client import Client
from gpuplane.tasks import run_together
from simulator.install import create_all
from simulator.loadtest.cases import Json

_CARD = {"resource": {"unit": "Card"}}
_MIG = {"resource": {"unit": "MIG", "migProfile": "1g.10gb"}}
_SPREAD = {"scheduling": {"strategy": "Spread"}}
_BIN_PACK = {"scheduling": {"strategy": "BinPack"}}
# Whether it is a ClusterGPUPool, its spec, and its total.
_SHAPES: tuple[tuple[bool, Json, int], ...] = (
    (
        True,
        _CARD | {"scheduling": {"strategy": "BinPack", "taints": [{"key": "tier", "value": "gold"}]}},
        512,
    ),
    (True, _MIG | _SPREAD, 448),
    (False, _CARD | _SPREAD, 64),
    (
        False,
        _CARD | {"scheduling": {"strategy": "Spread", "topologyKey": "rack", "schedulerName": "volcano"}},
        96,
    ),
    (False, _CARD | _BIN_PACK | {"deviceSelector": {"include": {"products": [MODELS["H200"].product]}}}, 32),
    (False, _MIG | _BIN_PACK, 56),
    (False, {"resource": {"unit": "Card", "slicesPerUnit": 4}}, 16),
    (False, _CARD, 0),
    (False, _CARD, 8),
    # It has the name of the one before, as when two creations race past the webhook.
    (False, _CARD, 0),
)


async def populate(client: Client, pools: int) -> None:
    """With the status that the controllers would write. No controller runs, so that none takes CPU time."""
    await create_all(client, crds.definitions())
    await run_together(*(_add_tenant(client, number) for number in range(pools)))


async def _add_tenant(client: Client, number: int) -> None:
    shared, spec, total = _SHAPES[number % len(_SHAPES)]
    twin = number % len(_SHAPES) == len(_SHAPES) - 1
    namespace = f"team-{number:04}"
    await client.create(
        NAMESPACE, NAMESPACE.manifest(namespace, metadata={"labels": {names.ENABLED_LABEL: "true"}})
    )
    ref = PoolRef(f"pool-{number - twin:04}", "" if shared else namespace)
    await client.create(ref.kind, ref.kind.manifest(ref.name, namespace=ref.namespace, spec=spec))
    configured = {
        "type": "Configured",
        "status": str(not twin),
        "reason": "NameCollision" if twin else "Configured",
        "message": "an older pool has this name" if twin else "",
        "lastTransitionTime": client.clock.timestamp(),
    }
    status = {"capacity": capacity_fields(total, total // 2), "conditions": [configured]}
    await client.patch(ref.kind, ref.name, {"status": status}, namespace=ref.namespace, subresource="status")
