"""Without sanlock's watchdog, a node that has lost its leases goes on writing beside their next owner."""

import re

from agent.storage.host import Host, ProgramFailed
from agent.storage.lun.errors import Unusable


async def require_watchdog(host: Host) -> None:
    """With the setting on, sanlock joins no lockspace unless wdmd has armed a watchdog for it."""
    try:
        status = await host.run("sanlock", "client", "status", "-D")
    except ProgramFailed as failure:
        raise Unusable("sanlock is not running on this node: start wdmd, sanlock and lvmlockd") from failure
    if not re.search(r"^\s*use_watchdog=1$", status, re.MULTILINE):
        raise Unusable(
            "sanlock does not report use_watchdog=1, so a node that lost its leases could go on writing: "
            "start wdmd, and run sanlock without `-w 0`"
        )
