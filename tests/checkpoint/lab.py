"""The benchmark's rig, with what tests of failures need besides."""

import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from agent.checkpoint.processes import status, tree
from fakes.gpu import wire
from fakes.gpu.bench.rig import COMMAND, Rig

HERE = Path(__file__).parent
SMALL = "--host-mib", "2", "--device-mib", "2", "--steps", "20", "--pace", "0"
QUIET = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
SHELL = (
    "import os, sys\n"
    "job = os.posix_spawnp(sys.argv[1], sys.argv[1:], os.environ, setpgroup=0)\n"
    "os.waitpid(job, 0)"
)


def until(condition, within=120):
    deadline = time.monotonic() + within
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)
    return result


class Lab(Rig):
    def __init__(self, folder, criu):
        super().__init__(folder, criu)
        self.scratch = folder / "scratch"
        self.scratch.mkdir(exist_ok=True)
        self.environment["TMPDIR"] = str(self.scratch)
        # Compiling our modules anew for each command would be a quarter of these tests' time.
        self.environment.pop("PYTHONDONTWRITEBYTECODE", None)

    def start_ticking_job(self, *options):
        """Its host side leaves a trace whenever it runs, even without its GPU."""
        launcher = sys.executable, str(HERE / "ticking.py"), str(self.folder / "ticks"), "checkpoint"
        return self.start_job(*options, launcher=launcher)

    def start_shell_job(self, *command, **streams):
        """It shares the session of a parent that ends with it.

        Ours would not do: where the tests run in a PID namespace, its leader may be outside.
        """
        shell = subprocess.Popen([sys.executable, "-Sc", SHELL, *command], start_new_session=True, **streams)
        # It is for `reap` to wait for.
        shell.returncode = 0
        [pid] = until(lambda: list(tree(shell.pid))[1:])
        until(lambda: SHELL.encode() not in Path(f"/proc/{pid}/cmdline").read_bytes())
        return pid

    def ticks(self):
        return (self.folder / "ticks").stat().st_size

    def gpu(self):
        return wire.call(self.socket, "status")

    def launch(self, *arguments, trips=()):
        """Each trip is `before|after module:function action`: see tripping.py."""
        command = COMMAND
        if trips:
            command = sys.executable, HERE / "tripping.py", ";".join(trips), "checkpoint"
        return subprocess.Popen(
            [*command, *map(str, arguments)],
            env=self.environment,
            cwd=self.folder,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )

    def attempt(self, *arguments, trips=()):
        """Its status and its errors. The keeper holds its standard error, so it has ended too."""
        tool = self.launch(*arguments, trips=trips)
        _, errors = tool.communicate(timeout=120)
        assert "Traceback" not in errors, errors
        return tool.returncode, errors

    def living(self):
        """Our descendants, once those that have ended are waited for."""
        for pid in self.descendants():
            with suppress(ChildProcessError, FileNotFoundError, ProcessLookupError):
                if status(pid)["State"][0] == "Z":
                    os.waitpid(pid, 0)
        return set(self.descendants())

    def reap(self, *keep):
        """Waits until only these are left."""
        until(lambda: self.living() == set(keep))
