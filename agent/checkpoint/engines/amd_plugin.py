"""CRIU's amdgpu plugin: where it is, and whether it restores in parallel.

CRIU's version does not tell. The feature came after 4.1.1, was taken out for 4.2 (which kept its hook) and
then returned, so the plugin's own symbols are read.
"""

import os
import re
from enum import Enum, auto
from pathlib import Path

from agent.checkpoint.errors import CheckpointError

NAME = "amdgpu_plugin.so"
# CRIU's own default, then where distributions and `make install` put it.
_FOLDERS = "/usr/lib/criu", "/usr/lib64/criu", "/usr/local/lib/criu"
# What it logs when its last hook fails. CRIU takes no notice, and lets the job go without its GPU.
_LATE_FAILURE = re.compile(
    r"amdgpu_plugin: ((?:Parallel restore fail|Close parallel restore server fail|Failed to join parallel"
    r"|failed to open kfd in plugin|restore late ioctl failed).*)"
)


class Restores(Enum):
    SEQUENTIALLY = auto()
    IN_PARALLEL = auto()
    # The first parallel version, whose offsets are signed and have 32 bits.
    IN_PARALLEL_BELOW_2_GIB = auto()


def find() -> Path:
    chosen = os.environ.get("CRIU_LIBS_DIR")
    folders = (chosen,) if chosen else _FOLDERS
    for folder in folders:
        if os.path.isfile(path := Path(folder, NAME)):  # noqa: PTH113 (Path.is_file raises where it may not look)
            return path.absolute()
    raise CheckpointError(
        f"CRIU's {NAME} is not in {' or '.join(folders)}; build it with CRIU (`make amdgpu_plugin`), "
        "or name its folder in CRIU_LIBS_DIR"
    )


def how_it_restores(plugin: Path) -> Restores:
    # The names of dynamic symbols outlast stripping.
    code = plugin.read_bytes()
    if b"amdgpu_plugin_post_forking\0" not in code:
        return Restores.SEQUENTIALLY
    # The change that widened the offsets also replaced its only fseek.
    if b"fseek\0" in code and b"fseeko" not in code:
        return Restores.IN_PARALLEL_BELOW_2_GIB
    return Restores.IN_PARALLEL


def late_failure(log: str) -> str | None:
    found = _LATE_FAILURE.search(log)
    return found[1] if found else None
