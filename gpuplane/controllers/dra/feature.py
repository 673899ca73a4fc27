"""Whether this cluster can back an extended resource with DRA."""

from gpuplane.api import names
from gpuplane.api.conditions import Finding
from gpuplane.controllers.dra.device_class import DEVICE_CLASS
from gpuplane.controllers.support import ALL_WELL
from gpuplane.kube.client import Client
from gpuplane.kube.errors import ApiError, NotFound

# How often to ask again. Someone waits for the feature to arrive, and nobody for it to go.
AWAIT_FEATURE_SECONDS = 30.0
CONFIRM_FEATURE_SECONDS = 300.0

_REMEDY = "with the feature gate DRAExtendedResource on for its control plane and its kubelets"

NO_API = Finding(
    False,
    "DRAUnavailable",
    f"the cluster does not serve {DEVICE_CLASS.api_version}; it needs Kubernetes 1.34 or later, {_REMEDY}",
)
GATE_OFF = Finding(
    False,
    "DRAExtendedResourceDisabled",
    f"the API server drops a DeviceClass's extendedResourceName; run the cluster {_REMEDY}",
)

# No pool's class can have this name.
_PROBE = DEVICE_CLASS.manifest("gpuplane-probe", spec={"extendedResourceName": f"probe.{names.GROUP}/unit"})


def refusal(error: ApiError) -> Finding | None:
    """None for a failure that passes by itself."""
    if error.code not in (400, 403, 422):
        return None
    return Finding(
        False, "DeviceClassRefused", f"the controller may not write a DeviceClass: {error.message}"
    )


async def probe(client: Client) -> Finding:
    """No API tells of a gate, and a server that has it off drops the field in silence."""
    try:
        answer = await client.create(DEVICE_CLASS, _PROBE, dry_run=True)
    except NotFound:
        return NO_API
    except ApiError as error:
        if finding := refusal(error):
            return finding
        raise
    return ALL_WELL if answer.resource_name else GATE_OFF
