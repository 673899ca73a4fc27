"""Releases every GPU, and waits until nothing of gpuplane's is left on the nodes."""

import asyncio
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from gpuplane.api.device import ASSIGNED, Device, assignments
from gpuplane.api.meta import ObjectMeta
from gpuplane.controllers.pool.taints import taint_patch
from gpuplane.kube.client import Client
from gpuplane.kube.errors import ApiError, Conflict, NotFound
from gpuplane.kube.informer import Informer
from gpuplane.tasks import TaskScope, run_together
from gpuplane.uninstall.blockers import mig_blockers
from gpuplane.uninstall.holdings import Holdings, is_our_finalizer
from gpuplane.uninstall.release import RELEASED, Changes, needs_release, release, undo

WRITERS = 16
LOOK_SECONDS = 1.0
PROGRESS_SECONDS = 5.0
# With no change for this long, what is left to the controller or an agent is not going to be done.
PATIENCE_SECONDS = 15.0
# Sending the same again cannot help.
_REFUSALS = (400, 401, 403, 422)


class Remaining(msgspec.Struct, frozen=True, rename="camel"):
    # Assigned, or open to automatic assignment.
    gpus_to_release: int = 0
    gpus_in_pools: int = 0
    gpus_offered: int = 0
    mig_modes: int = 0
    tainted_nodes: int = 0
    finalized_objects: int = 0
    device_classes: int = 0
    resource_slices: int = 0
    dra_pods: int = 0

    def __str__(self) -> str:
        counts = {
            "GPUs to release": self.gpus_to_release,
            "GPUs in pools": self.gpus_in_pools,
            "GPUs offered to kubelets": self.gpus_offered,
            "MIG modes to restore": self.mig_modes,
            "nodes to untaint": self.tainted_nodes,
            "objects with our finalizers": self.finalized_objects,
            "DeviceClasses": self.device_classes,
            "ResourceSlices": self.resource_slices,
            "Pods on DRA pools": self.dra_pods,
        }
        return ", ".join(f"{what}: {count:,}" for what, count in counts.items() if count) or "nothing"

    @property
    def harmless(self) -> bool:
        """An agent that is gone never takes its offers out of its report, but they went with it."""
        return replace(self, gpus_offered=0) == Remaining()


class Outcome(msgspec.Struct, frozen=True, rename="camel"):
    finished: bool
    found: Remaining
    remaining: Remaining
    blockers: list[str]
    # They keep their GPUs until they end.
    running_pods: list[str]
    # For each GPUDevice released, by this run or an earlier one: the annotations that put it back.
    undo: dict[str, Changes]
    # The DRA pools that are marked as released, as name or namespace/name.
    released_pools: list[str]
    # False without the CRDs, as the modes to give back went with them.
    mig_modes_checked: bool


class _Write(NamedTuple):
    informer: Informer[Any]
    seen: ObjectMeta
    # None deletes the object.
    patch: Mapping[str, Any] | None
    subresource: str = ""

    @property
    def subject(self) -> str:
        return f"{self.informer.kind.name} {self.seen.key}"


async def uninstall(
    client: Client, *, dry_run: bool, timeout: float, progress: Callable[[str], None]
) -> Outcome:
    """Raises `ApiError` or `TimeoutError` if the cluster cannot be read, before any change."""
    deadline = asyncio.get_running_loop().time() + timeout
    holdings = Holdings(client)
    removal = _Removal(client, holdings)
    async with TaskScope() as scope:
        progress("Reading the cluster")
        async with asyncio.timeout_at(deadline):
            await holdings.read(scope)
        found = removal.remaining()
        if not dry_run:
            scope.spawn(removal.narrate(progress))
            with suppress(TimeoutError):
                async with asyncio.timeout_at(deadline):
                    await removal.run()
        return removal.outcome(found, planned=dry_run)


