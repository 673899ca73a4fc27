"""`sim convert alibaba`, on made-up rows."""

import pytest
from typer.testing import CliRunner

from simulator.cli import app
from simulator.run import run_plan
from simulator.scenario.document import Document
from simulator.scenario.plan import make_plan

PODS = """\
name,cpu_milli,num_gpu,gpu_milli,pod_phase,creation_time,deletion_time,scheduled_time
whole,8000,8,1000,Running,0,600,5
part,1000,1,250,Failed,100,400,100
no-gpu,1000,0,0,Running,100,900,100
never-placed,1000,2,1000,Pending,200,300,
instant,1000,1,1000,Pending,700,700,
"""
NODES = "sn,gpu,model\n" + "a,8,G9\n" * 4 + "b,2,T4\n" * 8 + "c,0,\n"


@pytest.fixture
def convert(write, tmp_path):
    def convert(*flags, pods=PODS):
        arguments = ["convert", "alibaba", write(pods, "pods.csv"), "--dir", tmp_path / "out", *flags]
        return CliRunner().invoke(app, list(map(str, arguments)))

    return convert


@pytest.fixture
def converted(tmp_path):
    return lambda: make_plan(Document(tmp_path / "out" / "scenario.yaml"))


def test_every_gpu_job_runs_as_whole_cards_from_its_creation_to_its_deletion(convert, converted):
    done = convert()
    assert done.exit_code == 0 and "4 GPU jobs" in done.stdout and "at most 11 GPUs" in done.stdout
    plan = converted()
    assert [(p.start, p.units, p.duration) for p in plan.pods] == [
        (0, 8, 600),
        (100, 1, 300),
        (200, 2, 100),
        (700, 1, 0),
    ]
    report = run_plan(plan)
    assert (report.ok, report.pods.succeeded, report.pools["jobs"].peak_used) == (True, 4, 11)
    assert report.queue_wait.max < 1 and "Weng et al." in plan.document.scenario.description


def test_a_smaller_fleet_makes_a_queue(convert, converted):
    assert convert("--gpus", 9).exit_code == 0
    report = run_plan(converted())
    assert (report.devices, report.pods.succeeded, round(report.queue_wait.max)) == (9, 4, 400)


def test_jobs_that_fit_no_node_are_pointed_out(convert):
    assert "largest node: 1" in convert("--gpus", 4).stdout


@pytest.mark.parametrize(("flags", "large", "small"), [([], 4, 8), (["--gpus", 24], 2, 4)])
def test_the_node_list_gives_the_fleet_and_shrinks_in_proportion(
    convert, converted, write, flags, large, small
):
    assert convert("--nodes", write(NODES, "nodes.csv"), *flags).exit_code == 0
    assert sorted((n.model, n.gpus) for n in converted().nodes) == [("G9", 8)] * large + [("T4", 2)] * small


def test_nothing_is_replaced_without_force(convert, tmp_path):
    (tmp_path / "out").mkdir()
    (mine := tmp_path / "out" / "scenario.yaml").write_text("mine")
    done = convert()
    assert done.exit_code == 2 and "--force" in done.stderr
    assert list(mine.parent.iterdir()) == [mine] and mine.read_text() == "mine"
    assert convert("--force").exit_code == 0 and "fleet" in mine.read_text()


@pytest.mark.parametrize(
    ("pods", "expected"),
    [
        (NODES, "pods.csv:1: the header lacks name, num_gpu"),
        (PODS + "x,1,1,1,Running,9,8,\n", "pods.csv:7: deletion_time: is before creation_time"),
        (PODS + "x,1,many,1,Running,1,8,\n", "pods.csv:7: num_gpu: must be a whole number"),
        (PODS.partition("\n")[0], "no row has a num_gpu above 0"),
    ],
)
def test_a_bad_file_names_its_line_and_nothing_is_written(convert, tmp_path, pods, expected):
    done = convert(pods=pods)
    assert done.exit_code == 2 and expected in done.stderr and not (tmp_path / "out").exists()


def test_a_late_part_of_the_trace_starts_at_once(convert, converted):
    header, _, *later = PODS.splitlines()
    convert(pods="\n".join([header, *later]))
    assert [(p.start, p.duration) for p in converted().pods] == [(0, 300), (100, 100), (600, 0)]


def test_the_suggested_command_names_a_file_and_a_file_is_no_folder(convert, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert convert("--dir=-n").stdout.endswith("gpuplane sim run ./-n/scenario.yaml\n")
    refused = convert("--dir=pods.csv")
    assert refused.exit_code == 2 and "is a file; give a folder" in refused.stderr
