"""The Pods of a run: from manifests, from descriptions, and from traces."""

import re
import unicodedata
from collections.abc import Iterator
from fnmatch import fnmatchcase
from itertools import repeat
from random import Random
from typing import NamedTuple

from fakes.kubelet.runtime import RUN_SECONDS
from gpuplane.api.pool import PoolRef, PoolSpec, Unit
from simulator.scenario.distributions import draw
from simulator.scenario.document import Document
from simulator.scenario.durations import MAX_SECONDS
from simulator.scenario.format import MAX_PODS, WorkloadEntry
from simulator.scenario.manifest_files import manifests_in
from simulator.scenario.manifests import DEFAULT_NAMESPACE, Manifests, is_simulated, namespace_problem
from simulator.scenario.source import ScenarioError, nearest, quoted
from simulator.scenario.templates import PLAIN_GPU, POD_KINDS, Template, read_template
from simulator.scenario.trace import read_trace


class PlannedPod(NamedTuple):
    start: float
    name: str
    namespace: str
    # A manifest may ask for one that does not exist, and is then denied.
    pool: PoolRef
    units: int
    duration: float | None
    template: Template | None = None


def slug(text: str) -> str:
    plain = unicodedata.normalize("NFKD", text[:200]).encode("ascii", "ignore").decode()
    return re.sub(r"[^a-z0-9]+", "-", plain.lower())[:50].strip("-")


