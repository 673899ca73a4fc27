"""A user's Pod, cut down to what decides its admission and its node.

The rest is never sent: it would name volumes, accounts and priorities that a simulated cluster lacks, and
that a real one must not lend to a fake Pod.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from fakes.kubelet.runtime import INIT_SECONDS, RUN_SECONDS
from gpuplane.api import core, names
from gpuplane.api.pod_requests import pool_requests
from gpuplane.api.pool import PoolClaim
from simulator.scenario.durations import parse_seconds
from simulator.scenario.manifest_files import Manifest, Metadata
from simulator.scenario.pod_format import Container, Pod, PodOwner, PodSpec, Resources

# By kind, the API group's version. Each but the Pod has a `template`.
POD_KINDS = {"Pod": "v1", "Job": "batch/v1", "Deployment": "apps/v1", "StatefulSet": "apps/v1"}
PLAIN_GPU = "nvidia.com/gpu"
POOL_PREFIXES = (names.NAMESPACED_PREFIX, names.CLUSTER_PREFIX)


class Template(NamedTuple):
    manifest: Manifest
    # Of the Pod, or of the Job or Deployment.
    metadata: Metadata
    # How many Pods it stands for.
    pods: int
    # Finished, or suspended.
    idle: bool
    labels: dict[str, str]
    # By the fake kubelet's annotation.
    seconds: dict[str, float]
    spec: PodSpec
    # What it asks for that has no effect here.
    ignored: list[str]

    def place(self, field: str) -> str:
        """Where a field of the Pod stands in the manifest."""
        return field if self.manifest.kind == "Pod" else f"spec.template.{field}".rstrip(".")

    def requests(self) -> dict[PoolClaim, int]:
        """What lacks a limit counts too, so that it is the API server that refuses it."""

        def limited(containers: tuple[Container, ...]) -> tuple[core.Container, ...]:
            return tuple(
                core.Container(c.name, core.Resources({**_amounts(c)}), c.restart_policy) for c in containers
            )

        return pool_requests(core.PodSpec(limited(self.spec.containers), limited(self.spec.init_containers)))

    def for_pool(self, claim: PoolClaim) -> "Template":
        """With its requests for any pool, or for plain GPUs, turned to this one."""

        def turned(amounts: dict[str, str] | None) -> dict[str, str] | None:
            return amounts and {
                claim.resource_name if name.startswith(POOL_PREFIXES) or name == PLAIN_GPU else name: amount
                for name, amount in amounts.items()
            }

        def each(containers: tuple[Container, ...]) -> tuple[Container, ...]:
            return tuple(
                replace(c, resources=Resources(turned(c.resources.limits), turned(c.resources.requests)))
                for c in containers
            )

        spec = self.spec
        return self._replace(
            spec=replace(spec, containers=each(spec.containers), init_containers=each(spec.init_containers))
        )

    def pod_spec(self) -> dict[str, Any]:
        """A fresh copy, to be sent."""
        spec = self.spec
        body: dict[str, Any] = msgspec.to_builtins(
            PodSpec(
                tuple(map(_servable, spec.containers)),
                tuple(map(_servable, spec.init_containers)),
                spec.node_selector or None,
                spec.tolerations,
                spec.scheduler_name,
            )
        )
        if (affinity := spec.affinity.node_affinity.by_labels()).required:
            body["affinity"] = {"nodeAffinity": msgspec.to_builtins(affinity)}
        return body

    def unserved(self) -> list[str]:
        """Resources that fake nodes lack."""
        containers = (*self.spec.init_containers, *self.spec.containers)
        return list(dict.fromkeys(name for c in containers for name in _amounts(c) if not _is_served(name)))


def read_template(manifest: Manifest) -> Template:
    whole: Pod | PodOwner
    if manifest.kind == "Pod":
        whole = pod = manifest.read(Pod)
        pods, idle, ignored = 1, False, []
    else:
        whole = manifest.read(PodOwner)
        owner, pod = whole.spec, whole.spec.template
        pods = owner.parallelism if owner.replicas is None else owner.replicas
        pods = pods if owner.completions is None else min(pods, owner.completions)
        idle, ignored = owner.suspend, ["completions"] * ((owner.completions or 0) > pods)
    ignored += _unmodelled(pod.spec)
    idle = idle or whole.status.finished
    template = Template(manifest, whole.metadata, pods, idle, pod.metadata.labels, {}, pod.spec, ignored)
    for key in (RUN_SECONDS, INIT_SECONDS):
        if key in pod.metadata.annotations:
            try:
                template.seconds[key] = parse_seconds(pod.metadata.annotations[key])
            except ValueError as error:
                raise manifest.error(template.place(f"metadata.annotations.{key}"), str(error)) from None
    return template


def _amounts(container: Container) -> dict[str, str]:
    return (container.resources.requests or {}) | (container.resources.limits or {})


def _is_served(resource: str) -> bool:
    return resource in ("cpu", "memory") or resource.startswith(POOL_PREFIXES)


def _servable(container: Container) -> Container:
    limits, requests = (
        {name: amount for name, amount in (side or {}).items() if _is_served(name)} or None
        for side in (container.resources.limits, container.resources.requests)
    )
    return replace(container, image=container.image or "job", resources=Resources(limits, requests))


def _unmodelled(spec: PodSpec) -> Iterator[str]:
    strict = any(spread.when_unsatisfiable == "DoNotSchedule" for spread in spec.topology_spread_constraints)
    for field, present in (
        ("matchFields", any(term.match_fields for term in spec.affinity.node_affinity.terms)),
        ("podAffinity", spec.affinity.pod_affinity.required),
        ("podAntiAffinity", spec.affinity.pod_anti_affinity.required),
        ("topologySpreadConstraints", strict),
        ("priorityClassName", spec.priority_class_name),
        ("schedulingGates", spec.scheduling_gates),
        ("resourceClaims", spec.resource_claims),
    ):
        if present:
            yield field
