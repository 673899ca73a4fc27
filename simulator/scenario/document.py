"""A scenario file."""

import os
from pathlib import Path

from simulator.scenario.format import Scenario
from simulator.scenario.manifest_files import files_under
from simulator.scenario.reader import Reader
from simulator.scenario.source import ScenarioError, read_text

MAX_BYTES = 1 << 20


class Document(Reader):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        documents = self.compose(read_text(path, max_bytes=MAX_BYTES))
        if not documents:
            raise ScenarioError(f"{path}:1:1: the file is empty; a scenario needs at least `fleet`")
        if documents[1:]:
            raise self.error_at(documents[1].start_mark, "a second document; a file holds one scenario")
        self.scenario = self.read(documents[0], Scenario)

    @property
    def name(self) -> str:
        """The file's name as text, whatever bytes the file system has."""
        return os.fsencode(self.path.stem).decode(errors="replace")

    def beside(self, name: str) -> Path:
        """A file that the scenario names."""
        return self.path.parent / name

    def files(self) -> list[Path]:
        """This file, and all that it reads."""
        named = (name for entry in self.scenario.workloads for name in (entry.trace, entry.template) if name)
        manifests = (file for name in self.scenario.manifests for file in files_under(self.beside(name)))
        return [self.path, *map(self.beside, named), *manifests]
