"""Between the DRA engine and a kubelet, apart from how the one reaches the other."""

from collections.abc import Collection, Sequence
from typing import NamedTuple, Protocol


class ClaimRef(NamedTuple):
    namespace: str
    name: str
    uid: str


class PreparedDevice(NamedTuple):
    """The kubelet gives the CDI names to the containers of that request."""

    request: str
    pool: str
    device: str
    cdi_devices: tuple[str, ...]


class ClaimRefused(Exception):
    """The kubelet shows the message in an Event of the Pod, and tries again."""


class DraPlugin(Protocol):
    """A kubelet may repeat either call, for a claim that is unknown too."""

    async def prepare(self, claim: ClaimRef) -> Sequence[PreparedDevice]:
        """Raises `ClaimRefused`."""

    async def unprepare(self, claim: ClaimRef) -> None:
        """Raises `ClaimRefused`."""

    def set_registered(self, registered: bool, trouble: str = "") -> None:
        """Whether a kubelet has the plugin. `trouble` says why not, once a quick return is unlikely."""


class DraLink(Protocol):
    async def open(self, plugin: DraPlugin) -> None:
        """Keep the plugin registered, across kubelet restarts too."""

    async def close(self, plugin: DraPlugin) -> None: ...

    async def pods(self) -> Collection[str]:
        """The namespace/name of the Pods that the kubelet runs. Raises `OSError`."""

    async def lists_claims(self) -> bool:
        """Whether PodResources shows a container with a device of our driver. Raises `OSError`."""

    async def load(self) -> bytes | None:
        """What was last saved on this node, before a reboot too. Raises `OSError`."""

    async def save(self, content: bytes) -> None:
        """Whole or not at all. Raises `OSError`."""
