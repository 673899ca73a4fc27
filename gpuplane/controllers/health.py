"""What an agent's report says of one device's health."""

from msgspec.structs import replace

from gpuplane.api.conditions import Finding, find_condition, set_condition
from gpuplane.api.device import GPU_DEVICE, HEALTHY, INSTANCE_FAULTED, RESTORED, Device, DeviceStatus
from gpuplane.api.meta import ObjectMeta
from gpuplane.api.node_state import GpuReport, Report
from gpuplane.clock import Clock
from gpuplane.kube.events import EventRecorder

ABSENT = "Absent"
_VALIDATED = Finding(True, "Validated")


def with_health(
    metadata: ObjectMeta, status: DeviceStatus, gpu: GpuReport | None, report: Report | None, clock: Clock
) -> DeviceStatus:
    conditions = set_condition(status.conditions, HEALTHY, _health(gpu, report), metadata.generation, clock)
    unrestored = (
        Finding(False, gpu.unrestored.reason, gpu.unrestored.message) if gpu and gpu.unrestored else None
    )
    rechecks = report.rechecks if report else ()
    seen = gpu or (report.about(status.hardware.uuid) if report and status.hardware else None)
    return replace(
        status,
        conditions=set_condition(conditions, RESTORED, unrestored, metadata.generation, clock),
        faults=(seen.faults or None) if seen else None,
        holders=(seen.holders or None) if seen else None,
        rechecked=next((r.token for r in rechecks if r.device == metadata.name), None) if rechecks else None,
    )


async def announce(events: EventRecorder, old: Device, new: DeviceStatus) -> None:
    """An Event for each new fault of the GPU itself. A broken driver is the node's, and has its condition."""
    earlier = old.status.faults or ()
    for fault in new.faults or ():
        if fault not in earlier:
            await events.warn(GPU_DEVICE, old.metadata, fault.reason, fault.message)
    before, after = find_condition(old.status.conditions, HEALTHY), find_condition(new.conditions, HEALTHY)
    if before is None or after is None or before.reason == after.reason:
        return
    if after.reason == ABSENT:
        await events.warn(GPU_DEVICE, old.metadata, after.reason, after.message)
    elif after.status == "True" and (earlier or before.reason == ABSENT):
        await events.inform(GPU_DEVICE, old.metadata, "Recovered", "the GPU has passed validation")


def _health(gpu: GpuReport | None, report: Report | None) -> Finding:
    if report is None:
        return Finding(None, "NoReport", "the node's agent has not reported; check that it runs there")
    if problem := report.driver_problem:
        return Finding(False, problem.reason, problem.message)
    if gpu is None:
        return Finding(
            False,
            ABSENT,
            "the driver shows no GPU in this slot; if it is gone for good, delete this GPUDevice",
        )
    if gpu.fault:
        return Finding(False, gpu.fault.reason, _story(gpu, gpu.fault.message))
    if report.toolkit_problem:
        return Finding(None, report.toolkit_problem.reason, report.toolkit_problem.message)
    if gpu.faults:
        return Finding(
            False, INSTANCE_FAULTED, _story(gpu, f"{gpu.faults[0].message}. Other instances serve")
        )
    if gpu.notice:
        return Finding(True, gpu.notice.reason, gpu.notice.message)
    return _VALIDATED


def _story(gpu: GpuReport, cause: str) -> str:
    parts = [f"since {gpu.faults[0].since}: {cause}" if gpu.faults else cause]
    if len(gpu.faults) > 1:
        parts.append(f"status.faults lists all {len(gpu.faults)}")
    if gpu.holders:
        parts.append(f"Held by {', '.join(gpu.holders[:3])}{' and others' if gpu.holders[3:] else ''}")
    return ". ".join(parts)
