"""The link by which a second node goes through the owner: NBD over TLS, with a key made for that one link.

A daemon has one NBD server, and the owner's is on a Unix socket. So a relay daemon listens on the network. It
has no device open, and killing it cuts the link at once.
"""

import hashlib
import logging
import secrets
from pathlib import Path

from agent.storage.catalog.model import Link, Volume
from agent.storage.errors import Exhausted
from agent.storage.node.site import Site
from agent.storage.qsd import chain, exports
from agent.storage.qsd.daemon import Daemon, DaemonError, kill, process_of

log = logging.getLogger(__name__)

_EXPORT = "peer"
_CREDENTIALS = "tls"
_KEY_BYTES = 32
# The group ffdhe2048 of RFC 7919. Given none, a server spends seconds on making one.
_DH_PARAMETERS = """\
-----BEGIN DH PARAMETERS-----
MIIBCAKCAQEA//////////+t+FRYortKmq/cViAnPTzx2LnFg84tNpWp4TZBFGQz
+8yTnc4kmz75fS/jY2MMddj2gbICrsRhetPfHtXV/WVhJDP1H18GbtCFY2VVPe0a
87VXE15/V8k1mE8McODmi3fipona8+/och3xWKE2rec1MKzKT0g6eXq8CrGCsyT7
YdEIqUuyyOP7uWrat2DX9GgdT0Kj3jlN9K5W7edjcrsZCwenyO4KbXCeAvzhzffi
7MA0BM0oNC9hkXL+nOmFg/+OTxIy7vKBg8P+OxtMb61zO7X8vC7CIAXFjvGDfRaD
ssbzSibBsu/6iGtCOGEoXJf//////////wIBAg==
-----END DH PARAMETERS-----
"""


class Relay:
    """The owner's end."""

    def __init__(self, site: Site, folder: Path) -> None:
        self._site = site
        self._folder = folder / "relay"
        # Names the link that the relay's daemon has been wholly set up for.
        self._ready = self._folder / "ready"

    async def serve(self, daemon: Daemon, volume: Volume, size: int) -> Link | None:
        """Serve the other node that is attached, if there is one, and return the link for the catalog."""
        options, owner = self._site.options, volume.owner
        others = (
            node for node, each in volume.attachments.items() if node != options.name and each.multi_node
        )
        if not options.address or (peer := next(others, None)) is None:
            await self.cut(daemon)
            return None
        link = owner.link if owner and owner.size == size else None
        if link and (link.peer, link.host) != (peer, options.address):
            link = None
        if link and process_of(self._folder) and self._is_ready_for(link):
            await exports.serve(daemon, _EXPORT)
            return link
        await self.cut(daemon)
        await exports.serve(daemon, _EXPORT)
        return await self._start(peer, link)

    async def cut(self, daemon: Daemon | None) -> None:
        """The peer's requests wait. Each that was answered is on the LUN, and no other can get there."""
        self._ready.unlink(missing_ok=True)
        await kill(self._folder)
        if daemon:
            await exports.stop_serving(daemon, _EXPORT)

    def _is_ready_for(self, link: Link) -> bool:
        return self._ready.exists() and self._ready.read_text() == node_of(link)

    async def _start(self, peer: str, former: Link | None) -> Link:
        """At the former link's port and with its key, so that the second node finds it by itself."""
        options = self._site.options
        key = former.key if former else secrets.token_hex(_KEY_BYTES)
        relay = await Daemon.start(self._site.host, self._folder)
        try:
            (self._folder / "dh-params.pem").write_text(_DH_PARAMETERS)
            await _add_key(relay, key, {"endpoint": "server"})
            await exports.connect_to_parent(relay, "owner", _EXPORT)
            await chain.serve_from(relay, "owner")
            port = await self._listen(relay, [former.port, *options.ports] if former else [*options.ports])
            await exports.add(relay, "nbd", _EXPORT, {"name": _EXPORT})
        finally:
            await relay.disconnect()
        link = Link(peer, options.address, port, key)
        self._ready.write_text(node_of(link))
        log.info("serving volume %s to node %s on port %d", self._folder.parent.name, peer, port)
        return link

    async def _listen(self, relay: Daemon, ports: list[int]) -> int:
        options = self._site.options
        for port in ports:
            address = {"type": "inet", "data": {"host": options.address, "port": str(port)}}
            try:
                await relay.call("nbd-server-start", {"addr": address, "tls-creds": _CREDENTIALS})
                return port
            except DaemonError as error:
                if "in use" not in str(error):
                    raise
        raise Exhausted(
            f"ports {options.ports[0]} to {options.ports[-1]} of {options.address} are all in use"
        )


def node_of(link: Link) -> str:
    """What the second node's daemon calls its connection. Another link has another name."""
    return "link-" + hashlib.sha256(f"{link.host} {link.port} {link.key}".encode()).hexdigest()[:16]


async def go_through(daemon: Daemon, link: Link) -> None:
    """The second node's end, in a new daemon."""
    await _add_key(daemon, link.key, {"endpoint": "client", "username": _EXPORT})
    server = {"type": "inet", "host": link.host, "port": str(link.port), "keep-alive": True}
    await exports.connect(daemon, node_of(link), _EXPORT, {"server": server, "tls-creds": _CREDENTIALS})
    await chain.serve_from(daemon, node_of(link))


async def _add_key(daemon: Daemon, key: str, role: dict[str, str]) -> None:
    file = daemon.folder / "keys.psk"
    file.touch(mode=0o600)
    file.write_text(f"{_EXPORT}:{key}\n")
    await daemon.call("object-add", {"qom-type": "tls-creds-psk", "id": _CREDENTIALS, "dir": ".", **role})
