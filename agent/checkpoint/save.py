"""Saves a job. It is ended only once its checkpoint is durable, and carries on if anything fails."""

import fcntl
import math
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

import msgspec

from agent.checkpoint import processes, streams
from agent.checkpoint.copying import Transfer, carry_out
from agent.checkpoint.criu import Criu, criu_session, find_program
from agent.checkpoint.directory import Draft, draft
from agent.checkpoint.engines.hostonly import HostOnly
from agent.checkpoint.engines.interface import Allocation, Engine, engine_names, open_engine
from agent.checkpoint.errors import CheckpointError, failing_as
from agent.checkpoint.manifest import DEVICE, HOST, Buffer, File, Machine, Manifest, Process


def save(
    pid: int,
    destination: Path,
    *,
    criu: Path | None = None,
    engine: str | None = None,
    leave_running: bool = False,
    timeout: float = 30,
) -> Manifest:
    """Without `engine`, it is the one whose GPUs the job uses. `timeout` is for the job to come to rest."""
    processes.require_job(pid)
    program = find_program(criu)
    with failing_as("the save failed"):
        job = _Job(pid, *_find_engine(list(processes.tree(pid)), engine))
    try:
        with (
            failing_as("the save failed"),
            _sole_saver({pid, *job.users}),
            draft(destination) as result,
            criu_session(program) as session,
        ):
            job.save(result, session, leave_running=leave_running, timeout=timeout)
    except CheckpointError as error:
        if job.published is None:
            raise
        raise CheckpointError(f"the checkpoint in {destination} is complete, but {error}") from None
    assert job.published is not None
    return job.published


class _Job:
    def __init__(self, pid: int, engine_name: str | None, engine: Engine, users: list[int]) -> None:
        self._pid, self._engine_name, self._engine = pid, engine_name, engine
        self.users = users
        self.published: Manifest | None = None

    def save(self, result: Draft, criu: Criu, *, leave_running: bool, timeout: float) -> None:
        criu.keeper.defer(result.discard)
        version = criu.start(self._engine.plugin())
        if self._engine_name:
            criu.keeper.defer(partial(_resume, self._engine_name, self.users))
        usage = self._engine.quiesce(self.users, timeout)
        buffers, files = _write_buffers(self._engine, usage.allocations, result.path)
        outside = streams.survey(list(processes.tree(self._pid)))
        shell_job = outside.terminal or os.getsid(self._pid) != self._pid

        def publish() -> None:
            manifest = Manifest(
                created=datetime.now(UTC),
                machine=Machine.here(),
                criu=version,
                processes=self._processes(lends_memory=bool(buffers)),
                shell_job=shell_job,
                streams=outside.outputs,
                terminal=outside.terminal,
                own_terminals=outside.own_terminals,
                engine=self._engine_name,
                engine_state=msgspec.Raw(usage.state),
                gpus=tuple(usage.gpus),
                buffers=buffers,
                files=(*files, *_describe_images(result.path)),
            )
            result.publish(manifest)
            self.published = manifest

        criu.dump(
            self._pid,
            result.path / HOST,
            shell_job=shell_job,
            external=streams.external_sockets(outside),
            leave_running=leave_running,
            timeout=math.ceil(timeout),
            while_frozen=publish,
        )

    def _processes(self, *, lends_memory: bool) -> tuple[Process, ...]:
        """The frozen tree."""
        pids = list(processes.tree(self._pid))
        # CRIU refuses a driver's device files, but would take lent memory for the process's own.
        if lends_memory and (late := self._engine.users([pid for pid in pids if pid not in self.users])):
            raise CheckpointError(f"process {late[0]} began to use a GPU during the save; try again")
        return tuple(processes.describe(pid, uses_gpu=pid in self.users) for pid in pids)


def _find_engine(pids: Sequence[int], wanted: str | None) -> tuple[str | None, Engine, list[int]]:
    engines = {name: open_engine(name) for name in ([wanted] if wanted is not None else engine_names())}
    used = {name: users for name, engine in engines.items() if (users := engine.users(pids))}
    if len(used) > 1:
        raise CheckpointError(
            f"the job seems to use the engines {' and '.join(used)}; name one with --engine"
        )
    for name, users in used.items():
        return name, engines[name], users
    if wanted is not None:
        raise CheckpointError(f"no process in the tree of {pids[0]} uses a GPU of the engine {wanted!r}")
    return None, HostOnly(), []


def _resume(engine: str, users: Sequence[int]) -> None:
    open_engine(engine).resume(users)


@contextmanager
def _sole_saver(pids: set[int]) -> Iterator[None]:
    """A second save would end by resuming the GPUs under the first. The keeper shares these locks."""
    with ExitStack() as stack:
        for pid in sorted(pids):
            # A file that goes with the process, and that only its owner can open.
            file = stack.enter_context(Path(f"/proc/{pid}/environ").open("rb"))
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise CheckpointError(f"another save of process {pid} is under way") from None
        yield


def _write_buffers(
    engine: Engine, allocations: Sequence[Allocation], folder: Path
) -> tuple[tuple[Buffer, ...], list[File]]:
    names = {each: f"{DEVICE}/{each.pid}-{each.handle}" for each in allocations}
    checksums: dict[str, str] = {}
    carry_out(
        Transfer(
            f"write {folder / name}",
            each.size,
            partial(engine.open_allocation, each),
            partial(_create, folder / name, each.size),
            partial(checksums.__setitem__, name),
        )
        for each, name in names.items()
    )
    buffers = tuple(Buffer(each.pid, each.gpu, each.handle, each.size, name) for each, name in names.items())
    return buffers, [File(buffer.file, buffer.size, checksums[buffer.file]) for buffer in buffers]


def _create(path: Path, size: int) -> int:
    path.touch(0o600, exist_ok=False)
    os.truncate(path, size)
    return os.open(path, os.O_WRONLY)


def _describe_images(folder: Path) -> list[File]:
    sizes = {f"{HOST}/{path.name}": path.stat().st_size for path in sorted((folder / HOST).iterdir())}
    checksums: dict[str, str] = {}
    carry_out(
        Transfer(
            f"read {folder / name}",
            size,
            partial(os.open, folder / name, os.O_RDONLY),
            None,
            partial(checksums.__setitem__, name),
        )
        for name, size in sizes.items()
    )
    return [File(name, size, checksums[name]) for name, size in sizes.items()]
