"""A Pod as admission sees it. A field that is None is absent, which decides how it is patched."""

from typing import Any

import msgspec

from gpuplane.api.core import PodSpec, Toleration
from gpuplane.api.model import Model


class NewPodMeta(Model, frozen=True):
    name: str = ""
    generate_name: str = ""
    labels: dict[str, str] | None = None


class NewPodSpec(PodSpec, frozen=True):
    scheduler_name: str = ""
    tolerations: tuple[Toleration, ...] | None = None
    topology_spread_constraints: tuple[dict[str, Any], ...] | None = None
    affinity: dict[str, Any] | None = None


class NewPod(Model, frozen=True):
    metadata: NewPodMeta = msgspec.field(default_factory=NewPodMeta)
    spec: NewPodSpec = msgspec.field(default_factory=NewPodSpec)
