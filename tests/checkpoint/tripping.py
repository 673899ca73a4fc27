"""`tripping.py TRIPS ARGUMENTS...` runs gpuplane, and has something happen around one of its functions.

A trip is `before|after module:function action [argument]`, and semicolons part them. Of two that come before
one function, the later happens first.
"""

import errno
import os
import pkgutil
import select
import signal
import sys
import time
from pathlib import Path

from agent.checkpoint.processes import tree
from gpuplane.cli.main import main


def kill_group(name):
    """As a terminal or a supervisor does. The test gives us a session of our own."""
    os.killpg(0, signal.Signals[name])


def kill_descendant(depth):
    """The keeper is at 1, and CRIU at 2."""
    kill(list(tree(os.getpid()))[int(depth)])


def kill(pid):
    ended = os.pidfd_open(int(pid))
    signal.pidfd_send_signal(ended, signal.SIGKILL)
    select.select([ended], [], [])


def fail(name):
    number = getattr(errno, name)
    raise OSError(number, os.strerror(number))


def mark(name):
    Path(name).touch()


def wait_for(name):
    while not Path(name).exists():
        time.sleep(0.01)


def lay(when, target, action, *arguments):
    path, _, name = target.rpartition(".") if "." in target.partition(":")[2] else target.rpartition(":")
    owner = pkgutil.resolve_name(path)
    original = getattr(owner, name)

    def tripped(*positional, **named):
        if when == "before":
            globals()[action](*arguments)
        result = original(*positional, **named)
        if when == "after":
            globals()[action](*arguments)
        return result

    setattr(owner, name, tripped)


for trip in sys.argv.pop(1).split(";"):
    lay(*trip.split())
main()
