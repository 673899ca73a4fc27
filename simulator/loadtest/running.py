"""The two things to do with a suite: send it, or hand it to the user's own Locust."""

import shlex
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import msgspec

from gpuplane.operate.errors import BadInput
from simulator.live.programs import Program
from simulator.loadtest.cases import Suite
from simulator.loadtest.launching import LOOPBACK, module_running
from simulator.loadtest.tally import Load, Tally

LOCUSTFILE = Path(__file__).with_name("locustfile.py")


def send(suite: Suite, load: Load, *, folder: Path, server: Program | None) -> Tally:
    """Raises `ProgramFailed` if the generator fails, or the server ends."""
    (folder / load.cases_file).write_bytes(msgspec.json.encode(suite))
    with module_running(
        "the load generator", "simulator.loadtest.generator", load, folder=folder
    ) as generator:
        while generator.process.poll() is None:
            with suppress(subprocess.TimeoutExpired):
                generator.process.wait(0.5)
            if server:
                server.check()
        if generator.process.returncode:
            generator.check()
    return msgspec.json.decode((folder / load.tally_file).read_bytes(), type=Tally)


class Export(msgspec.Struct):
    url: str
    locustfile: str
    cases: str

    def commands(self) -> Iterator[tuple[str, str]]:
        """With this interpreter, as an installer such as pipx does not put `locust` on the path."""
        locust = [sys.executable, "-m", "locust", "-f", self.locustfile]
        alone = [*locust, "--cases", self.cases, "--web-host", LOOPBACK]
        yield "Locust's web UI:", shlex.join(alone)
        yield "The same, as a master:", shlex.join([*alone, "--master", "--master-bind-host", LOOPBACK])
        yield "Each of its workers:", shlex.join([*locust, "--worker", "--master-host", LOOPBACK])


def export(suite: Suite, folder: Path) -> Export:
    path = folder.absolute() / "cases.json"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        path.write_bytes(msgspec.json.encode(suite))
    except OSError as error:
        raise BadInput(f"--export {folder}: {error.filename or path}: {error.strerror}") from None
    return Export(suite.target.url, str(LOCUSTFILE), str(path))
