"""How the fake GPU is reached: JSON messages on a Unix socket, each with at most one descriptor."""

import json
import os
import signal
import socket
from pathlib import Path
from typing import Any, Self

from agent.checkpoint.errors import CheckpointError

VARIABLE = "GPUPLANE_FAKE_GPU"
# Tells a process to ask what the GPU wants of it. Ignored by default, so a stray one does no harm.
DOORBELL = signal.SIGURG
_MESSAGE_BYTES = 2**18

Message = dict[str, Any]


class GpuError(CheckpointError):
    pass


class NoGpu(GpuError):
    pass


def socket_path() -> Path:
    return Path(os.environ.get(VARIABLE) or "/run/gpuplane/fake-gpu.sock").absolute()


def send(channel: socket.socket, message: Message, descriptor: int | None = None) -> None:
    socket.send_fds(channel, [json.dumps(message).encode()], [] if descriptor is None else [descriptor])


def receive(channel: socket.socket) -> Message | None:
    """None once the other side has closed. A descriptor comes as `fd`."""
    data, descriptors, _, _ = socket.recv_fds(channel, _MESSAGE_BYTES, 1)
    if not data:
        return None
    message: Message = json.loads(data)
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
        message["fd"] = descriptor
    return message


class Connection:
    def __init__(self, path: Path) -> None:
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        try:
            self._socket.connect(str(path))
        except OSError as error:
            self._socket.close()
            raise NoGpu(
                f"no fake GPU at {path} ({error.strerror or error}); "
                "`gpuplane checkpoint fake-gpu` starts one"
            ) from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._socket.close()

    def call(self, operation: str, **arguments: object) -> Message:
        try:
            send(self._socket, {"operation": operation, **arguments})
            answer = receive(self._socket)
        except ConnectionError:
            answer = None
        if answer is None:
            raise GpuError("the fake GPU has gone away")
        if "error" in answer:
            raise GpuError(answer["error"])
        return answer


def call(path: Path, operation: str, **arguments: object) -> Message:
    with Connection(path) as connection:
        return connection.call(operation, **arguments)