class Workloads:
    def __init__(
        self, document: Document, manifests: Manifests, pools: dict[PoolRef, PoolSpec], seed: int
    ) -> None:
        self._document = document
        self._manifests = manifests
        self._pools = pools
        self._refs = {ref.name: ref for ref in pools}
        self._seed = seed

    def pods(self) -> list[PlannedPod]:
        """In order of their start."""
        document, templates = self._document, self._manifests.templates
        pods = [
            _pod_from(template, template.metadata.name) for template in templates if _has_own_name(template)
        ]
        taken = {pod.name for pod in pods}

        def add(place: str, more: Iterator[PlannedPod]) -> None:
            for pod in more:
                # The number keeps names apart, whatever a trace calls its jobs.
                name = f"{pod.name}-{len(pods)}"
                while name in taken:
                    name += "x"
                pods.append(pod._replace(name=name))
                if len(pods) > MAX_PODS:
                    raise document.error(place, f"more than the limit of {MAX_PODS:,} Pods in all")

        for template in templates:
            self._manifests.note_unmodelled(template)
            self._note_endless_job(template)
            if not _has_own_name(template):
                pod = _pod_from(template, _stem(template))
                add("manifests", repeat(pod, min(template.pods, MAX_PODS + 1)))
        for index, entry in enumerate(document.scenario.workloads):
            place = f"workloads[{index}]"
            add(place, self._traced(place, entry) if entry.trace else self._described(place, entry))
        return sorted(pods, key=lambda pod: pod.start)

    def _note_endless_job(self, template: Template) -> None:
        if template.manifest.kind == "Job" and RUN_SECONDS not in template.seconds:
            self._manifests.note(
                template.manifest,
                f"the Job's Pods never end here; give them the annotation {RUN_SECONDS}, "
                "or a workload's `duration`",
            )

    def _note_shared_cards(self, template: Template, refs: list[PoolRef]) -> None:
        resources = (self._pools[ref].resource for ref in refs)
        if PLAIN_GPU in template.unserved() and any(
            resource.unit is Unit.MIG or resource.slices_per_unit > 1 for resource in resources
        ):
            self._manifests.note(
                template.manifest, f"each {PLAIN_GPU} becomes one unit of the pool, which is not a whole card"
            )

    def _unknown_pool(self, name: str) -> str:
        hint = f"the nearest is {nearest(name, self._refs)!r}" if self._refs else "it has no `pools`"
        return f"the scenario has no pool {quoted(name)}; {hint}"

    def _matching(self, place: str, pattern: str) -> list[PoolRef]:
        refs = self._refs
        if not pattern:
            raise self._document.error(
                place, "needs a `pool` (a name, or a pattern such as '*'), a `template` or a `trace`"
            )
        matching = [refs[pattern]] if pattern in refs else [refs[n] for n in refs if fnmatchcase(n, pattern)]
        if not matching:
            raise self._document.error(f"{place}.pool", self._unknown_pool(pattern))
        return matching

    def _described(self, place: str, entry: WorkloadEntry) -> Iterator[PlannedPod]:
        document = self._document
        if problem := namespace_problem(entry.namespace):
            raise document.error(f"{place}.namespace", problem)
        for key, length in (("interval", entry.interval), ("duration", entry.duration)):
            if not isinstance(length, int | float | None) and length.min > length.max:
                raise document.error(f"{place}.{key}.min", "is above `max`")
        if entry.template:
            firsts = self._from_template(place, entry)
        else:
            firsts = [
                PlannedPod(
                    0, "job", entry.namespace or ref.namespace or DEFAULT_NAMESPACE, ref, entry.units, None
                )
                for ref in self._matching(place, entry.pool)
            ]
        # Streams of their own, so that a change to one key or workload leaves the other draws as they were.
        gaps, lengths = (Random(f"{key}/{self._seed}/{place}") for key in ("interval", "duration"))
        starts = [entry.start] * len(firsts)
        for _ in range(entry.pods):
            for index, pod in enumerate(firsts):
                if starts[index] > MAX_SECONDS:
                    raise document.error(
                        f"{place}.interval",
                        f"the last Pod would start past the limit of {MAX_SECONDS // 86400} days",
                    )
                duration = pod.duration if entry.duration is None else draw(entry.duration, lengths)
                yield pod._replace(start=starts[index], duration=duration)
                starts[index] += draw(entry.interval, gaps)

    def _from_template(self, place: str, entry: WorkloadEntry) -> list[PlannedPod]:
        """One for each pool that the workload goes to."""
        document = self._document
        if document.has(f"{place}.units"):
            raise document.error(
                f"{place}.units", "cannot go with `template`, whose containers make the request"
            )
        template = self._read_template(f"{place}.template", entry.template)
        aimed = [(template, entry.namespace)]
        if entry.pool:
            refs = self._matching(place, entry.pool)
            self._note_shared_cards(template, refs)
            aimed = [(template.for_pool(ref.claim), entry.namespace or ref.namespace) for ref in refs]
        if not aimed[0][0].requests():
            raise document.error(
                f"{place}.template",
                f"{template.manifest}: requests no pool; give it a limit such as gpu.deckhouse.io/POOL: 1, "
                f"or one of {PLAIN_GPU} and this workload a `pool`",
            )
        self._manifests.note_unmodelled(aimed[0][0])
        if entry.duration is None:
            self._note_endless_job(template)
        pods = [_pod_from(each, _stem(template), namespace) for each, namespace in aimed]
        if entry.pool or entry.namespace or template.metadata.namespace or not pods[0].pool.namespace:
            return pods
        # A template that names no namespace is meant for wherever its GPUPool is.
        home = self._refs.get(pods[0].pool.name, pods[0].pool).namespace
        return [_pod_from(template, _stem(template), home)]

    def _read_template(self, place: str, name: str) -> Template:
        path = self._document.beside(name)
        try:
            found = []
            for manifest in manifests_in(path):
                if is_simulated(manifest) and manifest.kind in POD_KINDS:
                    found.append(manifest)
                else:
                    self._manifests.note(manifest, "not part of the template, which is the Pod alone")
            if len(found) != 1:
                raise ScenarioError(f"{path}: has {len(found)} of {', '.join(POD_KINDS)}; a template is one")
            template = read_template(found[0])
            if problem := namespace_problem(template.metadata.namespace):
                raise found[0].error("metadata.namespace", problem)
        except ScenarioError as error:
            raise self._document.error(place, str(error)) from None
        # The workload says how many there are.
        return template._replace(ignored=[field for field in template.ignored if field != "completions"])

    def _traced(self, place: str, entry: WorkloadEntry) -> Iterator[PlannedPod]:
        document = self._document
        for key in WorkloadEntry.__struct_encode_fields__:
            if key != "trace" and document.has(f"{place}.{key}"):
                raise document.error(f"{place}.{key}", "cannot go with `trace`, whose rows describe the Pods")
        path = document.beside(entry.trace)
        try:
            for job in read_trace(path):
                ref = self._refs.get(job.pool.lower())
                if ref is None:
                    raise ScenarioError(f"{path}:{job.line}: pool: {self._unknown_pool(job.pool)}")
                namespace = ref.namespace or DEFAULT_NAMESPACE
                yield PlannedPod(job.start, slug(job.name) or "job", namespace, ref, job.units, job.duration)
        except ScenarioError as error:
            raise document.error(f"{place}.trace", str(error)) from None


def _has_own_name(template: Template) -> bool:
    return template.manifest.kind == "Pod" and bool(template.metadata.name)


def _stem(template: Template) -> str:
    return slug(template.metadata.name or template.metadata.generate_name) or "job"


def _pod_from(template: Template, name: str, namespace: str = "") -> PlannedPod:
    namespace = namespace or template.metadata.namespace or DEFAULT_NAMESPACE
    # With more than one, admission denies it.
    claim, units = next(iter(template.requests().items()))
    duration = template.seconds.get(RUN_SECONDS)
    return PlannedPod(0, name, namespace, claim.seen_from(namespace), units, duration, template)
