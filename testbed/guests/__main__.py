"""Guests to work in by hand.

python -m testbed.guests up [--one] [--bare]     # prints FOLDER, and runs until it is interrupted
python -m testbed.guests run FOLDER a 'lvs; dmesg | tail'
python -m testbed.guests kill FOLDER a
python -m testbed.guests restart FOLDER a
"""

import argparse
import asyncio
import signal
import sys
from contextlib import suppress
from pathlib import Path

from testbed.guests import san
from testbed.guests.machine import NAMES
from testbed.guests.pair import Guest, GuestDown, Pair, guest_pair
from testbed.storage import programs


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    actions = parser.add_subparsers(dest="action", required=True)
    up = actions.add_parser("up")
    up.add_argument("--one", action="store_true", help="boot only guest a")
    up.add_argument("--bare", action="store_true", help="no lock managers and no volume group")
    for name in ("run", "kill", "restart"):
        action = actions.add_parser(name)
        action.add_argument("folder", type=Path)
        action.add_argument("guest", choices=NAMES)
        if name == "run":
            action.add_argument("script")
    options = parser.parse_args()
    if options.action == "up":
        with suppress(KeyboardInterrupt), guest_pair([programs.root()]) as pair:
            asyncio.run(_bring_up(pair, one=options.one, bare=options.bare))
            print(pair.folder, flush=True)
            signal.pause()
        return 0
    if not (options.folder / "warden.sock").exists():
        parser.error(f"no guests are up in {options.folder}")
    guest = Guest(options.folder, options.guest)
    if options.action != "run":
        asyncio.run(guest.kill() if options.action == "kill" else san.restart(guest))
        return 0
    try:
        done = asyncio.run(guest.attempt("bash", "-c", options.script))
    except GuestDown as error:
        sys.exit(str(error))
    print(done.stdout, end="", flush=True)
    print(done.stderr, end="", file=sys.stderr)
    return done.status


async def _bring_up(pair: Pair, *, one: bool, bare: bool) -> None:
    if bare:
        await asyncio.gather(*(guest.boot() for guest in ([pair.a] if one else pair)))
    elif one:
        await san.boot_with_lock_managers(pair.a)
        await san.create_group(pair.a)
    else:
        await san.start(pair)


if __name__ == "__main__":
    sys.exit(main())
