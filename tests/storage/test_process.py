"""The flags of `gpuplane csi`, and its processes' checks, probes and metrics."""

import asyncio
import os
import sys

import aiohttp
import pytest
from prometheus_client.parser import text_string_to_metric_families
from typer.testing import CliRunner

from agent.storage import requirements
from agent.storage.cli import app
from agent.storage.qsd.images import MIB
from simulator.live.programs import free_port
from testbed.storage.drivers import Drivers, launcher
from testbed.waiting import eventually

NODE = "node", "--socket=/s", "--node-name=n"


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (NODE, "either --volume-group"),
        ((*NODE, "--file=f", "--volume-group=g"), "either --volume-group"),
        ((*NODE, "--file=f", "--no-watchdog"), "go with --volume-group"),
        ((*NODE, "--volume-group=-g"), "--volume-group"),
        ((*NODE, "--volume-group=g", "--device=sda"), "--device"),
        ((*NODE, "--file=f", "--growth=1Mi"), "--growth"),
        ((*NODE, "--file=f", "--file-size=big"), "--file-size"),
        ((*NODE, "--file=f", "--peer-address=0.0.0.0"), "--peer-address"),
        ((*NODE, "--file=f", "--peer-ports=9-1"), "--peer-ports"),
        ((*NODE, "--file=f", "--export=vhost-user"), "--export"),
        (("controller", "--file=f", f"--socket=/{'s' * 108}"), "--socket"),
        (("demo", f"--dir={__file__}"), "--dir"),
        (("demo", "--dir=d"), "sudo"),
    ],
)
def test_bad_input_is_refused_by_name(arguments, named, monkeypatch):
    # So that nothing starts, whatever gets through.
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    done = CliRunner().invoke(app, arguments, env={"COLUMNS": "200", "TERM": "dumb"})
    assert done.exit_code == 2 and named in done.stderr


@pytest.mark.sockets
async def test_missing_programs_come_with_the_command_that_installs_them():
    class Bare:
        async def has(self, program):
            return not program.startswith(("lvm", "qemu"))

    problem = await requirements.missing_programs(Bare(), requirements.NODE)
    assert problem.endswith("apt-get install lvm2 qemu-utils qemu-system-common")


async def fetch(port, path):
    async with aiohttp.ClientSession() as session, session.get(f"http://127.0.0.1:{port}{path}") as answer:
        return answer.status, await answer.text()


async def metrics(port):
    families = text_string_to_metric_families((await fetch(port, "/metrics"))[1])
    return {
        (sample.name.removeprefix("gpuplane_csi_"), *sample.labels.values()): sample.value
        for family in families
        for sample in family.samples
    }


@pytest.mark.storage
async def test_metrics_follow_the_volumes_and_a_second_driver_is_kept_out(programs, lun_file):
    folder, ports = lun_file.parent, (free_port(), free_port())
    with launcher(programs) as started:
        flags = "--file-size=32Mi", "--growth=16Mi"
        drivers = Drivers(started, lun_file, ["a"], flags, ["--allocation=thin", "--export=fuse"])
        for driver, port in zip(drivers.all, ports, strict=True):
            driver.arguments.append(f"--metrics-address=127.0.0.1:{port}")
        async with drivers.running():
            [caller] = drivers.callers
            claim = await caller.create("one", 64 * MIB, block=True)
            await caller.create("two", 64 * MIB, block=True)
            device = await caller.open(claim)
            assert [(await fetch(port, "/readyz"))[0] for port in ports] == [200, 200]
            lun, node = [await metrics(port) for port in ports]
            names = "group_size_bytes", "group_free_bytes", "provisioned_bytes", "volumes", "snapshots"
            assert [lun[name,] for name in names] == [32 * MIB, 0, 128 * MIB, 2, 0]
            assert (node["staged_volumes", "fuse", "owner"], node["starved_volumes",]) == (1, 0)

            await asyncio.to_thread(flush, device, os.urandom(5 * MIB))

            async def starved():
                return (await metrics(ports[1]))["starved_volumes",]

            assert await eventually(starved) == 1

            for arguments, named in [
                (("controller", f"--socket={folder}/controller.sock"), "another process is serving"),
                (("controller", f"--socket={lun_file}"), "is not a socket"),
                (("node", "--node-name=a", f"--socket={folder}/other.sock"), "another node driver"),
            ]:
                second = await asyncio.create_subprocess_exec(
                    *(sys.executable, "-m", "gpuplane", "csi", *arguments),
                    *(f"--file={lun_file}", f"--state-dir={folder}/a"),
                    stderr=asyncio.subprocess.PIPE,
                )
                assert named in (await second.communicate())[1].decode() and second.returncode == 2
            await caller.close(claim)


def flush(device, data):
    with device.open("r+b") as file:
        file.write(data)
        os.fsync(file.fileno())
