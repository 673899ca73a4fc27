"""The Kubernetes objects in a user's files, as written by hand or by `kubectl get`."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, TypeVar

import msgspec
import yaml

from simulator.scenario.reader import NULL, Partial, Reader
from simulator.scenario.source import ScenarioError, read_text

T = TypeVar("T")

MAX_BYTES = 16 << 20
MAX_BYTES_IN_FOLDER = 64 << 20
MAX_FILES = 5000
MAX_VALUES = 1_000_000
SUFFIXES = (".yaml", ".yml", ".json")

# JSON writes a character such as an emoji as two of these, which YAML's parser refuses.
_SURROGATE = re.compile(r"\\u[dD][89a-fA-F][0-9a-fA-F]{2}")


class Owner(Partial, frozen=True):
    kind: str = ""
    name: str = ""


class Metadata(Partial, frozen=True):
    name: str = ""
    generate_name: str = ""
    namespace: str = ""
    labels: dict[str, str] = msgspec.field(default_factory=dict)
    annotations: dict[str, str] = msgspec.field(default_factory=dict)
    owner_references: tuple[Owner, ...] = ()


class _Type(Partial, frozen=True):
    api_version: str = ""
    kind: str = ""


class ManifestReader(Reader):
    # `managedFields` mirrors the object, and a CRD holds a whole schema.
    max_depth = 100
    exact = True

    def __init__(self, path: Path, max_values: int) -> None:
        super().__init__(path)
        self.max_values = max_values

    def for_next_document(self) -> "ManifestReader":
        """With places of its own, and what is left of the file's allowance of values."""
        reader = ManifestReader(self.path, self.max_values)
        reader._values = self._values
        return reader


class Manifest(NamedTuple):
    reader: ManifestReader
    node: yaml.Node
    # Such as `items[3]`, or "" for a whole document.
    place: str
    api_version: str
    kind: str

    def read(self, model: type[T]) -> T:
        return self.reader.read(self.node, model, self.place)

    def error(self, place: str, cause: str) -> ScenarioError:
        return self.reader.error(f"{self.place}.{place}".strip("."), cause)

    def __str__(self) -> str:
        return f"{self.reader.path}:{self.node.start_mark.line + 1}"


def files_under(path: Path) -> list[Path]:
    """The file itself, or those in the folder and below, in order of name. Hidden ones are left out."""
    files, size = [], 0
    try:
        if not path.is_dir():
            return [path]
        for file in path.rglob("*"):
            hidden = any(part.startswith(".") for part in file.relative_to(path).parts)
            if file.suffix.lower() in SUFFIXES and not hidden and file.is_file():
                files.append(file)
                size += file.stat().st_size
            if len(files) > MAX_FILES or size > MAX_BYTES_IN_FOLDER:
                raise ScenarioError(
                    f"{path}: more than the limit of {MAX_FILES:,} files or {MAX_BYTES_IN_FOLDER >> 20} MiB"
                )
    except OSError as error:
        raise ScenarioError(f"{path}: cannot be read: {error.strerror}") from None
    if not files:
        raise ScenarioError(f"{path}: the folder has no {', '.join(SUFFIXES)} file")
    return sorted(files)


def manifests_in(path: Path) -> Iterator[Manifest]:
    """With lists unpacked. A document that is no Kubernetes object has the kind ""."""
    text = _SURROGATE.sub(r"\\ufffd", read_text(path, max_bytes=MAX_BYTES))
    # Only through aliases can a file have more values than characters.
    reader = ManifestReader(path, min(MAX_VALUES, max(Reader.max_values, len(text))))
    # A failed `kubectl get > file` leaves this. A chart's empty file has a comment at least.
    if not text.strip():
        raise ScenarioError(f"{path}:1:1: the file is empty")
    for node in reader.compose(text):
        reader = reader.for_next_document()
        if isinstance(node, yaml.SequenceNode):
            yield from _items(reader, node, "", _Type())
            continue
        named = reader.read(node, _Type)
        if named.kind.endswith("List") and (entry := reader.pairs(node, "").get("items")):
            yield from _items(reader, entry[1], "items", _Type(named.api_version, named.kind[:-4]))
        else:
            yield Manifest(reader, node, "", named.api_version, named.kind)


def _items(reader: ManifestReader, items: yaml.Node, place: str, implied: _Type) -> Iterator[Manifest]:
    """The API server's own lists name the kind once, and not in each item."""
    if items.tag == NULL:
        return
    if not isinstance(items, yaml.SequenceNode):
        raise reader.error_at(items.start_mark, f"{place}: must be a list")
    for index, node in enumerate(items.value):
        inner = f"{place}[{index}]"
        named = reader.read(node, _Type, inner)
        yield Manifest(
            reader, node, inner, named.api_version or implied.api_version, named.kind or implied.kind
        )
