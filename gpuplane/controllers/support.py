"""Whether the cluster can serve a pool's backend, as that backend's own controllers have found."""

from collections.abc import Callable

from gpuplane.api import hami
from gpuplane.api.conditions import Finding
from gpuplane.api.pool import Backend, Pool

ALL_WELL = Finding(True, "Supported")

# None: it does not know yet, and the pool's condition stays as it is.
Judge = Callable[[Pool], Finding | None]


def _judge_hami(pool: Pool) -> Finding:
    problem = hami.layout_problem(pool.spec.resource)
    return Finding(False, problem.reason, problem.message) if problem else ALL_WELL


class Support:
    """A backend with no judge needs nothing of the cluster."""

    def __init__(self) -> None:
        self.judges: dict[Backend, Judge] = {Backend.HAMI: _judge_hami}
        # A judge calls it with the name of each pool of which it has changed its mind.
        self.on_change: Callable[[str], None] = lambda _: None

    def finding(self, pool: Pool) -> Finding | None:
        judge = self.judges.get(pool.spec.backend)
        return judge(pool) if judge else ALL_WELL
