"""The folder of `sim up`. Nothing in it that is not ours is ever replaced."""

import fcntl
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import yaml

from simulator.live.control_plane import write_private

_MARK = ".gpuplane-sim"
_TOOLS = ("kubectl", "helm")


class BadFolder(Exception):
    pass


class Workspace:
    def __init__(self, root: Path) -> None:
        self.kubeconfig = root / "kubeconfig"
        # Logs, keys and etcd's data. It is emptied at each start.
        self.cluster = root / "cluster"
        self.tools = self.cluster / "bin"

    def publish(self, kubeconfig: Path, binaries: Path) -> None:
        self.tools.mkdir()
        for tool in _TOOLS:
            (self.tools / tool).symlink_to(binaries / tool)
        write_private(self.kubeconfig, kubeconfig.read_bytes())

    def _holds_only_ours(self) -> bool:
        """kubectl rewrites the file as YAML, and other tools merge real credentials into $KUBECONFIG."""
        try:
            config = yaml.safe_load(self.kubeconfig.read_bytes())
            named = [[entry["name"] for entry in config[key]] for key in ("clusters", "users")]
        except (OSError, yaml.YAMLError, TypeError, KeyError):
            return False
        return named == [["gpuplane-sim"], ["admin"]]

    def _withdraw(self) -> None:
        if self._holds_only_ours():
            self.kubeconfig.unlink()

    def _clear(self) -> None:
        self._withdraw()
        for entry in self.cluster.iterdir():
            if entry.is_dir() and not entry.is_symlink():
                shutil.rmtree(entry)
            elif entry.name != _MARK:
                entry.unlink()


@contextmanager
def workspace(root: Path) -> Iterator[Workspace]:
    """Afterwards only the logs, and keys that open nothing any more, are left."""
    folder = Workspace(root.absolute())
    mark = folder.cluster / _MARK
    with ExitStack() as stack:
        try:
            if folder.kubeconfig.exists() and not folder._holds_only_ours():
                raise BadFolder(
                    f"{folder.kubeconfig} is not from `sim up` alone; move it, or give another --dir"
                )
            if folder.cluster.exists() and not mark.exists():
                raise BadFolder(f"{folder.cluster} is not from `sim up`; give another --dir")
            folder.cluster.mkdir(mode=0o700, parents=True, exist_ok=True)
            fcntl.flock(stack.enter_context(mark.open("w")), fcntl.LOCK_EX | fcntl.LOCK_NB)
            folder._clear()
        except BlockingIOError:
            raise BadFolder(f"another `sim up` runs in {root}; stop it, or give another --dir") from None
        except OSError as error:
            raise BadFolder(f"--dir {root}: {error.strerror}") from None
        stack.callback(shutil.rmtree, folder.cluster / "etcd", ignore_errors=True)
        stack.callback(folder._withdraw)
        yield folder
