"""Debian 13's CRIU, run from the cache through its own loader. Debian 12's fails on current kernels."""

from pathlib import Path

from testbed.node.debian import with_dependencies
from testbed.storage.programs import launchers


def program() -> Path:
    return launchers(with_dependencies(("criu",)), ("criu",)) / "criu"


if __name__ == "__main__":
    print(program())
