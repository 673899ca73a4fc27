"""What must hold at every moment. It reads the machine and the kubelet's books, and never the agent."""

from typing import NamedTuple

from fakes.nvml.machine import ComputeInstance, FakeGpu, GpuInstance
from simulator.checker.exclusion import ExclusionCheck
from simulator.checker.terms import parse_id

REACTION_SECONDS = 1.0


class Failed(NamedTuple):
    gpu: FakeGpu
    # The profile and the start of the MIG instance, if only that has failed.
    place: tuple[str, int] | None
    at: float


class Watch:
    def __init__(self, loop, kubelet, storage):
        self.violations = {}
        # The GPUs that anyone has ever assigned.
        self.assigned = set()
        # Each pool's MIG profile or None, by its tag.
        self.profiles = {}
        # The critical faults that the agent was listening for, until their repair.
        self.failed = []
        self._loop, self._kubelet, self._exclusion = loop, kubelet, ExclusionCheck(storage)
        kubelet.observer = lambda _: self.check()

    def object(self, text):
        self.violations.setdefault(text, round(self._loop.time(), 3))

    def expect_withdrawal(self, gpu, place):
        self.failed.append(Failed(gpu, place, self._loop.time()))
        self._loop.call_later(REACTION_SECONDS + 0.001, self.check)

    def offered(self, gpu):
        units = (unit for units in self._kubelet.devices.devices.values() for unit in units if units[unit])
        return [unit for unit in map(parse_id, units) if unit.gpu == gpu.uuid]

    def booked(self, gpu):
        """From a Pod's admission to its end, whether or not a container is running."""
        bookings = self._kubelet.devices.bookings
        ids = [unit for booking in bookings.values() for grant in booking.grants for unit in grant.ids]
        claims = (held for uid, held in self._kubelet.dra.holdings.items() if uid in bookings)
        ids += [f"{device.pool}/{device.device}" for held in claims for device in held.prepared]
        return [unit for unit in map(parse_id, ids) if unit.gpu == gpu.uuid]

    def check(self):
        """Called whenever the kubelet gets a list of devices, or starts a container."""
        for text in self._exclusion.violations(self._kubelet):
            self.object(text)
        files = self._kubelet.machine.hami_files.containers.values()
        paths = {path for container in files for path in container}
        for booking in self._kubelet.devices.bookings.values():
            if any(mount.host_path not in paths for grant in booking.grants for mount in grant.mounts):
                self.object(f"files of {booking.pod} were removed before it ended")
        for gpu in self._kubelet.machine.gpus:
            if len({unit.tag for unit in (*self.offered(gpu), *self.booked(gpu))}) > 1:
                self.object(f"GPU {gpu.address} is booked or offered under two pools")
        for gpu, place, at in self.failed:
            for unit in self.offered(gpu) if self._loop.time() > at + REACTION_SECONDS else ():
                if not (place and self.profiles[unit.tag] == place[0] and unit.placement != place[1]):
                    self.object(f"GPU {gpu.address} is allocatable despite its fault")

    def before_change(self, call, target, *arguments):
        """The attempt counts: a real driver protects a container only while that has the GPU open."""
        instance = target.parent if isinstance(target, ComputeInstance) else target
        gpu = instance.gpu if isinstance(instance, GpuInstance) else instance
        if gpu not in self.assigned:
            self.object(f"{call} on GPU {gpu.address}, which was never assigned")
        held = [(self.profiles[unit.tag], unit.placement) for unit in self.booked(gpu)]
        if call.endswith("Destroy") and (instance.profile.name, instance.start) in held:
            self.object(f"{call} on an instance of GPU {gpu.address} that a Pod holds")
        # After a reboot, it is for the Pods that hold the GPU that the mode is set again.
        if call == "nvmlDeviceSetMigMode" and any(bool(profile) != arguments[0] for profile, _ in held):
            self.object(f"{call} on GPU {gpu.address}, which a Pod holds in the other mode")
