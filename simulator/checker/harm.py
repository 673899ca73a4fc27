"""What a run's faults have done to the cluster. The checker excuses this much, and no more."""

from dataclasses import dataclass, field
from typing import NamedTuple


class Damage(NamedTuple):
    since: float
    # A MIG instance's profile and first slice, or None for the whole GPU.
    place: tuple[str, int] | None = None


@dataclass(slots=True)
class Harm:
    # How long the control plane may take to withdraw a GPU, while nothing hinders it.
    withdrawal_seconds: float
    # By a GPU's UUID: its faults that nobody has repaired, and when it was last taken from a pool.
    damage: dict[str, list[Damage]] = field(default_factory=dict)
    withdrawn: dict[str, float] = field(default_factory=dict)
    # Pods that a fault has ended, as namespace/name.
    killed: set[str] = field(default_factory=set)
    # Both since the last quiet moment: nodes whose offers were upset, and pools that gained or lost members.
    nodes: dict[str, None] = field(default_factory=dict)
    pools: set[str] = field(default_factory=set)
    # Faults that hinder the leader or the agents and have yet to pass, and when the last one did.
    hindrances: int = 0
    unhindered_since: float = 0
