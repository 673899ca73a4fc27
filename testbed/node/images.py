"""Container images made from local files, as OCI archives, because tests reach no registry."""

import hashlib
import io
import json
import platform
import subprocess
import tarfile
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from tempfile import TemporaryFile
from typing import IO, Any, NamedTuple

BUSYBOX = "localhost/busybox:test"
_OCI = "application/vnd.oci.image"
_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}


class Link(NamedTuple):
    target: str


class Image(NamedTuple):
    name: str
    # By absolute path in the image: a file to copy, the text of a script, or a link.
    files: Mapping[str, Path | str | Link]
    # Entrypoint, Env, User and so on.
    config: Mapping[str, Any]

    def write(self, path: Path) -> None:
        with TemporaryFile(dir=path.parent) as layer, tarfile.open(path, "w") as archive:
            self._write_layer(layer)
            files = _add_blob(archive, f"{_OCI}.layer.v1.tar", layer)
            config = {
                "architecture": _ARCHITECTURES[platform.machine()],
                "os": "linux",
                "config": self.config,
                "rootfs": {"type": "layers", "diff_ids": [files["digest"]]},
            }
            manifest = {
                "schemaVersion": 2,
                "mediaType": f"{_OCI}.manifest.v1+json",
                "config": _add_blob(archive, f"{_OCI}.config.v1+json", _json(config)),
                "layers": [files],
            }
            entry = _add_blob(archive, f"{_OCI}.manifest.v1+json", _json(manifest))
            entry["annotations"] = {"io.containerd.image.name": self.name}
            _add(archive, "index.json", _json({"schemaVersion": 2, "manifests": [entry]}))
            _add(archive, "oci-layout", _json({"imageLayoutVersion": "1.0.0"}))

    def _write_layer(self, layer: IO[bytes]) -> None:
        folders = {str(parent) for name in self.files for parent in PurePosixPath(name).parents[:-1]}
        with tarfile.open(fileobj=layer, mode="w", format=tarfile.GNU_FORMAT) as tar:
            for folder in sorted({*folders, "/tmp"}):
                _add(tar, folder, None, type=tarfile.DIRTYPE, mode=0o1777 if folder == "/tmp" else 0o755)
            for name, content in self.files.items():
                if isinstance(content, Link):
                    _add(tar, name, None, type=tarfile.SYMTYPE, linkname=content.target)
                elif isinstance(content, str):
                    _add(tar, name, io.BytesIO(content.encode()))
                else:
                    # Python uses compiled files only if their sources keep their times.
                    with content.open("rb") as source:
                        _add(tar, name, source, mtime=int(content.stat().st_mtime))


def busybox_image(busybox: Path, name: str = BUSYBOX) -> Image:
    """A shell and its tools. With no command it waits, and so it serves as each Pod's sandbox too."""
    applets = subprocess.run([busybox, "--list"], capture_output=True, text=True, check=True).stdout.split()
    links = {f"/bin/{applet}": Link("busybox") for applet in applets}
    return Image(name, {**links, "/bin/busybox": busybox}, {"Cmd": ["sleep", "inf"], "Env": ["PATH=/bin"]})


def _json(value: object) -> IO[bytes]:
    return io.BytesIO(json.dumps(value).encode())


def _add_blob(archive: tarfile.TarFile, media_type: str, content: IO[bytes]) -> dict[str, Any]:
    content.seek(0)
    digest = hashlib.sha256()
    while chunk := content.read(1 << 20):
        digest.update(chunk)
    _add(archive, f"blobs/sha256/{digest.hexdigest()}", content)
    return {"mediaType": media_type, "digest": f"sha256:{digest.hexdigest()}", "size": content.tell()}


def _add(tar: tarfile.TarFile, name: str, content: IO[bytes] | None, **fields: Any) -> None:
    member = tarfile.TarInfo(name.lstrip("/"))
    for field, value in {"mode": 0o755, **fields}.items():
        setattr(member, field, value)
    if content:
        member.size = content.seek(0, io.SEEK_END)
        content.seek(0)
    tar.addfile(member, content)
