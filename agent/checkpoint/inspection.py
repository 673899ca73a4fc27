"""`gpuplane checkpoint inspect`: what a checkpoint holds, whether it is sound, and whether it fits here."""

import os
from collections.abc import Mapping
from datetime import datetime
from pathlib import Path

import msgspec

from agent.checkpoint import compatibility, coordinator
from agent.checkpoint.directory import open_checkpoint
from agent.checkpoint.errors import BadInput, CheckpointError, Damaged
from agent.checkpoint.manifest import DEVICE, HOST, VERSION, Gpu, Machine, Manifest, Process
from gpuplane.cli.layout import Column, Page


class Summary(msgspec.Struct, rename="camel"):
    path: str
    version: int
    created: datetime
    machine: Machine
    criu: str
    engine: str | None
    processes: list[Process]
    gpus: list[Gpu]
    buffers: int
    host_bytes: int
    device_bytes: int


class Report(Summary, rename="camel"):
    # Nothing was found to be damaged.
    ok: bool = True
    checksums_read: bool = False
    damage: str | None = None
    fits_here: bool = False
    misfit: str | None = None
    placement: dict[str, str] = {}
    notes: list[str] = []


def summarise(path: Path, manifest: Manifest) -> Summary:
    return Summary(
        # JSON has no way to write a name that is not UTF-8.
        path=os.fsencode(path).decode(errors="backslashreplace"),
        version=VERSION,
        created=manifest.created,
        machine=manifest.machine,
        criu=manifest.criu,
        engine=manifest.engine,
        processes=list(manifest.processes),
        gpus=list(manifest.gpus),
        buffers=len(manifest.buffers),
        host_bytes=sum(file.size for file in manifest.files_in(HOST)),
        device_bytes=sum(file.size for file in manifest.files_in(DEVICE)),
    )


def inspect(source: Path, *, quick: bool, gpus: Mapping[str, str]) -> Report:
    checkpoint = open_checkpoint(source)
    summary = summarise(checkpoint.path, checkpoint.manifest)
    report = Report(**msgspec.structs.asdict(summary), checksums_read=not quick)
    try:
        placement, notes = compatibility.check(checkpoint.manifest, gpus)
    except (BadInput, Damaged):
        raise
    except CheckpointError as error:
        report.misfit = str(error)
    else:
        report.fits_here, report.placement, report.notes = True, dict(placement), list(notes)
    if not quick:
        try:
            coordinator.verify(checkpoint)
        except Damaged as error:
            report.ok, report.damage = False, str(error).encode(errors="backslashreplace").decode()
    return report


def contents(summary: Summary) -> str:
    processes = _count(len(summary.processes), "process", "processes")
    gpus = _count(len(summary.gpus), "GPU", "GPUs")
    return f"{processes} on {gpus} ({_size(summary.host_bytes + summary.device_bytes)})"


def show(report: Report, out: Page) -> None:
    machine = report.machine
    if report.damage:
        state = "damaged"
    else:
        state = "sound" if report.checksums_read else "complete; its checksums were not read"
    if report.buffers:
        device = f"{_size(report.device_bytes)} in {_count(report.buffers, 'buffer', 'buffers')}"
    else:
        device = "within CRIU's images" if report.gpus else "none"
    for name, text in (
        ("Checkpoint", f"{report.path} (format {report.version})"),
        ("Saved", f"{report.created:%Y-%m-%d %H:%M:%S %Z} on {machine.name}"),
        ("With", f"Linux {machine.kernel} on {machine.architecture}, CRIU {report.criu}"),
        ("Engine", report.engine or "none"),
        ("CRIU's images", _size(report.host_bytes)),
        ("Device memory", device),
        ("State", state),
        ("Fits here", "yes" if report.fits_here else f"no: {report.misfit}"),
        *(("Note", note) for note in report.notes),
    ):
        out.prose(text, first=f"{name:<15}")
    out.line()
    processes: list[Column[Process]] = [
        Column("PID", lambda process: str(process.pid), right=True),
        Column("GPU", lambda process: "yes" if process.uses_gpu else "no"),
        Column("COMMAND", lambda process: process.command or "-"),
    ]
    out.table(processes, report.processes)
    if report.gpus:
        out.line()
        gpus: list[Column[Gpu]] = [
            Column("GPU", lambda gpu: gpu.id),
            Column("MODEL", lambda gpu: gpu.model),
            Column("MEMORY", lambda gpu: _size(gpu.memory_bytes), right=True),
            Column("WOULD GO TO", lambda gpu: report.placement.get(gpu.id, "")),
        ]
        out.table(gpus, report.gpus)


def _count(number: int, one: str, many: str) -> str:
    return f"{number:,} {one if number == 1 else many}"


def _size(size: int) -> str:
    for unit, power in ("TiB", 40), ("GiB", 30), ("MiB", 20), ("KiB", 10):
        if size >= 2**power:
            return f"{size / 2**power:.1f} {unit}"
    return _count(size, "byte", "bytes")
