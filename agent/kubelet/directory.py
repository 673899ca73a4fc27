"""Where the sockets are, below the kubelet's root directory."""

import os
import secrets
import socket
from contextlib import suppress
from pathlib import Path

# The longest path that grpcio binds.
LONGEST_SOCKET_PATH = 105
_OURS = "gpuplane-{}.sock"


class KubeletDirectory:
    def __init__(self, root: Path) -> None:
        """Raises `ValueError` if no socket could be bound there. The directory need not exist yet."""
        self.root = root.absolute()
        self.plugins = self.root / "device-plugins"
        self.registration = self.plugins / "kubelet.sock"
        self.pod_resources = self.root / "pod-resources" / "kubelet.sock"
        excess = len(bytes(self.new_endpoint())) - LONGEST_SOCKET_PATH
        if excess > 0:
            raise ValueError(
                f"{self.root} is too long: a socket's path has at most {LONGEST_SOCKET_PATH} bytes, which "
                f"leaves {len(bytes(self.root)) - excess} for it; mount or link it at a shorter path"
            )

    def new_endpoint(self) -> Path:
        """Never the same twice: a server unlinks its path as it stops, even if a successor has bound it."""
        return self.plugins / _OURS.format(secrets.token_hex(3))

    def require_writable(self) -> None:
        if not self.plugins.is_dir():
            raise FileNotFoundError(f"there is no directory {self.plugins}")
        if not os.access(self.plugins, os.W_OK | os.X_OK, effective_ids=True):
            raise PermissionError(f"{self.plugins} is not writable")

    def remove_stale_endpoints(self) -> None:
        """Those that a crashed agent left. One that answers belongs to an agent that still runs."""
        for path in self.plugins.glob(_OURS.format("*")):
            with suppress(OSError):
                try:
                    knock(path)
                except ConnectionRefusedError:
                    path.unlink()


def knock(path: Path) -> None:
    """Connect and hang up. Unlike gRPC's error, the `OSError` tells absent from dead from forbidden."""
    with socket.socket(socket.AF_UNIX) as client:
        client.setblocking(False)
        try:
            client.connect(bytes(path))
        except OSError as error:
            raise type(error)(f"{path}: {error.strerror or error}") from None
