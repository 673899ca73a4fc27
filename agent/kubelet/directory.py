"""Where the kubelet's sockets and files are."""

import os
import secrets
import socket
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from agent.hardware.host import resolve_below

# The longest path that grpcio binds.
LONGEST_SOCKET_PATH = 105
# On the node. The kubelet makes a folder here for each Pod, before it starts any container.
POD_LOGS = Path("/var/log/pods")
_OURS = "gpuplane-{}.sock"


class KubeletDirectory:
    def __init__(self, root: Path, *, host_root: Path = Path("/")) -> None:
        """Raises `ValueError` if no socket could be bound there. The directory need not exist yet."""
        self.root = root.absolute()
        self.plugins = self.root / "device-plugins"
        self.registration = self.plugins / "kubelet.sock"
        self.checkpoint = self.plugins / "kubelet_internal_checkpoint"
        # In a folder, as a kubelet that starts may delete the files beside its checkpoint.
        self.ledger = self.plugins / "gpuplane" / "holders.json"
        self.claims = self.plugins / "gpuplane" / "claims.json"
        # The kubelet dials each socket that appears here.
        self.registry = self.root / "plugins_registry"
        self.host_root = host_root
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

    def new_registry_socket(self) -> Path:
        """Like `new_endpoint`, and no longer than that."""
        return self.registry / _OURS.format(secrets.token_hex(2))

    def pod_names(self, uids: Collection[str]) -> dict[str, str]:
        """Blocks. The folders are named `<namespace>_<name>_<UID>`, and no name has an underscore."""
        try:
            folders = [path.name.split("_") for path in resolve_below(self.host_root, POD_LOGS).iterdir()]
        except OSError:
            return {}
        known = {parts[2]: f"{parts[0]}/{parts[1]}" for parts in folders if len(parts) == 3}
        return {uid: known[uid] for uid in uids if uid in known}

    def has_plugins(self) -> bool:
        return any(path != self.registration and path.is_socket() for path in self.plugins.iterdir())

    def require_writable(self, folder: Path | None = None) -> None:
        """That of the device plugins, unless another is given."""
        folder = folder or self.plugins
        if not folder.is_dir():
            raise FileNotFoundError(f"there is no directory {folder}")
        if not os.access(folder, os.W_OK | os.X_OK, effective_ids=True):
            raise PermissionError(f"{folder} is not writable")

    def remove_stale_endpoints(self, folder: Path | None = None) -> None:
        """Those that a crashed agent left. One that answers belongs to an agent that still runs."""
        for path in (folder or self.plugins).glob(_OURS.format("*")):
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
