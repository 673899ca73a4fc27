"""`--html` and `--json` are checked before a run, and written after it."""

import json
from pathlib import Path

import pytest

from simulator.destinations import check_destinations
from simulator.scenario.source import ScenarioError
from tests.simulator.test_cli import gpuplane


@pytest.mark.parametrize(
    ("html", "expected"),
    [
        ("-", "--html takes a file"),
        ("absent/out.html", "--html absent/out.html: cannot be written"),
        (".", "cannot be written"),
        ("x" * 5000, "cannot be written"),
        ("scenario.yaml", "the run reads this file"),
        ("folder/../out.json", "--json writes this file"),
    ],
    ids=lambda value: value[:20],
)
def test_a_page_that_would_be_lost_or_destroy_a_file_is_refused(html, expected, write, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "folder").mkdir()
    with pytest.raises(ScenarioError, match=expected):
        check_destinations({"--json": Path("out.json"), "--html": Path(html)}, inputs=[write("")])


def test_a_run_that_misses_an_expectation_still_writes_its_page(write, tmp_path):
    scenario = write("fleet: [{model: L4}]\npools: [{name: a, gpus: 1}]\nexpect: {writes: 1}")
    done = gpuplane("sim", "run", scenario, "--html", "out.html", "-o", "json", cwd=tmp_path)
    page = (tmp_path / "out.html").read_text()
    assert done.returncode == 1 and "<title>FAILED: scenario, seed" in page
    assert json.loads(done.stdout)["digest"] in page
