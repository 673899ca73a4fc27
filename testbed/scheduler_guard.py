"""Keeps a race in kube-scheduler 1.34 out of the tests. docs/dra.md says what it does to a Pod."""

import json

from gpuplane.admission.manifests import SCHEDULER_USER
from simulator.live.control_plane import ControlPlane

_NAME = "keep-reserved-claims"


def keep_reserved_claims(plane: ControlPlane) -> None:
    """Not for a real cluster: there a binding may fail, and the scheduler must then delete the claim."""
    rule = {
        "apiGroups": ["resource.k8s.io"],
        "apiVersions": ["v1"],
        "resources": ["resourceclaims"],
        # It removes the finalizer first.
        "operations": ["UPDATE", "DELETE"],
    }
    policy = {
        "matchConstraints": {"resourceRules": [rule]},
        "matchConditions": [
            {"name": "by-the-scheduler", "expression": f"request.userInfo.username == '{SCHEDULER_USER}'"}
        ],
        "validations": [{"expression": "!has(oldObject.status) || !has(oldObject.status.reservedFor)"}],
    }
    binding = {"policyName": _NAME, "validationActions": ["Deny"]}
    items = [
        {
            "apiVersion": "admissionregistration.k8s.io/v1",
            "kind": f"ValidatingAdmissionPolicy{part}",
            "metadata": {"name": _NAME},
            "spec": spec,
        }
        for part, spec in (("", policy), ("Binding", binding))
    ]
    plane.run(
        "kubectl", "apply", "-f-", stdin=json.dumps({"apiVersion": "v1", "kind": "List", "items": items})
    )
