"""An engine in a process of its own, as each command has it. A driver's library can be loaded only once."""

import pickle
import subprocess
import sys
from functools import partial

from agent.checkpoint.engines.interface import open_engine
from agent.checkpoint.errors import CheckpointError


class EngineApart:
    def __init__(self, name, environment):
        command = [sys.executable, "-m", __name__, name]
        self._process = subprocess.Popen(
            command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.communicate()

    def __getattr__(self, method):
        return partial(self._call, method)

    def _call(self, method, *arguments):
        pickle.dump((method, arguments), self._process.stdin)
        self._process.stdin.flush()
        if isinstance(result := pickle.load(self._process.stdout), CheckpointError):
            raise result
        return result


def bring_back(engine, manifest, placement):
    """The device side of a restore, for processes that never ended."""
    engine.check(manifest, placement)
    with engine.restoring(manifest, placement) as restoration:
        restoration.bind({process.pid: process.pid for process in manifest.processes})
        restoration.resume("")


def serve(engine):
    while sys.stdin.buffer.peek():
        method, arguments = pickle.load(sys.stdin.buffer)
        call = partial(bring_back, engine) if method == "bring_back" else getattr(engine, method)
        try:
            result = call(*arguments)
        except CheckpointError as error:
            result = error
        pickle.dump(result, sys.stdout.buffer)
        sys.stdout.flush()


if __name__ == "__main__":
    serve(open_engine(sys.argv[1]))
