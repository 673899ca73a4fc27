import re
import shlex
import textwrap
from pathlib import Path

from testbed.node.debian import with_dependencies
from testbed.storage.programs import launchers

PAGE = Path(__file__).parents[3] / "docs/storage-format.md"


def by_hand():
    """The commands of the page's numbered steps. They need `lun` and `name`."""
    steps = re.findall(r"^   ```sh\n(.*?)^   ```", PAGE.read_text(), re.MULTILINE | re.DOTALL)
    jq = launchers(with_dependencies(("jq",)), ("jq",))
    return f"PATH={shlex.quote(str(jq))}:$PATH\n" + "".join(map(textwrap.dedent, steps))
