"""Puts a certificate and its key in a folder, both in one step."""

import os
import shutil
import tempfile
from pathlib import Path

_CURRENT = "..current"
_VERSION = "..version-"


def write_pair(folder: Path, *, certificate: bytes, key: bytes) -> None:
    """tls.crt and tls.key are links through one link, as in a mounted Secret, so they change together."""
    files = {"tls.key": key, "tls.crt": certificate}
    folder.mkdir(parents=True, exist_ok=True)
    version = Path(tempfile.mkdtemp(prefix=_VERSION, dir=folder))
    try:
        for name, content in files.items():
            with os.fdopen(os.open(version / name, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
                file.write(content)
    except OSError:
        shutil.rmtree(version, ignore_errors=True)
        raise
    _link(folder / _CURRENT, version.name)
    for name in files:
        _link(folder / name, f"{_CURRENT}/{name}")
    for old in folder.glob(f"{_VERSION}*"):
        if old.name != version.name:
            shutil.rmtree(old, ignore_errors=True)


def _link(path: Path, target: str) -> None:
    draft = path.with_name("..link")
    draft.unlink(missing_ok=True)
    draft.symlink_to(target)
    draft.replace(path)
