"""The webhook configurations and policies in manifests.yaml, and the names that they rely on."""

from importlib.resources import files
from typing import Any

import yaml

from gpuplane.api import names

WEBHOOK_SERVICE = "gpuplane-webhook"
WEBHOOK_CONFIGURATION = "gpuplane"
AGENT_USER = f"system:serviceaccount:{names.SYSTEM_NAMESPACE}:gpuplane-agent"
SCHEDULER_USER = "system:kube-scheduler"
NODE_NAME_CLAIM = "authentication.kubernetes.io/node-name"


def admission_manifests() -> list[dict[str, Any]]:
    text = files(__package__).joinpath("manifests.yaml").read_text(encoding="utf-8")
    return list(yaml.safe_load(text)["items"])
