"""Whether a GPU suits a pool, and how much it adds. Shared by admission and the controllers."""

from collections.abc import Iterator

from gpuplane.api import names
from gpuplane.api.device import Device, Hardware, MigSupport, assignments, is_ignored
from gpuplane.api.node_state import Problem
from gpuplane.api.pool import DeviceRules, Pool, PoolResource, Unit


def units_of(mig: MigSupport, resource: PoolResource) -> int:
    """What one GPU adds to its pool's total. Health plays no part."""
    instances = mig.instances(resource.mig_profile) if resource.unit is Unit.MIG else 1
    return instances * resource.slices_per_unit


def marker_problem(device: Device) -> Problem | None:
    """Why this device's own labels and annotations keep it out of any pool."""
    if len(assignments(device.metadata)) > 1:
        return Problem(
            "ConflictingAnnotations",
            f"it has both {names.ASSIGNMENT} and {names.CLUSTER_ASSIGNMENT}, and a GPU joins one pool; "
            "remove one of them",
        )
    if is_ignored(device.metadata):
        return Problem("Ignored", f"it has the label {names.IGNORE_LABEL}=true; remove the label to pool it")
    return None


def hardware_problem(hardware: Hardware, inventory_id: str, pool: Pool) -> Problem | None:
    """Why this GPU cannot serve this pool."""
    if selector := pool.spec.device_selector:
        for side, rules, wanted in (
            ("include", selector.include, True),
            ("exclude", selector.exclude, False),
        ):
            for field, matched in _listed_fields(rules, hardware, inventory_id):
                if matched != wanted:
                    return Problem(
                        "DeviceSelectorMismatch",
                        f"spec.deviceSelector.{side}.{field} of {pool.ref} rules out this "
                        f"{hardware.product}; choose another GPU or change the selector",
                    )
    if not units_of(hardware.mig, pool.spec.resource):
        has = ", ".join(hardware.mig.profiles_supported) or "no MIG"
        return Problem(
            "ProfileNotSupported",
            f"{pool.ref} needs the MIG profile {pool.spec.resource.mig_profile}, and this "
            f"{hardware.product} has {has}; choose another GPU or pool",
        )
    return None


def _listed_fields(rules: DeviceRules, hardware: Hardware, inventory_id: str) -> Iterator[tuple[str, bool]]:
    if rules.inventory_ids:
        yield "inventoryIDs", inventory_id in rules.inventory_ids
    if rules.products:
        yield "products", hardware.product in rules.products
    if rules.pci_vendors:
        yield "pciVendors", hardware.pci.vendor in map(str.lower, rules.pci_vendors)
    if rules.pci_devices:
        yield "pciDevices", hardware.pci.device in map(str.lower, rules.pci_devices)
    if rules.mig_capable is not None:
        yield "migCapable", hardware.mig.capable == rules.mig_capable
    if rules.mig_profiles:
        yield "migProfiles", any(p in hardware.mig.profiles_supported for p in rules.mig_profiles)
