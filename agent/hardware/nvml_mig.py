"""MIG on one GPU, through NVML. NVML's own errors pass through to the adapter."""

import ctypes
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import pynvml

from agent.hardware.interface import Partition
from agent.hardware.nvml_errors import explain, optional, unless
from agent.obstacle import Obstacle
from gpuplane.api.device import MigPlace

# More than any GPU has placements for a profile, or instances of it.
_ROOM = 32


class Profile(NamedTuple):
    name: str
    id: int
    slices: int
    capacity: int
    memory_mib: int


def _enumerate(lookup: Callable[[int], Any]) -> list[Any]:
    """Profiles are found by trying each enum value: some are unsupported, and then they end."""
    found = []
    for enum in range(2 * _ROOM):
        try:
            found.append(lookup(enum))
        except pynvml.NVMLError as error:
            if error.value == pynvml.NVML_ERROR_INVALID_ARGUMENT:
                break
            if error.value != pynvml.NVML_ERROR_NOT_SUPPORTED:
                raise
    return found


def read_profiles(nvml: Any, handle: Any) -> tuple[Profile, ...]:
    infos = _enumerate(lambda enum: nvml.nvmlDeviceGetGpuInstanceProfileInfo(handle, enum))
    profiles = (
        Profile(i.name.removeprefix("MIG "), i.id, i.sliceCount, i.instanceCount, i.memorySizeMB)
        for i in infos
    )
    return tuple(sorted(profiles, key=lambda profile: (profile.slices, -profile.capacity, profile.name)))


def _listed(call: Callable[..., object], owner: Any, profile_id: int, item_type: Any) -> list[Any]:
    items, count = (item_type * _ROOM)(), ctypes.c_uint(_ROOM)
    call(owner, profile_id, items, ctypes.byref(count))
    return list(items[: count.value])


