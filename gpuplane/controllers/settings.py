"""What an administrator can set on the controllers."""

from enum import StrEnum
from typing import Annotated

from msgspec import Meta

from gpuplane.api import names
from gpuplane.api.model import Model
from gpuplane.api.selectors import LABEL_KEY, LabelSelector
from gpuplane.kube.leader import LEASE_SECONDS


class ApprovalMode(StrEnum):
    MANUAL = "Manual"
    AUTOMATIC = "Automatic"
    SELECTOR = "Selector"


class DeviceApproval(Model, frozen=True):
    mode: ApprovalMode = ApprovalMode.MANUAL
    # With Selector: the GPUs, or nodes, that are approved. An empty one approves none.
    selector: LabelSelector | None = None
    # GPUPools elsewhere never take a GPU by themselves, or any tenant could claim the fleet.
    namespaces: tuple[str, ...] = ()


class ControllerSettings(Model, frozen=True):
    device_approval: DeviceApproval = DeviceApproval()
    taint_key: Annotated[str, Meta(pattern=f"^{LABEL_KEY}$", max_length=253)] = names.DEFAULT_TAINT_KEY
    # Workers of each controller: enough to use the whole rate limit at 40 ms a write.
    concurrency: Annotated[int, Meta(ge=1, le=1024)] = 8
    # About what a two-core API server can store.
    qps: Annotated[float, Meta(ge=1, le=1e6)] = 200
    burst: Annotated[int, Meta(ge=1)] = 400
    lease_seconds: Annotated[int, Meta(ge=1, le=86400)] = LEASE_SECONDS
