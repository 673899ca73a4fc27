"""The NVML adapter's read-only contract, on the fake and on a real card where there is one."""

import inspect
import re

import pynvml
import pytest

from agent.hardware.host import MountedHost
from agent.hardware.nvml import NvmlHardware
from fakes.nvml.library import FakeNvml
from fakes.nvml.machine import Machine
from fakes.nvml.models import MODELS


@pytest.fixture(params=[*MODELS, pytest.param("real", marks=pytest.mark.gpu)])
def sides(request):
    if request.param == "real":
        nvml, host = pynvml, MountedHost()
    else:
        host = Machine("n1", MODELS[request.param], 2)
        nvml = FakeNvml(host)
    hardware = NvmlHardware(nvml, host)
    if (problem := hardware.survey().driver_problem) and request.param == "real":
        pytest.skip(problem.message)
    yield nvml, hardware
    hardware.close()


def test_a_survey_describes_every_gpu_and_repeats_itself(sides):
    nvml, hardware = sides
    survey = hardware.survey()
    assert len(survey.gpus) == nvml.nvmlDeviceGetCount() > 0
    assert re.fullmatch(r"[\d.]+", survey.driver_version) and survey.boot_id
    for gpu in survey.gpus:
        described = gpu.hardware
        assert gpu.fault is None and described.product and described.pci.vendor == "10de"
        assert re.fullmatch(r"GPU-[0-9a-f-]{36}", described.uuid)
        assert re.fullmatch(r"[0-9a-f]{4}:[0-9a-f]{2}:[0-9a-f]{2}\.\d", described.pci.address)
        assert described.mig.capable == bool(described.mig.types)
    hardware.close()
    assert hardware.survey() == survey


def test_a_known_model_matches_the_fakes_table(sides):
    described = sides[1].survey().gpus[0].hardware
    model = next((m for m in MODELS.values() if m.product == described.product), None)
    if model is None:
        pytest.skip(f"the fake has no {described.product}")
    assert (described.pci.device, described.memory_mib) == (f"{model.pci_device:04x}", model.memory_mib)
    assert {t.name: t.count for t in described.mig.types} == {p.name: p.most for p in model.profiles}


def test_bad_lookups_raise_the_documented_errors(sides):
    nvml, _ = sides
    with pytest.raises(pynvml.NVMLError_InvalidArgument):
        nvml.nvmlDeviceGetHandleByIndex(nvml.nvmlDeviceGetCount())
    with pytest.raises(pynvml.NVMLError_NotFound):
        nvml.nvmlDeviceGetHandleByUUID("GPU-00000000-0000-0000-0000-000000000000")


@pytest.mark.parametrize("name", [name for name in dir(FakeNvml) if name.startswith("nvml")])
def test_each_fake_function_has_pynvmls_signature(name):
    def parameters(function):
        return [
            (p.name, p.default) for p in inspect.signature(function).parameters.values() if p.name != "self"
        ]

    assert parameters(getattr(FakeNvml, name)) == parameters(getattr(pynvml, name))


def test_host_files_are_read_below_their_root(tmp_path):
    (tmp_path / "usr").mkdir()
    (tmp_path / "usr/id").write_text("abc\n")
    (tmp_path / "usr/link").symlink_to("/only/on/the/node")
    host = MountedHost(tmp_path)
    assert (host.read("/usr/id"), host.read("/usr/absent")) == ("abc", "")
    assert host.exists("/usr/link") and not host.exists("/usr/absent")
