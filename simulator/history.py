"""How a run went, as the page draws it. Unlike the report, this is no public format.

Times are seconds since the run began.
"""

import msgspec


class Curve(msgspec.Struct):
    """Zero at first; each value holds until the next time."""

    times: list[float]
    values: list[float]


class PoolHistory(msgspec.Struct):
    total: Curve
    # Units that running Pods hold.
    used: Curve
    # Pods that were submitted and have not started, of those that wait a second or more.
    queue: Curve


class FleetMap(msgspec.Struct, rename="camel"):
    """In columns, which are a fraction of the size of 100,000 objects."""

    # By node.
    nodes: list[str]
    models: list[str]
    gpus: list[int]
    # By slot.
    addresses: list[str]
    # By GPU, node after node. `state` and `pool` are places in `states` and `pools`.
    states: list[str]
    pools: list[str]
    state: list[int]
    pool: list[int]
    busy_percent: list[int]
    # Only of the GPUs that ever were faulted, by their place.
    faulted_seconds: dict[int, float]


class History(msgspec.Struct, rename="camel"):
    description: str
    # What of the user's manifests was left out, or may not mean what they think.
    notes: tuple[str, ...]
    phases: list[tuple[float, str]]
    # From the first Pod's submission until the run's work is over. None without Pods.
    workload: tuple[float, float] | None
    # Each a count of GPUs: discovered, assigned, faulted and busy.
    gpus: dict[str, Curve]
    queue: Curve
    pools: dict[str, PoolHistory]
    fleet: FleetMap
    # Rates per second, by component and then by `writes`, `relists` and `deliveries`.
    api: dict[str, dict[str, Curve]]
