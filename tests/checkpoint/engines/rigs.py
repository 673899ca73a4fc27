"""For each engine, a machine with its GPUs and a job on them."""

import os
import shutil
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import msgspec
import psutil

from agent.checkpoint.engines.amd import AmdEngine
from tests.checkpoint.engines import stepping_job
from tests.checkpoint.engines.apart import EngineApart
from tests.checkpoint.lab import until
from tests.checkpoint.samples import manifest_of, process

GPUPLANE = Path(sys.executable).with_name("gpuplane")
REPOSITORY = Path(__file__).resolve().parents[3]


def manifest_for(usage, pids, **changes):
    fields = {"processes": tuple(map(process, pids)), "gpus": tuple(usage.gpus), "buffers": (), "files": ()}
    return manifest_of(engine_state=msgspec.Raw(usage.state), **fields | changes)


class Rig(ExitStack):
    engine: str

    def __init__(self, folder):
        super().__init__()
        self.folder, self.saved = folder, folder / "saved"
        self.environment = {**os.environ, "PYTHONPATH": f"{REPOSITORY}:{folder}"}
        # A save asks every engine, so every rig keeps clear of a fake GPU that runs on the machine.
        self.environment["GPUPLANE_FAKE_GPU"] = str(folder / "gpu.sock")
        self.pids = []

    def open_engine(self):
        return self.enter_context(EngineApart(self.engine, self.environment))

    def run(self, *arguments, before=()):
        command = [*before, GPUPLANE, "checkpoint", *arguments]
        return subprocess.run(command, env=self.environment, capture_output=True, text=True, timeout=300)

    def spawn(self, *command, log):
        with (self.folder / log).open("a") as output:
            streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
            child = subprocess.Popen(command, env=self.environment, start_new_session=True, **streams)
        self.callback(child.wait)
        self.callback(child.kill)
        return child

    def start(self, *command, ready):
        self._root = self.spawn(*command, log="job.log")
        self.callback(self.kill_job)
        until(lambda: ready() or self._root.poll() is not None)
        assert self._root.poll() is None, self.job_log()
        self.pids = [self._root.pid, *(child.pid for child in psutil.Process(self._root.pid).children())]
        return self.pids

    def job_log(self):
        return (self.folder / "job.log").read_text()

    def job_processes(self):
        """The first ones or their restored selves, and nothing else that has taken their ids."""
        found = []
        for pid in self.pids:
            with suppress(psutil.NoSuchProcess):
                if str(self.folder) in " ".join((candidate := psutil.Process(pid)).cmdline()):
                    found.append(candidate)
        return found

    def kill_job(self):
        for each in self.job_processes():
            with suppress(psutil.NoSuchProcess):
                each.kill()

    def wait_for_end(self):
        self._root.wait(120)
        until(lambda: not any(map(psutil.pid_exists, self.pids)))


class SteppingRig(Rig):
    def start_stepping(self, kind, places):
        self._told = [self.folder / f"told-{rank}" for rank in range(len(places))]
        self._expected = [stepping_job.step(bytes([rank])) for rank in range(len(places))]
        command = sys.executable, stepping_job.__file__, self.folder, kind, *map(str, places)
        return self.start(*command, ready=lambda: all(told.exists() for told in self._told))

    def ask(self):
        for rank, told in enumerate(self._told):
            told.unlink()
            (self.folder / f"asked-{rank}").touch()

    def answer(self):
        """Checks each process's step, and returns where its memory is."""
        until(lambda: all(told.exists() for told in self._told) or len(self.job_processes()) < len(self.pids))
        assert all(told.exists() for told in self._told), self.job_log()
        digests, places = zip(*(told.read_text().split() for told in self._told), strict=True)
        self._expected = list(map(stepping_job.step, self._expected))
        assert list(digests) == list(map(stepping_job.digest, self._expected))
        return list(places)

    def computes_rightly(self):
        self.ask()
        return self.answer()


class RealNvidia(SteppingRig):
    engine = "nvidia"

    def start_job(self, ordinals=(0, 0)):
        return self.start_stepping("cuda", ordinals)


def uuid(number):
    # With a zero byte and bytes above 127, which a careless conversion would lose.
    return f"GPU-{number:02x}00fe80-1234-5678-9abc-def012345678"


