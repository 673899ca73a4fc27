"""A list from the server's cache is cut up as it arrives, whichever way the server orders an item's keys."""

import json

import pytest

from gpuplane.api.core import POD
from gpuplane.api.pool import GPU_POOL
from gpuplane.kube.client import Scope
from gpuplane.kube.lists import CUT_BYTES
from tests.support import manifests

ITEM_BYTES = 100_000
ITEMS = 4 * CUT_BYTES // ITEM_BYTES


@pytest.mark.parametrize("api", [pytest.param("real", marks=pytest.mark.real)], indirect=True)
@pytest.mark.parametrize(
    ("kind", "make"), [(POD, manifests.pod), (GPU_POOL, manifests.pool)], ids=["built in", "custom"]
)
async def test_a_large_list_comes_in_several_pages_with_nothing_lost(api, kind, make):
    created = []
    for number in range(ITEMS):
        manifest = make(f"{api.name}-{number:03}", api.name)
        # As kubectl apply leaves it: the object's own text, inside the object.
        manifest["metadata"]["annotations"] = {"applied": json.dumps(manifest).ljust(ITEM_BYTES)}
        created.append((await api.client.create(kind, manifest)).metadata)
    version = created[-1].resource_version
    pages = [page async for page in api.client.cached_pages(kind, Scope(api.name), not_older_than=version)]
    for metadata in created:
        await api.client.delete(kind, metadata.name, api.name)

    assert len(pages) > 1
    listed = [kind.decode(item).metadata for page in pages for item in page.items]
    assert sorted(listed, key=lambda metadata: metadata.name) == created
    assert int(pages[-1].metadata.resource_version) >= int(version)
