"""The scenarios that ship with gpuplane."""

from pathlib import Path

from simulator.scenario.source import ScenarioError, nearest, quoted

DEFAULT = "demo"
# In real time, a fleet the size of the demo takes minutes to come up.
DEFAULT_UP = "lab"

_PACKAGE = Path(__file__).parents[1]


def shipped() -> dict[str, Path]:
    # A wheel has them inside the package, and a checkout beside it.
    inside = _PACKAGE / "scenarios"
    folder = inside if inside.is_dir() else _PACKAGE.parent / "scenarios"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def locate(name_or_file: str) -> Path:
    """A shipped name wins over a file of that name, which can be given as `./name`."""
    known = shipped()
    if name_or_file in known:
        return known[name_or_file]
    path = Path(name_or_file)
    if (
        path.suffix
        or path.name != name_or_file
        or any(entry.name == name_or_file for entry in Path().iterdir())
    ):
        return path
    raise ScenarioError(
        f"{quoted(name_or_file)} is neither a file nor a shipped scenario; the nearest is "
        f"{nearest(name_or_file, known)!r}, and `gpuplane sim list` shows them all"
    )
