"""The people of a run: an administrator who sets the cluster up, and tenants who submit Pods."""

import asyncio
import re
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, TypeVar

from fakes.kubelet.runtime import INIT_SECONDS, RUN_SECONDS
from fakes.nvml.machine import slot_address
from gpuplane.api import names
from gpuplane.api.core import NAMESPACE, POD
from gpuplane.api.device import GPU_DEVICE
from gpuplane.api.meta import Kind, Object, object_key
from gpuplane.kube.client import Client
from gpuplane.kube.errors import AlreadyExists, ApiError
from gpuplane.tasks import run_together
from simulator.retries import create_once, on_schedule, persist
from simulator.scenario.plan import SHARED_NAMESPACE, Plan, PlannedPod, PlannedPool

T = TypeVar("T")

# Requests that the actors have in flight at once.
PARALLEL = 16
# How long they keep trying, where no fault of the scenario explains an outage.
PATIENCE_SECONDS = 60.0

_DEVICE = GPU_DEVICE.view(Object)
_POD = POD.view(Object)


async def for_each(items: Iterable[T], act: Callable[[T], Awaitable[object]]) -> None:
    shared = iter(items)

    async def worker() -> None:
        for item in shared:
            await act(item)

    await run_together(*(worker() for _ in range(PARALLEL)))


class Actors:
    """They use the API like anyone else, so all that they send passes admission."""

    def __init__(self, client: Client, plan: Plan) -> None:
        self.pods_created = 0
        # What admission refused, by its message without the object's name.
        self.denied_pods: Counter[str] = Counter()
        self.denied_assignments: Counter[str] = Counter()
        # On the loop's clock, by the Pod's `namespace/name`. Its wait counts from here, retries included.
        self.first_tries: dict[str, float] = {}
        self._plan = plan
        self._client = client
        self._patience = _patience(plan)

    async def create_pools(self) -> None:
        await for_each(self._namespaces(), self._create_namespace)
        await for_each(self._plan.pools, self._create_pool)

    async def assign_gpus(self) -> None:
        await for_each(((pool, slot) for pool in self._plan.pools for slot in pool.slots), self._assign)

    async def submit_pods(self) -> None:
        """Returns once each is created or denied."""
        origin = asyncio.get_running_loop().time()
        await on_schedule(
            ((origin + pod.start, pod) for pod in self._plan.pods), self._submit, at_once=PARALLEL
        )

    async def _submit(self, pod: PlannedPod) -> None:
        key = object_key(pod.name, pod.namespace)
        self.first_tries[key] = asyncio.get_running_loop().time()
        try:
            await create_once(self._client, _POD, self._pod_manifest(pod), patience=self._patience)
            self.pods_created += 1
        except ApiError as error:
            if pod.template and error.code in (400, 422):
                raise pod.template.manifest.error(pod.template.place(_field(error)), error.message) from None
            self.denied_pods[_denial(error, f"Pod {key} ")] += 1

    def _namespaces(self) -> list[str]:
        return [SHARED_NAMESPACE, *self._plan.namespaces]

    async def _create(self, kind: Kind[Any], manifest: dict[str, Any]) -> None:
        await create_once(self._client, kind, manifest, patience=self._patience)

    async def _patch(self, kind: Kind[Any], name: str, patch: dict[str, Any]) -> None:
        await persist(lambda: self._client.patch(kind, name, patch), patience=self._patience)

    def _namespace_manifest(self, name: str) -> dict[str, Any]:
        labels = {} if name in self._plan.disabled_namespaces else {names.ENABLED_LABEL: "true"}
        return NAMESPACE.manifest(name, metadata={"labels": labels})

    async def _create_namespace(self, name: str) -> None:
        manifest = self._namespace_manifest(name)
        try:
            await self._create(NAMESPACE, manifest)
        except AlreadyExists:
            await self._patch(NAMESPACE, name, {"metadata": {"labels": manifest["metadata"]["labels"]}})

    async def _create_pool(self, pool: PlannedPool) -> None:
        kind = pool.ref.kind
        try:
            await self._create(
                kind, kind.manifest(pool.ref.name, namespace=pool.ref.namespace, spec=pool.spec)
            )
        except ApiError as error:
            if error.code not in (403, 422):
                raise
            # The API server alone judges a pool.
            field = _field(error) or ("metadata.name" if "name" in error.message else "")
            raise self._plan.pool_error(pool, field, error.message) from None

    async def _assign(self, assignment: tuple[PlannedPool, tuple[str, int]]) -> None:
        pool, (node, slot) = assignment
        name = names.device_name(node, slot_address(slot))
        # A pool may have taken the GPU automatically; the administrator's word replaces that.
        annotations = {
            names.ASSIGNMENT: None,
            names.CLUSTER_ASSIGNMENT: None,
            pool.ref.claim.annotation: pool.ref.name,
        }
        try:
            await self._patch(_DEVICE, name, {"metadata": {"annotations": annotations}})
        except ApiError as error:
            self.denied_assignments[_denial(error, f"GPUDevice {name} cannot be assigned: ")] += 1

    def _pod_manifest(self, pod: PlannedPod) -> dict[str, Any]:
        return pod_manifest(pod)


def pod_manifest(pod: PlannedPod) -> dict[str, Any]:
    annotations = {} if pod.duration is None else {RUN_SECONDS: str(pod.duration)}
    metadata: dict[str, Any] = {"annotations": annotations}
    if template := pod.template:
        spec = template.pod_spec()
        metadata["labels"] = dict(template.labels)
        if INIT_SECONDS in template.seconds:
            annotations[INIT_SECONDS] = str(template.seconds[INIT_SECONDS])
    else:
        limits = {pod.pool.claim.resource_name: str(pod.units)}
        spec = {"containers": [{"name": "main", "image": "job", "resources": {"limits": limits}}]}
    return POD.manifest(
        pod.name, namespace=pod.namespace, metadata=metadata, spec={"restartPolicy": "Never", **spec}
    )


def _field(error: ApiError) -> str:
    """The first that the message names, which gives the line."""
    field = re.search(r"\b(?:spec|metadata)(?:\.\w+(?:\[\d+\])?)+", error.message)
    return field[0] if field else ""


def _patience(plan: Plan) -> float:
    """Past the end of the last fault, by a day: under a share of errors, success is a matter of luck."""
    ends = ((fault.until or fault.at) + (fault.lasts or 0) + 86400 for fault in plan.document.scenario.faults)
    return max(ends, default=PATIENCE_SECONDS)


def _denial(error: ApiError, subject: str) -> str:
    # Missing rights of our own are no outcome of the scenario.
    if error.code != 403 or 'is forbidden: User "' in error.message:
        raise error
    return error.message.rpartition(subject)[2]
