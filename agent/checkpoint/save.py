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
from agent.checkpoint.criu import criu_session, find_program
from agent.checkpoint.directory import draft
from agent.checkpoint.engines.hostonly import HostOnly
from agent.checkpoint.engines.interface import Allocation, Engine, engine_names, open_engine
from agent.checkpoint.errors import CheckpointError, failing_as
from agent.checkpoint.manifest import DEVICE, HOST, Buffer, File, Machine, Manifest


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
        name, device, users = _find_engine(list(processes.tree(pid)), engine)
        with _sole_saver({pid, *users}), draft(destination) as result, criu_session(program) as session:
            session.keeper.defer(result.discard)
            version = session.start(device.plugin())
            outside = streams.survey(list(processes.tree(pid)))
            shell_job = outside.terminal or os.getsid(pid) != pid
            if name:
                session.keeper.defer(partial(_resume, name, users))
            usage = device.quiesce(users, timeout)
            buffers, files = _write_buffers(device, usage.allocations, result.path)
            published: list[Manifest] = []

            def publish() -> None:
                pids = list(processes.tree(pid))
                # CRIU would take the memory of a newcomer for the process's own.
                if buffers and (late := device.users([each for each in pids if each not in users])):
                    raise CheckpointError(f"process {late[0]} began to use a GPU during the save; try again")
                manifest = Manifest(
                    created=datetime.now(UTC),
                    machine=Machine.here(),
                    criu=version,
                    processes=tuple(processes.describe(each, uses_gpu=each in users) for each in pids),
                    shell_job=shell_job,
                    streams=outside.outputs,
                    terminal=outside.terminal,
                    engine=name,
                    engine_state=msgspec.Raw(usage.state),
                    gpus=tuple(usage.gpus),
                    buffers=buffers,
                    files=(*files, *_describe_images(result.path)),
                )
                result.publish(manifest)
                published.append(manifest)

            session.dump(
                pid,
                result.path / HOST,
                shell_job=shell_job,
                external=streams.external_sockets(outside),
                leave_running=leave_running,
                timeout=math.ceil(timeout),
                while_frozen=publish,
            )
    return published[0]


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
