"""What the documented rules give for a pool. It shares no code with the handlers that it checks."""

from gpuplane.api import names
from simulator.loadtest.cases import Expected, Json
from simulator.loadtest.cluster import PoolFacts


def mutation(pod: Json, pool: PoolFacts, taint_key: str) -> Expected:
    """For a Pod from `objects.pod`, which tolerates none of a pool's taints and has no soft affinity."""
    spec, scheduling = pod["spec"], pool.spec.get("scheduling", {})
    marks = {
        names.POOL_LABEL: pool.name,
        names.POOL_SCOPE_LABEL: "namespaced" if pool.namespace else "cluster",
    }
    tolerations = [*spec["tolerations"], {"key": taint_key, "operator": "Exists", "effect": "NoSchedule"}]
    if not pool.namespace and scheduling.get("taintsEnabled", True):
        for taint in scheduling.get("taints", ()):
            toleration = {"operator": "Equal", "value": "", "effect": "NoSchedule", **taint}
            if toleration not in tolerations:
                tolerations.append(toleration)
    changed: Json = {"tolerations": tolerations}
    if scheduling.get("schedulerName") and spec["schedulerName"] == "default-scheduler":
        changed["schedulerName"] = scheduling["schedulerName"]
    peers = {"labelSelector": {"matchLabels": marks}}
    if scheduling.get("strategy") == "Spread":
        key = scheduling.get("topologyKey") or "topology.kubernetes.io/zone"
        own = spec.get("topologySpreadConstraints", [])
        if key not in [constraint["topologyKey"] for constraint in own]:
            soft = {"maxSkew": 1, "topologyKey": key, "whenUnsatisfiable": "ScheduleAnyway", **peers}
            changed["topologySpreadConstraints"] = [*own, soft]
    if scheduling.get("strategy") == "BinPack":
        term = {**peers, "topologyKey": scheduling.get("topologyKey") or "kubernetes.io/hostname"}
        across: Json = {} if pool.namespace else {"namespaceSelector": {}}
        preferred = [{"weight": 100, "podAffinityTerm": term | across}]
        changed["affinity"] = {
            "podAffinity": spec.get("affinity", {}).get("podAffinity", {})
            | {"preferredDuringSchedulingIgnoredDuringExecution": preferred}
        }
    return Expected(labels=pod["metadata"]["labels"] | marks, spec=changed)


def excluded_by_selector(device: Json, pool: PoolFacts) -> bool:
    hardware = device["status"]["hardware"]
    has = {
        "inventoryIDs": [device["status"]["inventoryID"]],
        "products": [hardware["product"]],
        "pciVendors": [hardware["pci"]["vendor"]],
        "pciDevices": [hardware["pci"]["device"]],
        "migCapable": [hardware["mig"]["capable"]],
        "migProfiles": hardware["mig"]["profilesSupported"],
    }

    def matches(side: str) -> list[bool]:
        found = []
        for field, listed in pool.spec.get("deviceSelector", {}).get(side, {}).items():
            values = [listed] if field == "migCapable" else listed
            if field.startswith("pci"):
                values = [value.lower() for value in values]
            if values:
                found.append(any(value in has[field] for value in values))
        return found

    return not all(matches("include")) or any(matches("exclude"))


def lacks_profile(device: Json, pool: PoolFacts) -> bool:
    resource, mig = pool.spec["resource"], device["status"]["hardware"]["mig"]
    return resource["unit"] == "MIG" and resource["migProfile"] not in mig["profilesSupported"]
