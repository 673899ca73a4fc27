"""Standard conditions, and updates that leave them untouched when nothing changed."""

from typing import Annotated, NamedTuple

from gpuplane.api.model import Model, doc
from gpuplane.clock import Clock


class Condition(Model, frozen=True):
    type: Annotated[str, doc("The aspect that the condition describes.", maxLength=316)]
    status: Annotated[str, doc("Whether it holds.", enum=["True", "False", "Unknown"])]
    reason: Annotated[str, doc("The cause, as one word for programs.", maxLength=1024)]
    last_transition_time: Annotated[str, doc("When the status last changed.", format="date-time")]
    message: Annotated[str, doc("The cause and the remedy, for people.", maxLength=32768)] = ""
    observed_generation: Annotated[int, doc("The generation that this was worked out from.", minimum=0)] = 0


Conditions = Annotated[
    tuple[Condition, ...],
    doc(
        "What holds for this object now, and why.",
        **{"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["type"]},
    ),
]


class Finding(NamedTuple):
    """The content of a condition. `holds` is None when it is unknown."""

    holds: bool | None
    reason: str
    message: str = ""


_STATUS = {True: "True", False: "False", None: "Unknown"}


def find_condition(conditions: Conditions, type: str) -> Condition | None:
    for condition in conditions:
        if condition.type == type:
            return condition
    return None


def set_condition(
    conditions: Conditions, type: str, finding: Finding | None, generation: int, clock: Clock
) -> Conditions:
    """`conditions` with this one set, or removed if `finding` is None."""
    old = find_condition(conditions, type)
    if finding is None:
        return tuple(c for c in conditions if c is not old) if old else conditions
    status = _STATUS[finding.holds]
    since = old.last_transition_time if old and old.status == status else clock.timestamp()
    new = Condition(type, status, finding.reason, since, finding.message, generation)
    if old is None:
        return (*conditions, new)
    return conditions if new == old else tuple([new if c is old else c for c in conditions])
