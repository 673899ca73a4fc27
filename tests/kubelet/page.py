"""A page of the docs as a reader follows it: its shell blocks, in order, in one shell."""

import asyncio
import os
import re
import signal
from contextlib import asynccontextmanager, suppress

_DONE = "--- the block has ended ---"


def shell_blocks(page):
    """Each block's text, with the heading that it stands under."""
    heading, blocks = "", []
    for title, block in re.findall(r"^#+ ([^\n]*)|^```sh\n(.*?)^```", page.read_text(), re.M | re.S):
        if title:
            heading = title
        else:
            blocks.append((heading, block))
    return blocks


class Shell:
    def __init__(self, process):
        self._process = process

    @classmethod
    @asynccontextmanager
    async def running(cls, folder, environment):
        process = await asyncio.create_subprocess_exec(
            *("bash", "-euo", "pipefail"),
            cwd=folder,
            env=environment,
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            start_new_session=True,
            limit=1 << 24,
        )
        try:
            yield cls(process)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            await process.communicate()

    async def run(self, block):
        """Its standard output. The test fails at the first command that does."""
        print(f"$ {block}", flush=True)
        self._process.stdin.write(f"{{\n{block}\n}} </dev/null\nprintf '\\n%s\\n' '{_DONE}'\n".encode())
        lines = []
        while (line := (await self._process.stdout.readline()).decode()) != f"{_DONE}\n":
            assert line, f"this ended with status {await self._process.wait()}:\n{block}\n{''.join(lines)}"
            lines.append(line)
        output = "".join(lines).strip()
        print(output[-2000:], flush=True)
        return output
