"""The checks. They ask what the agent would ask, and change nothing."""

import asyncio
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple

from agent.cdi.folder import SpecFolder
from agent.cdi.source import EditSource
from agent.engines.hami.folder import HamiFolder
from agent.hardware.backends import HardwareBackend
from agent.hardware.interface import GpuHardware, Partition, Survey
from agent.kubelet import calls
from agent.kubelet.directory import KubeletDirectory
from agent.obstacle import Obstacle
from agent.own_thread import on_own_thread
from gpuplane.api.node_state import Problem

SURVEY_SECONDS = 120.0

_BE_ROOT = "run as root and, in a Pod, mount the kubelet's directories"
_FIND_KUBELET = "check that the kubelet runs, and that --kubelet-dir is its root directory"


class Result(StrEnum):
    OK = "ok"
    MISSING = "missing"
    SKIPPED = "skipped"


class Finding(NamedTuple):
    check: str
    result: Result
    # If something is missing: the cause and the remedy.
    message: str
    reason: str = ""


class Cdi(NamedTuple):
    source: EditSource
    folder: SpecFolder


def examine(
    backend: HardwareBackend,
    directory: KubeletDirectory,
    cdi: Cdi | None = None,
    hami: HamiFolder | None = None,
    *,
    dra: bool = False,
) -> list[Finding]:
    survey = _survey(backend.hardware)
    return [
        *_hardware(backend, survey),
        *(_cdi(cdi, survey) if cdi else ()),
        *(_hami(hami) if hami else ()),
        _writable("plugin-directory", directory, directory.plugins),
        *([_writable("dra-registry", directory, directory.registry)] if dra else ()),
        *asyncio.run(_sockets(directory)),
    ]


def _verdict(check: str, problem: Problem | None, otherwise: str = "") -> Finding:
    if problem:
        return Finding(check, Result.MISSING, problem.message, problem.reason)
    return Finding(check, Result.OK, otherwise)


def _hardware(backend: HardwareBackend, survey: Survey | None) -> Iterator[Finding]:
    if survey is None:
        hung = f"NVML gave no answer in {SURVEY_SECONDS:g} s; see the kernel log, and reboot the node"
        yield _verdict("driver", Problem("DriverStuck", hung))
        for check in ("gpus", "toolkit", "device-files", "mig-privilege"):
            yield Finding(check, Result.SKIPPED, "the driver is stuck")
        return
    no_driver = "needs the driver"
    yield _verdict("driver", survey.driver_problem, f"version {survey.driver_version}")
    yield Finding("gpus", Result.SKIPPED, no_driver) if survey.driver_problem else _gpus(survey)
    yield _verdict("toolkit", survey.toolkit_problem, "installed")
    if survey.driver_problem and survey.driver_problem.reason == "DriverMissing":
        yield Finding("device-files", Result.SKIPPED, no_driver)
    else:
        yield _verdict("device-files", backend.device_access(), "accessible")
    if any(gpu.hardware.mig.capable for gpu in survey.gpus):
        yield _verdict("mig-privilege", backend.mig_privilege(), "granted")
    else:
        yield Finding(
            "mig-privilege", Result.SKIPPED, no_driver if survey.driver_problem else "no GPU has MIG"
        )


def _survey(hardware: GpuHardware) -> Survey | None:
    """On a thread that is not waited for at exit: a driver that hangs is one of the things to find."""

    def survey() -> Survey:
        found = hardware.survey()
        with suppress(Obstacle):  # The process's exit lets go of the driver too.
            hardware.close()
        return found

    try:
        return on_own_thread(survey).result(SURVEY_SECONDS)
    except TimeoutError:
        return None


def _gpus(survey: Survey) -> Finding:
    problems = [
        Problem(gpu.fault.reason, f"{gpu.hardware.pci.address}: {gpu.fault.message}")
        for gpu in survey.gpus
        if gpu.fault
    ]
    if survey.unreadable:
        unreadable = f"the driver cannot identify {survey.unreadable} of its GPUs; see the kernel log"
        problems.append(Problem("Unreadable", unreadable))
    if problems:
        return _verdict("gpus", Problem(problems[0].reason, "\n".join(p.message for p in problems)))
    if not survey.gpus:
        remedy = "check that lspci lists them and, in a Pod, that the container is privileged"
        return _verdict("gpus", Problem("NoGPUs", f"the driver sees no GPU; {remedy}"))
    products = Counter(gpu.hardware.product for gpu in survey.gpus)
    return _verdict("gpus", None, ", ".join(f"{count} x {product}" for product, count in products.items()))


def _cdi(cdi: Cdi, survey: Survey | None) -> Iterator[Finding]:
    if survey is None or survey.driver_problem:
        yield Finding("cdi-source", Result.SKIPPED, "needs the driver")
    else:
        try:
            mounts = len(cdi.source.driver(survey.driver_version).mounts)
            cdi.source.nodes(
                [Partition(gpu.hardware.uuid, minor=gpu.minor) for gpu in survey.gpus if not gpu.fault]
            )
        except Obstacle as obstacle:
            yield _verdict("cdi-source", obstacle.problem)
        else:
            yield _verdict("cdi-source", None, f"{mounts} files of driver {survey.driver_version}")
    try:
        cdi.folder.require_writable()
    except Obstacle as obstacle:
        yield _verdict("cdi-directory", obstacle.problem)
    else:
        yield _verdict("cdi-directory", None, f"{cdi.folder.path} is writable")


def _hami(folder: HamiFolder) -> Iterator[Finding]:
    for check, probe, found in (
        ("hami-library", folder.read_library, f"{folder.library} is a shared library"),
        ("hami-directory", folder.require_writable, f"{folder.root} is writable"),
    ):
        try:
            probe()
        except Obstacle as obstacle:
            yield _verdict(check, obstacle.problem)
        else:
            yield _verdict(check, None, found)


def _writable(check: str, directory: KubeletDirectory, folder: Path) -> Finding:
    try:
        directory.require_writable(folder)
    except OSError as error:
        return _verdict(check, _kubelet_problem(error))
    return _verdict(check, None, f"{folder} is writable")


async def _sockets(directory: KubeletDirectory) -> list[Finding]:
    return list(await asyncio.gather(_registration(directory), _pod_resources(directory)))


async def _registration(directory: KubeletDirectory) -> Finding:
    try:
        await calls.greet(directory.registration)
    except OSError as error:
        return _verdict("kubelet-registration", _kubelet_problem(error))
    return _verdict("kubelet-registration", None, f"{directory.registration} answers")


async def _pod_resources(directory: KubeletDirectory) -> Finding:
    try:
        await calls.list_pods(directory)
    except OSError as error:
        return _verdict("kubelet-pod-resources", _kubelet_problem(error))
    return _verdict("kubelet-pod-resources", None, f"{directory.pod_resources} answers")


def _kubelet_problem(error: OSError) -> Problem:
    if isinstance(error, PermissionError):
        return Problem("NoPermission", f"{error}; {_BE_ROOT}")
    return Problem("KubeletUnavailable", f"{error}; {_FIND_KUBELET}")
