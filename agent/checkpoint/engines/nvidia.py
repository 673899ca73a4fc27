"""NVIDIA's GPUs. The driver moves device memory into the process's own, where CRIU finds it.

So the coordinator has nothing to copy. The way back is the work of a thread in the process, and can start
only once CRIU has let the job go. Until then the job's CUDA calls wait.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated

import msgspec
import psutil

from agent.checkpoint import processes
from agent.checkpoint.engines import cuda
from agent.checkpoint.engines.cuda import State
from agent.checkpoint.engines.interface import Usage
from agent.checkpoint.engines.nvidia_cards import Card, Cards, survey
from agent.checkpoint.engines.unbuffered import Unbuffered, saved_state
from agent.checkpoint.errors import CheckpointError, Incompatible
from agent.checkpoint.manifest import Gpu, Manifest

FIRST_DRIVER = 570
FIRST_DRIVER_TO_MOVE = 580

_Uuid = Annotated[str, msgspec.Meta(pattern=r"\AGPU-[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}\Z")]


class _Saved(msgspec.Struct, rename="camel"):
    driver: str
    # Those that the driver checkpointed.
    pids: list[int]
    # Every GPU of the machine, since the driver wants a new place for each.
    models: dict[_Uuid, str]
    used_bytes: dict[_Uuid, int]


class NvidiaEngine(Unbuffered):
    def users(self, pids: Sequence[int]) -> list[int]:
        # The driver is not asked yet: it would not work in a process forked afterwards.
        users = [pid for pid in pids if _has_loaded_cuda(pid)]
        for pid in users:
            if processes.status(pid)["State"][0] == "T":
                raise CheckpointError(
                    f"process {pid} is stopped and cannot answer the driver; send it SIGCONT"
                )
        return users

    def plugin(self) -> None:
        """CRIU's CUDA plugin would make the same calls again, but cannot move a job."""

    def quiesce(self, pids: Sequence[int], timeout: float) -> Usage:
        cards = survey()
        if cards.driver_branch < FIRST_DRIVER:
            raise CheckpointError(
                f"a checkpoint needs NVIDIA's driver {FIRST_DRIVER} or later, and this is {cards.driver}"
            )
        pids = [pid for pid in pids if _runs_cuda(pid)]
        used = _used_bytes(cards, pids)
        if (needed := sum(used.values())) > (available := psutil.virtual_memory().available):
            raise CheckpointError(
                f"the driver moves the job's {needed >> 20:,} MiB of device memory into host memory, "
                f"of which only {available >> 20:,} MiB are available"
            )
        # All first, so that none loses its GPU while another's work still depends on it.
        for pid in pids:
            cuda.lock(pid, timeout)
        for pid in pids:
            cuda.checkpoint(pid)
        models = {uuid: card.gpu.model for uuid, card in cards.by_id.items()}
        state = msgspec.json.encode(_Saved(cards.driver, pids, models, used))
        return Usage([cards.by_id[uuid].gpu for uuid in used], state=state)

    def resume(self, pids: Sequence[int]) -> None:
        # What the driver says of a process that has ended is not documented.
        pids = [pid for pid in pids if _has_loaded_cuda(pid)]
        problems = []
        # One process's failure must not leave the others suspended.
        for step in _bring_back, _let_run:
            for pid in pids:
                try:
                    step(pid)
                except CheckpointError as error:
                    problems.append(str(error))
        if problems:
            raise CheckpointError("; ".join(dict.fromkeys(problems)))

    def gpus(self) -> list[Gpu]:
        return [card.gpu for card in survey().by_id.values() if not card.mig]

    def check(self, manifest: Manifest, placement: Mapping[str, str]) -> Sequence[str]:
        _moves(saved_state(manifest, _Saved), placement)
        return ["NVIDIA's driver fills device memory after CRIU has finished, not in parallel"]

    @contextmanager
    def restoring(self, manifest: Manifest, placement: Mapping[str, str]) -> Iterator["_Restoration"]:
        saved = saved_state(manifest, _Saved)
        moves = _moves(saved, placement)
        cuda.initialise()
        yield _Restoration(saved.pids, moves, set(placement.values()))


