"""`gpuplane csi demo`, as a user runs it."""

import os
import signal
import subprocess
import sys

import pytest

from agent.storage.demo.run import FOLDER
from testbed.storage.scratch import leftovers

pytestmark = pytest.mark.storage


@pytest.fixture
def folder(lun_file):
    # Too long for a socket under it.
    return lun_file.parent / ("""it's "my" $HOME, [a]\\ 日本 """ + "x" * 100)


@pytest.fixture
def start(programs, folder):
    def started():
        return subprocess.Popen(
            [sys.executable, "-m", "gpuplane", "csi", "demo", "--dir", folder],
            env=os.environ | {"PATH": f"{programs}:{os.environ['PATH']}"},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )

    return started


def stop_after(demo, line, number):
    assert any(each.startswith(line) for each in demo.stdout), demo.stderr.read()
    os.killpg(demo.pid, number)
    return demo.communicate()[1], demo.returncode


def test_it_verifies_a_restore_and_leaves_nothing_even_of_a_run_that_was_killed(start, folder):
    folder.mkdir()
    (folder / "lun").write_text("mine")
    stop_after(start(), "Wrote", signal.SIGKILL)
    assert leftovers(folder.parent)

    demo = start()
    output, errors = demo.communicate()
    assert (demo.returncode, errors) == (0, "")
    first, second, restored, kept = (line[-16:] for line in output.splitlines() if "sha256" in line)
    assert first == restored != second == kept
    assert leftovers(folder.parent) == []
    assert [path.read_text() for path in folder.iterdir()] == ["mine"]


def test_ctrl_c_leaves_nothing(start, folder):
    assert stop_after(start(), "Wrote", signal.SIGINT) == ("", 130)
    assert leftovers(folder.parent) == list(folder.iterdir()) == []


def test_it_takes_no_folder_that_is_not_its_own(start, folder):
    (folder / FOLDER).mkdir(parents=True)
    (folder / FOLDER / "notes").touch()
    demo = start()
    assert "give another --dir" in demo.communicate()[1] and demo.returncode == 2
    assert list((folder / FOLDER).iterdir()) == [folder / FOLDER / "notes"]
