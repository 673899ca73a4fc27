"""Inventory: a GPUDevice for each GPU that an agent reports, with its hardware and health."""

from collections.abc import Iterator
from operator import attrgetter

from msgspec.structs import replace

from gpuplane.api import names
from gpuplane.api.conditions import find_condition
from gpuplane.api.core import NODE, Node
from gpuplane.api.device import GPU_DEVICE, HEALTHY, RESTORED, Device, DeviceStatus, Hardware, is_ignored
from gpuplane.api.meta import ObjectMeta
from gpuplane.api.node_state import GpuReport, NodeState, Report
from gpuplane.api.pool import PoolClaim
from gpuplane.controllers.context import Context
from gpuplane.controllers.health import announce, with_health
from gpuplane.controllers.node_rules import is_managed, selects_gpu
from gpuplane.controllers.pool.planner import Planner
from gpuplane.controllers.settings import ApprovalMode
from gpuplane.kube.queue import WorkQueue, attempt_all
from gpuplane.tasks import Work

_own_status = attrgetter(
    "node_name", "inventory_id", "hardware", "managed", "auto_attach", "faults", "holders", "rechecked"
)


class Inventory:
    """Keyed by node. It never deletes: devices outlive a broken driver, and go with their Node."""

    def __init__(self, context: Context, planner: Planner) -> None:
        self.queue: WorkQueue[str] = WorkQueue("inventory", self._reconcile)
        self._context = context
        self._planner = planner
        context.cache.nodes.on_change(self._on_node)
        context.cache.node_states.on_change(self._on_node_state)
        context.cache.devices.on_change(self._on_device)

    def _on_node(self, old: Node | None, new: Node | None) -> None:
        if new and (not old or old.metadata.labels != new.metadata.labels):
            self.queue.add(new.metadata.name)

    def _on_node_state(self, old: NodeState | None, new: NodeState | None) -> None:
        if (state := new or old) and not _same_findings(old, new):
            self.queue.add(state.metadata.name)

    def _on_device(self, old: Device | None, new: Device | None) -> None:
        if old and new and _same_own_fields(old, new):
            return
        for device in (old, new):
            if device and device.status.node_name:
                self.queue.add(device.status.node_name)

    async def _reconcile(self, name: str) -> None:
        if node := self._context.cache.nodes.get(name):
            await attempt_all(self._steps(node))

    def _steps(self, node: Node) -> Iterator[Work]:
        cache, name = self._context.cache, node.metadata.name
        report = cache.report(name)
        gpus = {names.device_name(name, gpu.hardware.pci.address): gpu for gpu in (report or Report()).gpus}
        if missing := {key: gpu.hardware for key, gpu in gpus.items() if not cache.devices.get(key)}:
            takers = self._takers(node, missing)
            for key, hardware in missing.items():
                yield self._create(key, node, hardware, takers.get(key))
        for key in dict.fromkeys([*gpus, *(d.metadata.name for d in cache.devices_by_node[name])]):
            if device := cache.devices.get(key):
                yield self._describe(device, node, gpus.get(key), report)

    def _takers(self, node: Node, missing: dict[str, Hardware]) -> dict[str, PoolClaim | None]:
        """A device that a pool takes automatically is born annotated, which saves a write."""
        if self._context.settings.device_approval.mode is ApprovalMode.MANUAL:
            return {}
        devices = self._context.cache.devices_by_node[node.metadata.name]
        for name, hardware in missing.items():
            metadata = ObjectMeta(name, labels=_labels(node, hardware))
            devices.append(Device(metadata, self._status(Device(metadata), node, hardware)))
        return {
            placement.device.metadata.name: placement.taker for placement in self._planner.plan(node, devices)
        }

    async def _create(self, name: str, node: Node, hardware: Hardware, taker: PoolClaim | None) -> None:
        fields = {"labels": _labels(node, hardware), "ownerReferences": [NODE.reference(node.metadata)]}
        if taker:
            fields["annotations"] = {taker.annotation: taker.name}
        manifest = GPU_DEVICE.manifest(name, metadata=fields)
        self._context.remember_device(await self._context.client.create(GPU_DEVICE, manifest))

    async def _describe(
        self, device: Device, node: Node, gpu: GpuReport | None, report: Report | None
    ) -> None:
        hardware = gpu.hardware if gpu else device.status.hardware
        if hardware is None:
            return
        labels = _labels(node, hardware)
        if not labels.items() <= device.metadata.labels.items():
            device = await self._context.patch_device(device, labels=labels)
        status = self._status(device, node, hardware)
        status = with_health(device.metadata, status, gpu, report, self._context.client.clock).with_state()
        if status != device.status:
            await self._context.write_device_status(device, status, unheard_by=self._on_device)
            await announce(self._context.events, device, status)

    def _status(self, device: Device, node: Node, hardware: Hardware) -> DeviceStatus:
        managed = is_managed(node) and not is_ignored(device.metadata)
        approval = self._context.settings.device_approval
        approved = approval.mode is ApprovalMode.AUTOMATIC or (
            approval.mode is ApprovalMode.SELECTOR
            and selects_gpu(approval.selector, device.metadata.labels, node)
        )
        return replace(
            device.status,
            node_name=node.metadata.name,
            inventory_id=names.inventory_id(node.metadata.name, hardware.pci.address),
            managed=managed,
            auto_attach=managed and approved,
            hardware=hardware,
        )


def _labels(node: Node, hardware: Hardware) -> dict[str, str]:
    return {
        names.NODE_LABEL: names.node_label_value(node.metadata.name),
        names.PRODUCT_LABEL: names.product_label_value(hardware.product),
    }


def _same_findings(old: NodeState | None, new: NodeState | None) -> bool:
    before, after = old.status.report if old else None, new.status.report if new else None
    return before == after or _findings(before) == _findings(after)


def _findings(report: Report | None) -> tuple[object, ...] | None:
    """A report without its offers, which are the pool controller's concern."""
    if report is None:
        return None
    gpus = [(g.hardware, g.fault, g.faults, g.notice, g.holders, g.unrestored) for g in report.gpus]
    return report.driver_problem, report.toolkit_problem, report.rechecks, report.missing, gpus


def _same_own_fields(old: Device, new: Device) -> bool:
    before, after = old.status, new.status
    return (
        _own_status(before) == _own_status(after)
        and (before.state is after.state or after.with_state() is after)
        and old.metadata.labels == new.metadata.labels
        and find_condition(before.conditions, HEALTHY) == find_condition(after.conditions, HEALTHY)
        and find_condition(before.conditions, RESTORED) == find_condition(after.conditions, RESTORED)
    )