class _Removal:
    def __init__(self, client: Client, holdings: Holdings) -> None:
        self._client = client
        self._holdings = holdings
        # The last failure of each object that could not be written.
        self._failures: dict[str, ApiError] = {}

    async def run(self) -> None:
        loop = asyncio.get_running_loop()
        last, changed_at = None, loop.time()
        while True:
            # Free GPUs first, or one would take the seat that a released one leaves.
            await self._write(self._releases(assigned=False))
            await self._write(self._releases(assigned=True))
            await self._write(self._pool_releases())
            await self._write(self._finalizers())
            remaining = self.remaining()
            if remaining == Remaining():
                return
            if remaining != last:
                last, changed_at = remaining, loop.time()
            elif loop.time() - changed_at >= PATIENCE_SECONDS:
                await self._write(self._in_the_controllers_place())
                if self.remaining() == remaining and (remaining.harmless or self._any_refused()):
                    return
            await asyncio.sleep(LOOK_SECONDS)

    async def narrate(self, progress: Callable[[str], None]) -> None:
        last, told = None, None
        while True:
            remaining = self.remaining()
            if remaining != last:
                progress(f"Left: {remaining}")
            elif remaining != told:
                told = remaining
                for line in abridged(self._blockers(planned=True)):
                    progress(line)
            last = remaining
            await asyncio.sleep(PROGRESS_SECONDS)

    def remaining(self) -> Remaining:
        holdings = self._holdings
        reports = [report for _, report in holdings.reports()]
        return Remaining(
            gpus_to_release=sum(map(needs_release, holdings.devices.values())),
            gpus_in_pools=sum(device.status.pool_ref is not None for device in holdings.devices.values()),
            gpus_offered=sum(
                bool(gpu.offer and not gpu.offer.obstacle) for report in reports for gpu in report.gpus
            ),
            mig_modes=sum(len(report.original_mig_modes) for report in reports),
            tainted_nodes=len(holdings.tainted_nodes()),
            finalized_objects=sum(1 for _ in holdings.finalized()),
            device_classes=len(holdings.classes.values()),
            resource_slices=len(holdings.slices.values()),
            dra_pods=len(holdings.claimants()),
        )

    def outcome(self, found: Remaining, *, planned: bool) -> Outcome:
        remaining, holdings = self.remaining(), self._holdings
        running = (pod for pod in holdings.pods.values() if pod.spec.node_name and not pod.status.finished)
        undos = (
            (device.metadata.name, undo(device, planned=planned)) for device in holdings.devices.values()
        )
        return Outcome(
            finished=remaining.harmless,
            found=found,
            remaining=remaining,
            blockers=[] if remaining.harmless else self._blockers(planned=planned),
            running_pods=sorted(pod.metadata.key for pod in running),
            undo={name: changes for name, changes in undos if changes},
            released_pools=sorted(
                pool.key for _, pool in holdings.dra_pools() if planned or RELEASED in pool.annotations
            ),
            mig_modes_checked=self._holdings.has_records,
        )

    def _blockers(self, *, planned: bool) -> list[str]:
        failed = [f"{subject} could not be changed: {error}" for subject, error in self._failures.items()]
        claimants = [
            f"Pod {pod} must end first: its kubelet needs the agent to finish stopping a DRA Pod"
            for pod in self._holdings.claimants()
        ]
        return [*failed, *mig_blockers(self._holdings, planned=planned), *claimants]

    def _releases(self, *, assigned: bool) -> Iterator[_Write]:
        devices = self._holdings.devices
        for name in [d.metadata.name for d in devices.values() if bool(assignments(d.metadata)) == assigned]:
            # Looked up when its turn comes, since the controller may have written it meanwhile.
            if (device := devices.get(name)) and (changes := release(device)):
                yield _Write(devices, device.metadata, {"metadata": {"annotations": changes}})

    def _pool_releases(self) -> Iterator[_Write]:
        """The controller keeps no DeviceClass for such a pool while it is empty."""
        for informer, pool in self._holdings.dra_pools():
            if RELEASED not in pool.annotations:
                yield _Write(informer, pool, {"metadata": {"annotations": {RELEASED: "true"}}})

    def _finalizers(self) -> Iterator[_Write]:
        for informer, metadata in list(self._holdings.finalized()):
            others = [finalizer for finalizer in metadata.finalizers if not is_our_finalizer(finalizer)]
            yield _Write(informer, metadata, {"metadata": {"finalizers": others}})

    def _in_the_controllers_place(self) -> Iterator[_Write]:
        """What it, or an agent, would write. Each write names a version, so both may try."""
        holdings = self._holdings
        for device in list(holdings.devices.values()):
            if device.status.pool_ref and not assignments(device.metadata):
                yield _Write(holdings.devices, device.metadata, {"status": _outside_pools(device)}, "status")
        for node in holdings.tainted_nodes():
            in_use = any(assignments(device.metadata) for device in holdings.devices_on[node.metadata.name])
            if not in_use and (patch := taint_patch(node, [])):
                yield _Write(holdings.nodes, node.metadata, patch)
        if not any(assignments(device.metadata) for device in holdings.devices.values()):
            for informer in (holdings.slices, holdings.classes):
                yield from [_Write(informer, each.metadata, None) for each in informer.values()]

    async def _write(self, writes: Iterator[_Write]) -> None:
        async def writer() -> None:
            for write in writes:
                earlier = self._failures.get(write.subject)
                if earlier and earlier.code in _REFUSALS:
                    continue
                self._failures.pop(write.subject, None)
                try:
                    await self._send(write)
                except (Conflict, NotFound):
                    pass  # The watch brings what changed, for the next look.
                except ApiError as error:
                    self._failures[write.subject] = error
                    if error.code not in _REFUSALS:
                        await asyncio.sleep(LOOK_SECONDS)

        await run_together(*(writer() for _ in range(WRITERS)))

    async def _send(self, write: _Write) -> None:
        kind = write.informer.kind
        if write.patch is None:
            await self._client.delete_unchanged(kind, write.seen)
        else:
            written = await self._client.patch_unchanged(
                kind, write.seen, write.patch, subresource=write.subresource
            )
            write.informer.remember(written)

    def _any_refused(self) -> bool:
        return any(error.code in _REFUSALS for error in self._failures.values())


def _outside_pools(device: Device) -> dict[str, object]:
    conditions = tuple(condition for condition in device.status.conditions if condition.type != ASSIGNED)
    state = replace(device.status, pool_ref=None, conditions=conditions).with_state().state
    cleared = dict.fromkeys(["poolRef", "poolUID", "memberUUID", "lastPoolRef"])
    return {**cleared, "conditions": conditions, "state": state}


def abridged(lines: Iterable[str], most: int = 20) -> list[str]:
    lines = list(lines)
    return (
        lines if len(lines) <= most else [*lines[:most], f"and {len(lines) - most:,} more; -o json has all"]
    )
