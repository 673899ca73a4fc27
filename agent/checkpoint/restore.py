"""Brings a job back. If anything fails, nothing of it is left, and the checkpoint is as it was."""

import os
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import msgspec

from agent.checkpoint import compatibility, processes
from agent.checkpoint.coordinator import Coordinator
from agent.checkpoint.criu import Criu, criu_session, find_program
from agent.checkpoint.directory import Checkpoint, open_checkpoint
from agent.checkpoint.engines.interface import Restoration
from agent.checkpoint.errors import BadInput, failing_as
from agent.checkpoint.manifest import HOST, Manifest


class Restored(msgspec.Struct, frozen=True, rename="camel"):
    pid: int
    placement: dict[str, str]
    notes: list[str]
    seconds: float
    # All but the wait for the device half: the checks of CRIU's images, CRIU itself, and the resumption.
    host_seconds: float
    # Until the coordinator had filled and checked the last buffer.
    device_seconds: float
    # The coordinator's.
    peak_memory_bytes: int


def restore(
    source: Path,
    *,
    criu: Path | None = None,
    sequential: bool = False,
    gpus: Mapping[str, str] | None = None,
    log: Path | None = None,
) -> Restored:
    """`log` takes the job's output that led outside its tree; by default our standard error does."""
    started = time.monotonic()
    checkpoint = open_checkpoint(source)
    manifest = checkpoint.manifest
    program = find_program(criu)
    with failing_as("the restore failed"), _destination(log) as destination:
        processes.step_past_ids(manifest.processes)
        with criu_session(program) as session:
            placement, notes = compatibility.check(manifest, gpus)
            processes.require_free_ids(manifest.processes)
            engine = compatibility.engine_of(manifest)
            with engine.restoring(manifest, placement) as restoration:
                session.keeper.hold_job()
                inherited = _relay_output(manifest, session, destination)
                session.start(engine.plugin())
                host = _HostHalf(checkpoint, session, restoration, inherited)
                coordinator = Coordinator(checkpoint, restoration)
                coordinator.run(host.restore, session.abandon, sequential=sequential)
                restoration.resume(session.log())
                session.keeper.release_job(shell_job=manifest.shell_job)
    seconds = time.monotonic() - started
    return Restored(
        pid=host.root,
        placement=placement,
        notes=list(notes),
        seconds=seconds,
        host_seconds=seconds - coordinator.delay_seconds,
        device_seconds=coordinator.device_seconds,
        peak_memory_bytes=int(processes.status(os.getpid())["VmHWM"][0]) * 1024,
    )


def _relay_output(manifest: Manifest, criu: Criu, destination: int) -> dict[str, int]:
    if not (manifest.streams or manifest.terminal):
        return {}
    relay = criu.keeper.open_relay(destination, terminal=manifest.terminal, reserved=manifest.own_terminals)
    return dict.fromkeys(manifest.streams, relay)


class _HostHalf:
    def __init__(
        self, checkpoint: Checkpoint, criu: Criu, restoration: Restoration, inherited: Mapping[str, int]
    ) -> None:
        self._checkpoint, self._criu = checkpoint, criu
        self._restoration, self._inherited = restoration, inherited
        self.root = 0

    def restore(self, wait_for_the_rest: Callable[[], None]) -> None:
        self._criu.restore(
            self._checkpoint.path / HOST,
            shell_job=self._checkpoint.manifest.shell_job,
            inherited=self._inherited,
            barrier=partial(self._barrier, wait_for_the_rest),
        )

    def _barrier(self, wait_for_the_rest: Callable[[], None], root: int) -> None:
        wait_for_the_rest()
        self.root = root
        self._restoration.bind(_new_pids(self._checkpoint.manifest, root))
        # Past this point only the keeper can take the job back, so it must still be there.
        self._criu.keeper.hold_job()


def _new_pids(manifest: Manifest, root: int) -> dict[int, int]:
    now = {processes.inner_pid(pid): pid for pid in processes.tree(root)}
    return {process.pid: now[process.inner_pid] for process in manifest.processes if process.uses_gpu}


@contextmanager
def _destination(log: Path | None) -> Iterator[int]:
    try:
        descriptor = os.dup(2) if log is None else os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
    except OSError as error:
        raise BadInput(f"--log: {log}: {error.strerror}") from None
    try:
        yield descriptor
    finally:
        os.close(descriptor)