class StandInNvidia(RealNvidia):
    def __init__(self, folder, library):
        super().__init__(folder)
        self.driver = folder / "driver"
        self.driver.mkdir()
        self.environment |= {"STAND_IN_DRIVER": str(self.driver), "LD_LIBRARY_PATH": str(library)}
        self.set("version", "580.65.06")
        self.install(0, 1, 2)

    def set(self, name, text=""):
        (self.driver / name).write_text(str(text))

    def install(self, *numbers, mib=1024, mig=(), lost=(), small=()):
        lines = (
            f"{uuid(n)} {mib * (n not in lost)} {int(n in mig)} NVIDIA {'L4' if n in small else 'H100'}\n"
            for n in numbers
        )
        self.set("gpus", "".join(lines))

    def calls(self):
        log = self.driver / "calls"
        return [line.split()[0] for line in log.read_text().splitlines()] if log.exists() else []

    def start_job(self, ordinals=(0, 1)):
        return super().start_job(ordinals)

    def swap_gpus(self, *, alike):
        self.install(4, 5, 6, small=() if alike else (4, 5, 6))


def amd_engine():
    return AmdEngine(Path(os.environ["STAND_IN_ROOT"]))


class StandInAmd(SteppingRig):
    engine = "amd-stand-in"

    def __init__(self, folder, plugins):
        super().__init__(folder)
        self.nodes = folder / "sys/class/kfd/kfd/topology/nodes"
        self.environment |= {"STAND_IN_ROOT": str(folder), "CRIU_LIBS_DIR": str(plugins)}
        self._write("dev/kfd", "")
        self._write("rig-1.dist-info/METADATA", "Name: rig\nVersion: 1\n")
        points = f"[gpuplane.checkpoint_engines]\n{self.engine} = {__name__}:amd_engine\n"
        self._write("rig-1.dist-info/entry_points.txt", points)
        self.install({}, {})

    def _write(self, name, content):
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        lines = content if isinstance(content, str) else "".join(f"{k} {v}\n" for k, v in content.items())
        (self.folder / name).write_text(lines)

    def install(self, *gpus, first_id=0x1000):
        """Each GPU is how it differs from an MI210. Node 0 is the CPU, and `peer` names another node."""
        shutil.rmtree(self.nodes, ignore_errors=True)
        self._write(self.nodes / "0/gpu_id", "0\n")
        self._write(self.nodes / "0/properties", {"cpu_cores_count": 64})
        (self.nodes / "0/io_links").mkdir()
        for number, changes in enumerate(gpus, 1):
            node = self.nodes / str(number)
            gpu = {"vendor_id": 0x1002, "device_id": 0x740F, "simd_count": 416, "fw_version": 70} | changes
            bank = {"heap_type": gpu.pop("heap_type", 1), "size_in_bytes": gpu.pop("vram", 64 * 2**30)}
            self._write(node / "io_links/0/properties", {"type": 2, "node_to": 0})
            if "peer" in gpu:
                self._write(node / "io_links/1/properties", {"type": 11, "node_to": gpu.pop("peer")})
            self._write(node / "gpu_id", f"{first_id + number}\n")
            self._write(node / "mem_banks/0/properties", bank)
            self._write(node / "properties", gpu)

    def start_job(self):
        return self.start_stepping("holding", [self.folder / "dev/kfd"] * 2)

    def swap_gpus(self, *, alike):
        self.install(*[{} if alike else {"device_id": 0x74A1}] * 2, first_id=0x2000)


class Fake(Rig):
    engine = "fake"
    # What an uninterrupted run prints.
    _result = None

    def __init__(self, folder):
        super().__init__(folder)
        self._hold = folder / "hold"
        self._job = "sample-job", "--host-mib=1", "--device-mib=1", "--processes=2", "--steps=5", "--pace=0"
        self._serve("--name=old")

    def _serve(self, *options):
        (self.folder / "gpu.log").unlink(missing_ok=True)
        self._gpu = self.spawn(GPUPLANE, "checkpoint", "fake-gpu", *options, log="gpu.log")
        until(lambda: "ready" in (self.folder / "gpu.log").read_text())

    def start_job(self):
        self._hold.touch()
        command = GPUPLANE, "checkpoint", *self._job, f"--hold={self._hold}"
        return self.start(*command, ready=lambda: "ready" in self.job_log())

    def computes_rightly(self):
        self._hold.unlink()
        until(lambda: not self.job_processes())
        Fake._result = Fake._result or self.run(*self._job).stdout.splitlines()[-1]
        return self.job_log().splitlines()[-1] == Fake._result

    def swap_gpus(self, *, alike):
        self._gpu.terminate()
        self._gpu.wait()
        self._serve("--name=new", *(() if alike else ["--model=Other"]))
