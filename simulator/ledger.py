"""Counts the writes that reach the API server. A refused write counts too: it costs the server as much."""

import asyncio
from collections import Counter
from collections.abc import Callable

from fakes.apiserver.admission import User
from gpuplane.admission.manifests import AGENT_USER
from gpuplane.api import names
from gpuplane.kube.transport import Request

CONTROLLER_USER = f"system:serviceaccount:{names.SYSTEM_NAMESPACE}:gpuplane-controller"


class WriteLedger:
    def __init__(self) -> None:
        # By anyone, Lease renewals aside.
        self.total = 0
        self.last_at = 0.0
        # By the controllers and agents alone.
        self.by_resource: Counter[str] = Counter()
        self.by_device: Counter[str] = Counter()
        # Told the resource of each write.
        self.on_write: Callable[[str], None] | None = None

    def record(self, user: User, request: Request) -> None:
        if "dryRun" in request.query:  # A question, such as the controller's about DRA.
            return
        resource = request.kind.plural
        if self.on_write:
            self.on_write(resource)
        if resource != "leases":
            self.total += 1
            self.last_at = asyncio.get_running_loop().time()
        if user.name in (CONTROLLER_USER, AGENT_USER):
            self.by_resource[resource] += 1
            if resource == "gpudevices":
                self.by_device[request.name] += 1

    def other_than(self, *resources: str) -> int:
        """The control plane's writes to all other resources."""
        return sum(count for resource, count in self.by_resource.items() if resource not in resources)
