"""Why a GPU has not got its MIG mode back."""

from collections.abc import Iterator

from gpuplane.api import names
from gpuplane.api.device import Device, is_ignored
from gpuplane.api.node_state import Report
from gpuplane.uninstall.holdings import Holdings
from gpuplane.uninstall.release import former_pool, undo


def mig_blockers(holdings: Holdings, *, planned: bool) -> Iterator[str]:
    """One line for each cause on each node. With `planned`, only what will outlast the release."""
    for node, report in sorted(holdings.reports(), key=lambda each: each[0]):
        devices = {d.status.hardware.uuid: d for d in holdings.devices_on[node] if d.status.hardware}
        waiting: dict[str, list[str]] = {}
        for record in report.original_mig_modes:
            device = devices.get(record.uuid)
            cause = _lasting_cause(holdings, node, report, record.uuid, device)
            if cause or not planned:
                name = device.metadata.name if device else record.uuid
                mode = "on" if record.enabled else "off"
                waiting.setdefault(cause or _silent_agent(holdings, node), []).append(f"{name} (was {mode})")
        for cause, gpus in waiting.items():
            yield f"node {node}: the MIG mode of {', '.join(gpus)} is not restored: {cause}"


def _lasting_cause(holdings: Holdings, node: str, report: Report, uuid: str, device: Device | None) -> str:
    if report.driver_problem:
        return report.driver_problem.message
    gpu = next((gpu for gpu in report.gpus if gpu.hardware.uuid == uuid), None)
    if gpu is None or device is None:
        present = {gpu.hardware.uuid for gpu in report.gpus}
        # The GPUNodeState is the only record of the other GPUs' modes too.
        if any(record.uuid in present - {uuid} for record in report.original_mig_modes):
            return "the GPU is absent; let the node's other GPUs finish first"
        return f"the GPU is absent; if it is gone for good, stop the agent and delete the GPUNodeState {node}"
    if gpu.fault:
        return gpu.fault.message
    if is_ignored(device.metadata):
        return f"the GPU is never touched while it has the label {names.IGNORE_LABEL}=true"
    if device.status.paused:
        return f"other software runs this node's GPUs; see: kubectl describe gpunodestate {node}"
    # Only the kubelet knows which GPU a Pod has. These are the Pods that may have this one.
    pool = former_pool(undo(device, planned=True))
    pods = [pod.metadata for pod in holdings.pods_on[node]]
    if holders := sorted(pod.key for pod in pods if pool in ("", pod.labels[names.POOL_LABEL])):
        return f"it waits for these Pods to end: {', '.join(holders)}"
    return ""


def _silent_agent(holdings: Holdings, node: str) -> str:
    running = [pod for pod in holdings.agents_on[node] if pod.status.phase == "Running"]
    if not running:
        return f"no agent Pod runs there; it needs the chart, and the node's label {names.PRESENT_LABEL}=true"
    agent = running[0].metadata
    return (
        "its agent has not answered, or a process such as DCGM has the GPU open; check the node, and: "
        f"kubectl logs -n {agent.namespace} {agent.name}"
    )
