"""Bootstrap: the conditions that say whether a node can serve pools."""

from gpuplane.api import names
from gpuplane.api import node_state as api
from gpuplane.api.conditions import Finding, find_condition, set_condition
from gpuplane.api.core import Node
from gpuplane.api.device import ASSIGNED, Device
from gpuplane.api.node_state import GPU_NODE_STATE, NodeState, Problem, Report
from gpuplane.controllers.context import Context
from gpuplane.controllers.node_rules import foreign_owner, is_managed, is_upgrading_driver
from gpuplane.controllers.pool.planner import MIXED_BACKENDS
from gpuplane.kube.queue import WorkQueue


class Bootstrap:
    """Keyed by node."""

    def __init__(self, context: Context) -> None:
        self.queue: WorkQueue[str] = WorkQueue("bootstrap", self._reconcile)
        self._context = context
        context.cache.nodes.on_change(self._on_node)
        context.cache.node_states.on_change(self._on_node_state)
        context.cache.devices.on_change(self._on_device)

    def _on_node(self, old: Node | None, new: Node | None) -> None:
        if new and (not old or _node_inputs(old) != _node_inputs(new)):
            self.queue.add(new.metadata.name)

    def _on_node_state(self, _: NodeState | None, new: NodeState | None) -> None:
        if new and new.status.report:
            self.queue.add(new.metadata.name)

    def _on_device(self, old: Device | None, new: Device | None) -> None:
        before = old and (old.status.node_name, _mixed_backends(old))
        after = new and (new.status.node_name, _mixed_backends(new))
        if before != after and (seen := after or before) and seen[0]:
            self.queue.add(seen[0])

    async def _reconcile(self, name: str) -> None:
        cache, client = self._context.cache, self._context.client
        node, state = cache.nodes.get(name), cache.node_states.get(name)
        report = state and state.status.report
        if not (node and state and report):
            return
        devices = cache.devices_by_node[name]
        listed = {device.status.hardware.pci.address for device in devices if device.status.hardware}
        if any(gpu.hardware.pci.address not in listed for gpu in report.gpus):
            return  # A passing state, not worth a write: the last device to appear brings us back.
        conditions = state.status.conditions
        for type, finding in (_findings(node, report, devices) | _release(node, state, report)).items():
            conditions = set_condition(conditions, type, finding, state.metadata.generation, client.clock)
        if conditions != state.status.conditions:
            patch = {"status": {"conditions": conditions}}
            written = await client.patch_unchanged(
                GPU_NODE_STATE, state.metadata, patch, subresource="status"
            )
            cache.node_states.remember(written, unheard_by=self._on_node_state)


def _node_inputs(node: Node) -> tuple[object, ...]:
    return is_managed(node), foreign_owner(node), is_upgrading_driver(node)


def _release(node: Node, state: NodeState, report: Report) -> dict[str, Finding | None]:
    """Conditions that are there only while they matter. The first is how the agent hears of an upgrade."""
    upgrade = released = None
    if is_upgrading_driver(node):
        upgrade = Finding(
            True,
            "PausedByGPUOperator",
            "the GPU Operator is replacing the driver; the GPUs take no Pods until it has put the node's "
            "nvidia.com/gpu.deploy.* labels back",
        )
    until = state.metadata.annotations.get(names.RELEASE_DRIVER)
    if report.driver_released:
        released = Finding(True, report.driver_released.reason, report.driver_released.message)
    elif obstacle := report.release_obstacle:
        released = Finding(False, obstacle.reason, f"the agent cannot let go: {obstacle.message}")
    elif until and api.release_deadline(until) is None:
        example = "a time with its zone, such as 2026-01-31T12:00:00Z"
        released = Finding(False, "InvalidRequest", f"{names.RELEASE_DRIVER} must be {example}")
    return {api.DRIVER_UPGRADE: upgrade, api.DRIVER_RELEASED: released}


def _mixed_backends(device: Device) -> Problem | None:
    assigned = find_condition(device.status.conditions, ASSIGNED)
    if assigned and assigned.reason == MIXED_BACKENDS:
        return Problem(MIXED_BACKENDS, f"{device.metadata.name} is held back: {assigned.message}")
    return None


def _findings(node: Node, report: Report, devices: list[Device]) -> dict[str, Finding]:
    no_gpus = None if report.gpus else Problem("NoGPUs", "the driver shows no usable GPU on this node")
    unreadable = None
    if report.unreadable:
        unreadable = Problem(
            "UnreadableGPUs", f"NVML cannot identify {report.unreadable} of the GPUs; see the kernel log"
        )
    disabled = None
    if not is_managed(node):
        disabled = Problem("NodeDisabled", f"remove the node's label {names.ENABLED_LABEL}=false")
    foreign = foreign_owner(node)
    by_name = sorted(devices, key=lambda device: device.metadata.name)
    conflict = foreign or next(filter(None, map(_mixed_backends, by_name)), None)
    blocker = disabled or report.driver_problem or report.toolkit_problem or foreign
    blocker = blocker or report.driver_released or no_gpus
    return {
        api.INVENTORY_COMPLETE: _unless(report.driver_problem or unreadable, "AllGPUsListed"),
        api.DRIVER_READY: _unless(report.driver_problem, "DriverLoaded"),
        api.TOOLKIT_READY: _unless(report.toolkit_problem, "ToolkitFound"),
        api.READY_FOR_POOLING: _unless(blocker, "Ready"),
        api.BACKEND_CONFLICT: (
            Finding(True, conflict.reason, conflict.message) if conflict else Finding(False, "NoConflict")
        ),
    }


def _unless(problem: Problem | None, reason: str) -> Finding:
    return Finding(False, problem.reason, problem.message) if problem else Finding(True, reason)
