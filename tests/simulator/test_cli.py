"""The executable, in processes of its own."""

import json
import os
import signal
import subprocess
import sys

import pytest

GPUPLANE = [sys.executable, "-m", "gpuplane"]
SCENARIO = """
settings: {deviceApproval: {mode: Automatic}}
fleet: [{model: A100-80GB, nodes: 6}, {model: L4, nodes: 2, labels: {tier: small}}]
pools:
  - {count: 5, gpus: 7}
  - {name: mig, gpus: 9, resource: {unit: MIG, migProfile: 2g.20gb, slicesPerUnit: 2}}
  - {name: auto, deviceAssignment: {autoApproveSelector: {matchLabels: {tier: small}}}}
workloads: [{pool: "*", pods: 9, units: 2, duration: 40}, {pool: mig, pods: 3}]
"""


def gpuplane(*arguments, cwd=None, **environment):
    command = [*GPUPLANE, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, cwd=cwd, env=os.environ | environment)


def test_a_run_prints_a_summary_shows_progress_and_writes_its_report(write, tmp_path):
    done = gpuplane("sim", "run", write(SCENARIO, "[bold]my fleet.yaml"), "--json", "out.json", cwd=tmp_path)
    report = json.loads((tmp_path / "out.json").read_text())
    assert done.returncode == 0 and "GPUs assigned" in done.stderr
    assert all(text in done.stdout for text in ("[bold]my fleet", "OK: no violations", report["digest"]))
    promised = "ok violations nodes devices assignedDevices namespaces pools pods controlPlaneWrites"
    assert report.keys() >= {*promised.split(), "virtualSeconds", "wallSeconds"}
    assert report["pools"]["mig"].keys() >= {"total", "used", "available", "peakUsed"}
    assert report["pods"].keys() == {"created", "running", "pending", "succeeded", "failed", "denied"}


def test_the_same_seed_gives_the_same_digest_in_any_process(write):
    def digest(seed, hash_seed):
        done = gpuplane("sim", "run", write(SCENARIO), "--seed", seed, "-o", "json", PYTHONHASHSEED=hash_seed)
        return json.loads(done.stdout)["digest"]

    assert digest(1, "1") == digest(1, "2") == digest(1, "3") != digest(2, "1")


def test_a_violation_exits_1(write):
    planted = (
        "import gpuplane.controllers.pool.status as s; s.units_of = lambda *_: 1; import gpuplane.__main__"
    )
    done = subprocess.run(
        [sys.executable, "-c", planted, "sim", "run", write(SCENARIO)], capture_output=True, text=True
    )
    assert done.returncode == 1 and "pool mig shows" in done.stdout and "FAILED" in done.stdout


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["scenario.yaml"], "scenario.yaml:1:10: fleet[0]: unknown key 'modle'"),
        (["absent.yaml"], "absent.yaml: cannot be read"),
        (["."], "cannot be read"),
        (["dmeo"], "the nearest is 'demo'"),
        (["--json", "absent/out.json"], "cannot be written"),
        (["--json", "-"], "use -o json"),
        (["good.yaml", "--json", "./good.yaml"], "the run reads this file"),
    ],
)
def test_bad_input_exits_2_with_no_traceback(write, tmp_path, arguments, expected):
    write("fleet: [{modle: L4}]")
    write(SCENARIO, "good.yaml")
    done = gpuplane("sim", "run", *arguments, cwd=tmp_path)
    assert (
        (done.returncode, done.stdout) == (2, "")
        and expected in done.stderr
        and "Traceback" not in done.stderr
    )


def test_ctrl_c_stops_cleanly(tmp_path):
    command = [*GPUPLANE, "sim", "run", "scale-10k", "--json", tmp_path / "out.json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        assert "GPUs discovered" in process.stderr.readline()
        process.send_signal(signal.SIGINT)
        out, err = process.communicate()
    assert (process.returncode, out, list(tmp_path.iterdir())) == (130, "", [])
    assert err.endswith("interrupted; no report was written\n") and "Traceback" not in err


def test_list_shows_the_shipped_scenarios():
    rows = {row["name"]: row for row in json.loads(gpuplane("sim", "list", "-o", "json").stdout)}
    assert (rows["scale-100k"]["gpus"], rows["scale-100k"]["pools"]) == (100_000, 1000)
    table = gpuplane("sim", "list").stdout
    assert all(name in table for name in rows)


@pytest.mark.parametrize("output", ["table", "json"])
def test_a_narrow_encoding_loses_characters_and_not_the_run(write, output):
    path = write(f"fleet: [{{model: L4}}]\npools: [{{name: {'long-' * 12}x, gpus: 1}}]", "é.yaml")
    done = gpuplane("sim", "run", path, "-o", output, LC_ALL="C", PYTHONUTF8="0", PYTHONCOERCECLOCALE="0")
    assert done.returncode == 0 and "Traceback" not in done.stderr


def test_a_reader_that_has_gone_does_not_cost_the_report(write, tmp_path):
    reader, writer = os.pipe()
    os.close(reader)
    command = [*GPUPLANE, "sim", "run", write(SCENARIO), "--json", tmp_path / "out.json"]
    done = subprocess.run(command, stdout=writer, stderr=writer)
    os.close(writer)
    assert done.returncode == 0 and json.loads((tmp_path / "out.json").read_text())["ok"]