class MigGpu:
    def __init__(
        self,
        nvml: Any,
        look_up: Callable[[], Any],
        profiles: tuple[Profile, ...],
        changing_mode: Callable[[], AbstractContextManager[None]],
    ) -> None:
        self._changing_mode = changing_mode
        self._nvml = nvml
        self._look_up = look_up
        self._profiles = profiles
        self._handle = look_up()

    def minor(self) -> int | None:
        minor: int | None = optional(self._nvml.nvmlDeviceGetMinorNumber, self._handle)
        return minor

    def clear(self, *, mig_enabled: bool) -> None:
        if self._nvml.nvmlDeviceGetMigMode(self._handle)[0]:
            self._keep_only(None)
        self._set_mode(mig_enabled)

    def fill(self, profile: Profile) -> tuple[Partition, ...]:
        nvml = self._nvml
        self._set_mode(True)
        instances = self._keep_only(profile)
        places = [nvml.nvmlGpuInstanceGetInfo(instance).placement for instance in instances]
        possible = _listed(
            nvml.nvmlDeviceGetGpuInstancePossiblePlacements,
            self._handle,
            profile.id,
            pynvml.c_nvmlGpuInstancePlacement_t,
        )
        for place in sorted(possible, key=lambda place: place.start):
            free = all(place.start + place.size <= p.start or p.start + p.size <= place.start for p in places)
            if free and len(instances) < profile.capacity:
                instances.append(
                    nvml.nvmlDeviceCreateGpuInstanceWithPlacement(
                        self._handle, profile.id, ctypes.byref(place)
                    )
                )
                places.append(place)
        for instance in instances:
            self._give_one_compute_instance(instance, profile)
        devices = {instance: (uuid, compute) for uuid, (instance, compute) in self.mig_devices().items()}
        infos = sorted(map(nvml.nvmlGpuInstanceGetInfo, instances), key=lambda info: info.placement.start)
        minor = self.minor()
        partitions = tuple(
            Partition(
                devices[i.id][0],
                i.placement.start,
                minor,
                i.id,
                devices[i.id][1],
                profile.name,
                profile.memory_mib,
            )
            for i in infos
            if i.id in devices
        )
        if len(partitions) != profile.capacity:
            raise Obstacle(
                "MigIncomplete",
                f"only {len(partitions)} of {profile.capacity} {profile.name} instances work; reset the GPU",
            )
        return partitions

    def places(self) -> dict[int | None, MigPlace]:
        """The instances that are there, by their ids."""
        nvml, places = self._nvml, dict[int | None, MigPlace]()
        for profile in self._profiles:
            call = nvml.nvmlDeviceGetGpuInstances
            for instance in _listed(call, self._handle, profile.id, pynvml.c_nvmlGpuInstance_t):
                info = nvml.nvmlGpuInstanceGetInfo(instance)
                places[info.id] = MigPlace(profile.name, info.placement.start)
        return places

    def mig_devices(self) -> dict[str, tuple[int, int]]:
        """Each one's UUID, and the ids of its GPU instance and compute instance. The indices have gaps."""
        nvml = self._nvml
        devices = (
            unless(pynvml.NVML_ERROR_NOT_FOUND, nvml.nvmlDeviceGetMigDeviceHandleByIndex, self._handle, index)
            for index in range(nvml.nvmlDeviceGetMaxMigDeviceCount(self._handle))
        )
        return {
            nvml.nvmlDeviceGetUUID(d): (
                nvml.nvmlDeviceGetGpuInstanceId(d),
                nvml.nvmlDeviceGetComputeInstanceId(d),
            )
            for d in devices
            if d is not None
        }

    def _set_mode(self, enabled: bool) -> None:
        nvml = self._nvml
        mode = pynvml.NVML_DEVICE_MIG_ENABLE if enabled else pynvml.NVML_DEVICE_MIG_DISABLE
        if list(nvml.nvmlDeviceGetMigMode(self._handle)) == [mode, mode]:
            return
        with self._changing_mode():
            activation = nvml.nvmlDeviceSetMigMode(self._handle, mode)
        # The call may have reset the GPU, which outdates the handle.
        self._handle = self._look_up()
        if nvml.nvmlDeviceGetMigMode(self._handle)[0] != mode:
            doing = f"turning MIG {'on' if enabled else 'off'} is pending"
            raise explain(activation or pynvml.NVML_ERROR_RESET_REQUIRED, doing)

    def _keep_only(self, wanted: Profile | None) -> list[Any]:
        """Destroy the instances of every other profile, and return those of this one."""
        nvml = self._nvml
        kept = []
        for profile in self._profiles:
            instances = _listed(
                nvml.nvmlDeviceGetGpuInstances, self._handle, profile.id, pynvml.c_nvmlGpuInstance_t
            )
            if profile == wanted:
                kept = instances
                continue
            for instance in instances:
                for compute_profile in self._compute_profiles(instance):
                    for compute in self._compute_instances(instance, compute_profile):
                        nvml.nvmlComputeInstanceDestroy(compute)
                nvml.nvmlGpuInstanceDestroy(instance)
        return kept

    def _give_one_compute_instance(self, instance: Any, profile: Profile) -> None:
        """A GPU instance is unusable without one, and a unit is the whole of it."""
        options = self._compute_profiles(instance)
        present = [(option, c) for option in options for c in self._compute_instances(instance, option)]
        if any(option.sliceCount == profile.slices for option, _ in present):
            return
        for _, compute in present:
            self._nvml.nvmlComputeInstanceDestroy(compute)
        whole = [option for option in options if option.sliceCount == profile.slices]
        if whole:
            largest = max(whole, key=lambda option: option.multiprocessorCount)
            self._nvml.nvmlGpuInstanceCreateComputeInstance(instance, largest.id)

    def _compute_profiles(self, instance: Any) -> list[Any]:
        shared = pynvml.NVML_COMPUTE_INSTANCE_ENGINE_PROFILE_SHARED
        return _enumerate(
            lambda enum: self._nvml.nvmlGpuInstanceGetComputeInstanceProfileInfo(instance, enum, shared)
        )

    def _compute_instances(self, instance: Any, profile: Any) -> list[Any]:
        call = self._nvml.nvmlGpuInstanceGetComputeInstances
        return _listed(call, instance, profile.id, pynvml.c_nvmlComputeInstance_t)
