import ast
import re
import shlex
from functools import cache
from pathlib import Path
from string import Formatter

import pytest

from gpuplane.operate.explanation import Inquiry
from gpuplane.operate.remedies import REMEDIES
from gpuplane.operate.speaker import Speaker

ROOT = Path(__file__).parents[3]
PAGE = ROOT / "docs/operations.md"
WRITERS = "agent", "gpuplane/api", "gpuplane/controllers"
WORD = re.compile(r"[A-Z][A-Za-z]+")
# They say that all is well, or are a command's own answer about what it was asked.
NEED_NONE = {"ApplicationXID", "InAnotherPool", "ChangedMeanwhile", "NotTried", "Unknown", "Failed"}


def reasons_in(tree, constants):
    def words(node):
        for part in ast.walk(node):
            name = getattr(part, "id", None) or getattr(part, "attr", None)
            value = part.value if isinstance(part, ast.Constant) else constants.get(name)
            if isinstance(value, str) and WORD.fullmatch(value):
                yield value

    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and node.args:
            called = ast.unparse(node.func)
            if called in ("Problem", "Obstacle", "Fault", "Bar", "add", "inquiry.add", "self.add"):
                yield from words(node.args[0])
            elif called == "Finding" and node.args[1:] and ast.unparse(node.args[0]) != "True":
                yield from (
                    word for word in words(node.args[1]) if not word.startswith("No") or node.args[2:]
                )
        elif isinstance(node, ast.Tuple) and len(node.elts) == 2 and " " in ast.unparse(node.elts[1]):
            # A reason beside its message.
            if isinstance(node.elts[1], ast.Constant | ast.JoinedStr):
                yield from words(node.elts[0])
        elif isinstance(node, ast.Assign) and re.match(r"\(?reason\b", ast.unparse(node.targets[0])):
            yield from words(node.value.elts[0] if isinstance(node.value, ast.Tuple) else node.value)


@cache
def reasons_written_by(*folders):
    # The doctor and the node services write no condition, and only the first uses permissions.py.
    skipped = {"doctor", "storage", "checkpoint", "permissions.py", "wire", "crds.py", "remedies.py"}
    paths = [path.relative_to(ROOT) for top in ("agent", "gpuplane") for path in (ROOT / top).rglob("*.py")]
    sources = ("agent", "gpuplane/api", "gpuplane/controllers", "gpuplane/operate")
    trees = {
        str(path): ast.parse((ROOT / path).read_text())
        for path in paths
        if str(path).startswith(sources) and not skipped & set(path.parts)
    }
    constants = {
        ast.unparse(node.targets[0]): node.value.value
        for tree in trees.values()
        for node in tree.body
        if isinstance(node, ast.Assign) and isinstance(node.value, ast.Constant)
    }
    chosen = [tree for path, tree in trees.items() if path.startswith(folders)]
    mentioned = {part.value for tree in chosen for part in ast.walk(tree) if isinstance(part, ast.Constant)}
    return {reason for tree in chosen for reason in reasons_in(tree, constants)}, mentioned


def reasons_on_the_page():
    """Those in the tables that come with something to do."""
    found = set()
    for table in re.findall(r"(?:^\|.*\n)+", PAGE.read_text(), re.M):
        head, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines())
        for row in rows if "Reason" in head else ():
            cell = row[head.index("Reason")]
            if "reason of" not in cell and row[0] not in ("True", "Normal"):
                found.update(re.findall(r"`(\w+)`", cell))
    assert {"XID", "Draining", "NameCollision", "DriverMissing", "StaleAssignment"} <= found
    return found


def test_every_reason_in_the_source_has_a_remedy():
    found, _ = reasons_written_by(*WRITERS, "gpuplane/operate")
    assert {"Draining", "GPULost", "XID", "Absent", "StrayPods", "NoReport", "PoolFull"} <= found
    assert sorted(found - NEED_NONE - REMEDIES.keys()) == []


def test_every_reason_on_the_operations_page_is_in_the_source_and_has_a_remedy():
    listed, (_, mentioned) = reasons_on_the_page(), reasons_written_by(*WRITERS)
    assert sorted(listed - REMEDIES.keys()) == []
    assert sorted(listed - mentioned) == []


def test_every_reason_that_a_controller_or_the_agent_writes_is_on_the_operations_page():
    found, mentioned = reasons_written_by(*WRITERS)
    # The second term finds a reason that has a remedy, however the source passes it on.
    written = found | (mentioned & REMEDIES.keys())
    assert sorted(written - set(re.findall(r"`(\w+)`", PAGE.read_text()))) == []


@pytest.mark.parametrize("reason", REMEDIES)
def test_a_remedy_has_commands_in_which_a_name_stays_one_word(reason):
    templates = REMEDIES[reason].steps
    fields = {name: "a; b" for text in templates for _, name, _, _ in Formatter().parse(text) if name}
    steps = Speaker().steps(templates, fields)
    assert steps
    for step, template in zip(steps, templates, strict=True):
        assert len(shlex.split(step.command)) == len(template.partition(" # ")[0].split())


def test_a_command_is_for_the_same_program_and_cluster():
    speaker = Speaker("kubectl gpu", ("--context=my lab",))
    assert (
        speaker.command("gpuplane recheck {device}", device="d") == "kubectl gpu recheck d '--context=my lab'"
    )
    assert (
        speaker.command("kubectl exec p -- gpuplane doctor")
        == "kubectl exec p '--context=my lab' -- gpuplane doctor"
    )


def test_an_unknown_reason_keeps_its_message():
    inquiry = Inquiry(None, Speaker())
    inquiry.add("FromALaterRelease", "do this")
    assert [(cause.message, cause.steps) for cause in inquiry.causes] == [("do this", [])]
