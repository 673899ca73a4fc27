"""What installing gpuplane creates in a cluster, real or in memory."""

from collections.abc import Iterable
from functools import cache
from typing import Any

from gpuplane.admission.manifests import admission_manifests
from gpuplane.api import crds, names
from gpuplane.api.core import INSTALL_KINDS, NAMESPACE
from gpuplane.kube.client import Client


async def create_all(client: Client, manifests: Iterable[dict[str, Any]]) -> None:
    for manifest in manifests:
        await client.create(INSTALL_KINDS[manifest["kind"]], manifest)


async def install(client: Client) -> None:
    await client.create(NAMESPACE, NAMESPACE.manifest(names.SYSTEM_NAMESPACE))
    await create_all(client, _manifests())


@cache
def _manifests() -> list[dict[str, Any]]:
    """Making them costs a search over seeds as much as a small run does."""
    return [*crds.definitions(), *admission_manifests()]
