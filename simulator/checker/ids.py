"""The checker's own reading of what each backend calls its units."""

import re
from functools import lru_cache
from typing import NamedTuple

DRIVER = "gpu.deckhouse.io"

_DRA_DEVICE = re.compile(r"gpu-(.*?)(?:-m(\d+))?(?:-s\d+)?")


class UnitId(NamedTuple):
    gpu: str
    tag: str
    placement: int | None
    backend: str
    # Only DRA's ids name it.
    pool: str = ""


@lru_cache(maxsize=8192)
def parse_id(text: str) -> UnitId:
    """A device plugin's is `<GPU UUID>_<pool tag>[_h][_m<placement>][_s<slice>]`, with `_h` under HAMi.

    DRA's is `<node>/<pool>/<pool tag>/gpu-<the rest of the UUID>[-m<placement>][-s<slice>]`.
    """
    *path, name = text.split("/")
    if len(path) == 3 and (found := _DRA_DEVICE.fullmatch(name)):
        return UnitId(f"GPU-{found[1]}", path[2], int(found[2]) if found[2] else None, "DRA", path[1])
    gpu, tag, *parts = *text.split("_"), "", ""
    placement = next((int(part[1:]) for part in parts if part.startswith("m")), None)
    return UnitId(gpu, tag, placement, "HAMi" if parts[0] == "h" else "DevicePlugin")
