"""What the driver asks of a node, with programs run in the node's namespaces as they are from a Pod."""

import json

import pytest

from testbed.guests import san

pytestmark = pytest.mark.guest

# A second sanlock, which shares no socket with the guest's own, and has no wdmd beside it.
APART = """
mount -t tmpfs tmpfs /run
sanlock daemon -D -U root -G root -w "$0" >/dev/null 2>&1 &
until sanlock client status >/dev/null 2>&1; do sleep 0.2; done
"""
# One Python for all, since each takes long to start here.
OPENINGS = f"""
import asyncio, json, subprocess, sys
from pathlib import Path
from agent.storage.host import Host
from agent.storage.lun.errors import Unusable
from agent.storage.lun.opening import open_shared

async def outcome(host, group="{san.GROUP}"):
    try:
        await open_shared(host, group, state=Path("/run/lun-contract"))
    except Unusable as refusal:
        return str(refusal)
    return "opened"

async def on_a_node(script, argument):
    command = ["unshare", "--mount", "sh", "-ec", script + "echo; read _; sanlock client shutdown", argument]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as node:
        node.stdout.readline()
        said = await outcome(Host(namespaces_of=node.pid))
        node.communicate(b"\\n")
        return said

async def main():
    print(json.dumps([
        await outcome(Host(namespaces_of=1)),
        await on_a_node(sys.argv[1], "0"),
        await on_a_node("mount -t tmpfs tmpfs /run;", ""),
        await outcome(Host(), "absent"),
    ]))

asyncio.run(main())
"""
JOIN = """
truncate --size 1M /run/leases
sanlock direct init -s test:0:/run/leases:0 -o 1 >/dev/null
sanlock client add_lockspace -s test:1:/run/leases:0 -o 1 >/dev/null 2>&1 && echo joined || echo refused
sanlock client shutdown -f 1 -w 1 >/dev/null 2>&1
"""
IN_A_POD = """
mkdir /sys/fs/cgroup/pod
(echo 0 >/sys/fs/cgroup/pod/cgroup.procs; exec unshare --cgroup --mount --ipc python -c "$0") >/run/pid
echo 1 >/sys/fs/cgroup/pod/cgroup.kill
rmdir /sys/fs/cgroup/pod
cat /proc/$(cat /run/pid)/cgroup
kill $(cat /run/pid)
"""
STARTS_A_DAEMON = """
import asyncio
from agent.storage.host import Host
print(asyncio.run(Host(namespaces_of=1).start_daemon("sleep", 600, log="/dev/null")))
"""


async def test_a_daemon_outlives_the_pod_that_started_it(pair):
    assert await pair.a.run("sh", "-ec", IN_A_POD, STARTS_A_DAEMON) == "0::/gpuplane-storage\n"


async def test_the_driver_starts_only_where_sanlock_uses_its_watchdog(pair):
    armed, unarmed, stopped, absent = json.loads(await pair.b.run("python", "-c", OPENINGS, APART))
    assert armed == "opened"
    assert "use_watchdog=1" in unarmed
    assert "sanlock is not running" in stopped
    assert "cannot read volume group absent" in absent


@pytest.mark.parametrize(("watchdog", "outcome"), [(0, "joined"), (1, "refused")])
async def test_sanlock_with_that_setting_takes_no_lease_without_wdmd(pair, watchdog, outcome):
    assert (await pair.a.run("unshare", "--mount", "sh", "-ec", APART + JOIN, watchdog)).strip() == outcome
