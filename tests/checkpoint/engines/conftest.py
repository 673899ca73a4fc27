import shutil
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import pytest

from tests.checkpoint.engines.rigs import Fake, RealNvidia, StandInAmd, StandInNvidia


@pytest.fixture(scope="session")
def build(tmp_path_factory):
    """Builds a stand-in library once, and returns its folder."""
    if not shutil.which("cc"):
        pytest.skip("no C compiler, to build a stand-in for a vendor's library")

    @cache
    def built(source, name, *flags):
        folder = tmp_path_factory.mktemp("library")
        command = "cc", "-shared", "-fPIC", "-pthread", "-w", "-s", f"-Wl,-soname,{name}", *flags
        subprocess.run([*command, "-o", folder / name, Path(__file__).with_name(source), "-ldl"], check=True)
        return folder

    return built


@pytest.fixture(scope="session")
def amd_plugin(build):
    def folder(seek=None):
        flags = [f"-DPARALLEL={seek}"] if seek else []
        return build("stand_in_amdgpu_plugin.c", "amdgpu_plugin.so", *flags)

    return folder


@pytest.fixture(scope="session")
def nvidia_libraries(build):
    folder = build("stand_in_cuda.c", "libcuda.so.1")
    (folder / "libnvidia-ml.so.1").symlink_to("libcuda.so.1")
    return folder


@pytest.fixture
def place():
    """Shorter than `tmp_path`, for a Unix socket."""
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder).resolve()


@pytest.fixture
def fake(place):
    with Fake(place) as rig:
        yield rig


@pytest.fixture
def nvidia(place, nvidia_libraries):
    with StandInNvidia(place, nvidia_libraries) as rig:
        yield rig


@pytest.fixture
def amd(place, amd_plugin):
    with StandInAmd(place, amd_plugin("fseeko64")) as rig:
        yield rig


@pytest.fixture
def real_nvidia(place):
    from agent.checkpoint.engines.nvidia import FIRST_DRIVER
    from agent.checkpoint.engines.nvidia_cards import survey
    from agent.checkpoint.errors import CheckpointError

    try:
        cards = survey()
    except CheckpointError as error:
        pytest.skip(str(error))
    if cards.driver_branch < FIRST_DRIVER or not cards.by_id or any(c.mig for c in cards.by_id.values()):
        pytest.skip(f"it needs driver {FIRST_DRIVER} or later, and GPUs with MIG off")
    with RealNvidia(place) as rig:
        yield rig
