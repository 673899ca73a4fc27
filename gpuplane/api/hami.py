"""What the HAMi backend can divide. The controller and the agent both ask."""

from gpuplane.api.node_state import Problem
from gpuplane.api.pool import PoolResource, Unit


def layout_problem(resource: PoolResource) -> Problem | None:
    """HAMi itself loads no library into a MIG instance's container. A whole instance needs none."""
    if resource.unit is Unit.MIG and resource.slices_per_unit > 1:
        return Problem(
            "SlicedMigUnsupported",
            "HAMi-core divides whole cards, and not MIG instances; create the pool again with "
            "slicesPerUnit 1, with the unit Card, or with another backend",
        )
    return None