class _Restoration(Unbuffered):
    def __init__(self, pids: list[int], moves: Mapping[str, str], targets: set[str]) -> None:
        self._pids = pids
        self._moves = moves
        self._targets = targets

    def bind(self, pids: Mapping[int, int]) -> None:
        self._pids = [pids[pid] for pid in self._pids]

    def resume(self, log: str) -> None:
        for pid in self._pids:
            cuda.restore(pid, self._moves)
        if self._moves:
            # Some drivers accept a move and do not make it, and the old GPU may be about to be reset.
            for uuid, card in survey().by_id.items():
                if uuid not in self._targets and card.users.keys() & self._pids:
                    raise CheckpointError(
                        f"the driver put the job on {uuid}, which is not where it was to go"
                    )
        for pid in self._pids:
            cuda.unlock(pid)


def _has_loaded_cuda(pid: int) -> bool:
    with suppress(*processes.GONE):
        return b"/libcuda.so" in Path(f"/proc/{pid}/maps").read_bytes()
    return False


def _runs_cuda(pid: int) -> bool:
    state = cuda.state(pid)
    if state not in (None, State.RUNNING):
        raise CheckpointError(f"CUDA in process {pid} was left {state} by another program")
    return state is not None


def _used_bytes(cards: Cards, pids: Sequence[int]) -> dict[str, int]:
    def held(card: Card) -> list[int]:
        return [card.users[pid] for pid in pids if pid in card.users]

    used = {uuid: sum(held(card)) for uuid, card in cards.by_id.items() if held(card)}
    if not cards.by_id:
        raise CheckpointError("NVML can describe none of this machine's GPUs")
    if pids and not used:
        # As in a container, where NVML knows the processes by other ids. Any GPU may then be the job's.
        whole = [uuid for uuid, card in cards.by_id.items() if not card.mig]
        used = dict.fromkeys(whole or cards.by_id, 0)
    for uuid in used:
        if cards.by_id[uuid].mig:
            raise CheckpointError(f"{uuid} is in MIG mode, where the driver cannot checkpoint")
    return used


def _bring_back(pid: int) -> None:
    if cuda.state(pid) == State.CHECKPOINTED:
        cuda.initialise()
        cuda.restore(pid, {})


def _let_run(pid: int) -> None:
    state = cuda.state(pid)
    if state == State.LOCKED:
        cuda.unlock(pid)
    elif state not in (None, State.RUNNING):
        raise CheckpointError(f"the driver has left CUDA in process {pid} {state}")


def _moves(saved: _Saved, placement: Mapping[str, str]) -> dict[str, str]:
    """A place for every GPU of the old machine, or nothing if each keeps its own. Raises `Incompatible`."""
    cards = survey()
    if cards.driver != saved.driver:
        raise Incompatible(
            f"the job has the libraries of NVIDIA's driver {saved.driver} in its memory, "
            f"and this machine runs {cards.driver}"
        )
    for old, new in placement.items():
        if (needed := saved.used_bytes.get(old, 0)) > (free := cards.by_id[new].free_bytes):
            raise Incompatible(
                f"the job needs {needed >> 20:,} MiB on {new}, which has {free >> 20:,} MiB free; "
                "name another GPU with --gpu"
            )
    moves = dict(placement)
    spare = {uuid: card.gpu.model for uuid, card in cards.by_id.items() if uuid not in placement.values()}
    # Those that can stay choose first.
    for old in sorted((uuid for uuid in saved.models if uuid not in placement), key=lambda u: u not in spare):
        alike = [uuid for uuid, model in spare.items() if model == saved.models[old]]
        if not alike:
            raise Incompatible(
                "NVIDIA's driver needs a GPU of the same model for each one of the old machine, used or not, "
                f"and none is left for {old} ({saved.models[old]})"
            )
        moves[old] = old if old in alike else alike[0]
        del spare[moves[old]]
    if all(old == new for old, new in moves.items()):
        return {}
    if cards.driver_branch < FIRST_DRIVER_TO_MOVE:
        raise Incompatible(
            f"a move to another GPU needs NVIDIA's driver {FIRST_DRIVER_TO_MOVE} or later, "
            f"and this is {cards.driver}"
        )
    return moves
