"""The fields of a user's Pod, Job or Deployment that bear on a simulation."""

from typing import Annotated

import msgspec
from msgspec import Meta

from gpuplane.api.model import Model
from gpuplane.api.quantity import parse_quantity
from gpuplane.api.selectors import Requirement
from simulator.scenario.manifest_files import Metadata
from simulator.scenario.reader import Partial

REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"


def _quantity(text: str) -> str:
    if parse_quantity(text[:100]) < 0:
        raise ValueError("must not be negative")
    return text.strip()


_Quantities = dict[str, Annotated[str, Meta(extra={"parse": _quantity})]]
_Count = Annotated[int, Meta(ge=0)]


class Resources(Model, frozen=True):
    limits: _Quantities | None = None
    requests: _Quantities | None = None
    claims: tuple[Partial, ...] = ()


class Container(Partial, frozen=True):
    name: str
    image: str = ""
    resources: Resources = Resources()
    restart_policy: str = ""


class _Toleration(Partial, frozen=True):
    key: str = ""
    operator: str = ""
    value: str = ""
    effect: str = ""


class _Term(Partial, frozen=True):
    match_expressions: tuple[Requirement, ...] = ()
    match_fields: tuple[Partial, ...] = ()


class _Terms(Partial, frozen=True):
    node_selector_terms: tuple[_Term, ...]


class _NodeAffinity(Partial, frozen=True):
    required: _Terms | None = msgspec.field(default=None, name=REQUIRED)

    @property
    def terms(self) -> tuple[_Term, ...]:
        return self.required.node_selector_terms if self.required else ()

    def by_labels(self) -> "_NodeAffinity":
        """Without the names of real nodes. A term that had nothing else lets the Pod go anywhere."""
        if not self.required or any(term.match_fields and not term.match_expressions for term in self.terms):
            return _NodeAffinity()
        return _NodeAffinity(_Terms(tuple(_Term(term.match_expressions) for term in self.terms)))


class _PodAffinity(Partial, frozen=True):
    required: tuple[Partial, ...] = msgspec.field(default=(), name=REQUIRED)


class _Affinity(Partial, frozen=True):
    node_affinity: _NodeAffinity = _NodeAffinity()
    pod_affinity: _PodAffinity = _PodAffinity()
    pod_anti_affinity: _PodAffinity = _PodAffinity()


class _Spread(Partial, frozen=True):
    when_unsatisfiable: str = ""


class PodSpec(Partial, frozen=True):
    containers: tuple[Container, ...]
    init_containers: tuple[Container, ...] = ()
    node_selector: dict[str, str] | None = None
    tolerations: tuple[_Toleration, ...] = ()
    scheduler_name: str = ""
    affinity: _Affinity = _Affinity()
    topology_spread_constraints: tuple[_Spread, ...] = ()
    priority_class_name: str = ""
    scheduling_gates: tuple[Partial, ...] = ()
    resource_claims: tuple[Partial, ...] = ()


class _Condition(Partial, frozen=True):
    type: str = ""
    status: str = ""


class _Status(Partial, frozen=True):
    phase: str = ""
    conditions: tuple[_Condition, ...] = ()

    @property
    def finished(self) -> bool:
        ended = any(c.type in ("Complete", "Failed") and c.status == "True" for c in self.conditions)
        return ended or self.phase in ("Succeeded", "Failed")


class Pod(Partial, frozen=True):
    spec: PodSpec
    metadata: Metadata = msgspec.field(default_factory=Metadata)
    status: _Status = _Status()


class _OwnerSpec(Partial, frozen=True):
    template: Pod
    replicas: _Count | None = None
    parallelism: _Count = 1
    completions: _Count | None = None
    suspend: bool = False


class PodOwner(Partial, frozen=True):
    spec: _OwnerSpec
    metadata: Metadata = msgspec.field(default_factory=Metadata)
    status: _Status = _Status()
