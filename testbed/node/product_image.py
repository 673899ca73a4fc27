"""A stand-in for the Dockerfile's image: this Python, the checkout and its runtime dependencies."""

import json
import os
import re
import subprocess
import sys
import sysconfig
import tomllib
from collections.abc import Iterable, Iterator
from importlib.metadata import distribution
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from testbed.node.images import Image, Link, busybox_image

CHECKOUT = Path(__file__).parents[2]
_VENV = "/opt/gpuplane"
_SITE = f"{_VENV}/lib/python{sysconfig.get_python_version()}/site-packages"
# Parts of a Python installation that are large and never imported.
_UNUSED = re.compile(r"(site-packages|dist-packages|test|idlelib|tkinter|ensurepip|config-.*)$")


def product_image(name: str, busybox: Path) -> Image:
    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())
    wheel = project["tool"]["hatch"]["build"]["targets"]["wheel"]
    interpreter = Path(sys.executable).resolve()

    copied = {str(interpreter): interpreter}
    for entry in Path(sysconfig.get_path("stdlib")).iterdir():
        if not _UNUSED.match(entry.name):
            copied.update(_tree(entry, str(entry)))
    for source, target in ({name: name for name in wheel["packages"]} | wheel["force-include"]).items():
        copied.update(_tree(CHECKOUT / source, f"{_SITE}/{target}"))
    copied.update(item for item in _installed("gpuplane") if ".dist-info/" in item[0])
    for dependency in _closure(project["project"]["dependencies"]):
        copied.update(_installed(dependency))
    # Debian's base has util-linux. Busybox's nsenter cannot enter a cgroup namespace.
    copied["/usr/bin/nsenter"] = nsenter = Path("/usr/bin/nsenter")
    shared = (path for path in copied.values() if path.suffix == ".so")
    copied.update(_libraries([interpreter, nsenter, *shared]))

    module, function = project["project"]["scripts"]["gpuplane"].split(":")
    made: dict[str, str | Link] = {
        f"{_VENV}/pyvenv.cfg": f"home = {interpreter.parent}\n",
        f"{_VENV}/bin/python": Link(str(interpreter)),
        f"{_VENV}/bin/gpuplane": f"#!{_VENV}/bin/python\nfrom {module} import {function}\n{function}()\n",
    }
    said = dict(re.findall(r"^(USER|ENTRYPOINT|CMD) (.*)", (CHECKOUT / "Dockerfile").read_text(), re.M))
    config = {
        "User": said["USER"],
        "Entrypoint": json.loads(said["ENTRYPOINT"]),
        "Cmd": json.loads(said["CMD"]),
        "Env": [f"PATH={_VENV}/bin:/usr/bin:/bin", "LANG=C.UTF-8"],
    }
    return Image(name, {**busybox_image(busybox).files, **copied, **made}, config)


def _tree(source: Path, target: str) -> Iterator[tuple[str, Path]]:
    for path in (source, *source.rglob("*")):
        if path.is_file() and ".opt-" not in path.name:
            yield str(target / path.relative_to(source)), path


def _installed(name: str) -> Iterator[tuple[str, Path]]:
    for file in distribution(name).files or ():
        if ".." not in file.parts and (path := Path(file.locate())).is_file():
            yield f"{_SITE}/{file}", path


def _closure(requirements: Iterable[str]) -> set[str]:
    seen: set[tuple[str, str]] = set()
    pending = [(Requirement(text), "") for text in requirements]
    while pending:
        requirement, asked_by = pending.pop()
        if requirement.marker and not requirement.marker.evaluate({"extra": asked_by}):
            continue
        for extra in ("", *requirement.extras):
            if (key := (canonicalize_name(requirement.name), extra)) not in seen:
                seen.add(key)
                pending += [(Requirement(text), extra) for text in distribution(key[0]).requires or ()]
    return {name for name, _ in seen}


def _libraries(programs: list[Path]) -> Iterator[tuple[str, Path]]:
    """The shared libraries that they load, and the loader, each where this machine has it."""
    listing = subprocess.run(["ldd", *programs], capture_output=True, text=True, check=False).stdout
    for library in set(re.findall(r"^\t(?:.* => )?(/.*) \(0x", listing, re.M)):
        # A wheel's own libraries are among its files already.
        if "site-packages" not in library:
            yield os.path.normpath(library), Path(library)
