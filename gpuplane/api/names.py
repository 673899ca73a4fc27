"""Every label, annotation and derived name that users see."""

import hashlib
import re
from functools import lru_cache

GROUP = "gpu.deckhouse.io"
VERSION = "v1alpha1"

NAMESPACED_PREFIX = f"{GROUP}/"
CLUSTER_PREFIX = f"cluster.{GROUP}/"

ENABLED_LABEL = f"{GROUP}/enabled"
PRESENT_LABEL = f"{GROUP}/present"
IGNORE_LABEL = f"{GROUP}/ignore"
NODE_LABEL = f"{GROUP}/node"
PRODUCT_LABEL = f"{GROUP}/product"
POOL_LABEL = "gpu-control-plane.deckhouse.io/pool"
POOL_SCOPE_LABEL = "gpu-control-plane.deckhouse.io/pool-scope"

ASSIGNMENT = f"{NAMESPACED_PREFIX}assignment"
CLUSTER_ASSIGNMENT = f"{CLUSTER_PREFIX}assignment"
CORDONED = f"{GROUP}/cordoned"
RECHECK = f"{GROUP}/recheck"
RELEASE_DRIVER = f"{GROUP}/release-driver-until"
AUTO_ASSIGN = f"{GROUP}/auto-assign"
RELEASED = f"{GROUP}/released"
POD_ENDED = f"{GROUP}/pod-ended"
OWNED_TAINTS = f"{GROUP}/owned-taints"

SYSTEM_NAMESPACE = "gpuplane-system"
LEASE_NAME = "gpuplane-controller"
# NVIDIA's own DaemonSets tolerate this key, so the driver and toolkit keep running on a tainted node.
DEFAULT_TAINT_KEY = "nvidia.com/gpu"

MAX_LABEL_VALUE = 63
MAX_OBJECT_NAME = 253


def shorten(name: str, limit: int) -> str:
    """`name` if it fits, else its start and a hash of the whole."""
    if len(name) <= limit:
        return name
    digest = hashlib.sha256(name.encode()).hexdigest()[:12]
    return f"{name[: limit - len(digest) - 1].rstrip('.-_')}-{digest}"


def node_label_value(node: str) -> str:
    return shorten(node, MAX_LABEL_VALUE)


@lru_cache(maxsize=64)
def product_label_value(product: str) -> str:
    return shorten(re.sub(r"[^A-Za-z0-9._]+", "-", product).strip("-._"), MAX_LABEL_VALUE)


def device_name(node: str, pci_address: str) -> str:
    slot = pci_address.replace(":", "-").replace(".", "-")
    return f"{shorten(node, MAX_OBJECT_NAME - len(slot) - 1)}-{slot}"


def inventory_id(node: str, pci_address: str) -> str:
    return f"{node}-{pci_address}"
