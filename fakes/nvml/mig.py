"""NVML's MIG functions."""

from collections.abc import Sequence
from functools import cache
from itertools import count
from typing import Any

import pynvml

from fakes.nvml.base import NvmlBase, fail, referent
from fakes.nvml.machine import ComputeInstance, FakeGpu, GpuInstance, derived_uuid
from fakes.nvml.models import MigProfile

# Compute instance profiles: the enum, which is also the id, and the slices.
_COMPUTE_SLICES = {0: 1, 1: 2, 2: 3, 3: 4, 4: 7}


def _fill(array: Any, length: Any, items: Sequence[object]) -> int:
    referent(length).value = len(items)
    if array is not None:
        array[: len(items)] = items
    return int(pynvml.NVML_SUCCESS)


@cache
def _profile_info(profile: MigProfile) -> bytes:
    info = pynvml.c_nvmlGpuInstanceProfileInfo_v2_t()
    info.id, info.name = profile.id, f"MIG {profile.name}"
    info.sliceCount, info.instanceCount = profile.compute_slices, profile.most
    # A real instance has a little less than its name says.
    info.memorySizeMB = profile.gigabytes * 1000
    return bytes(info)


def _in_version(version: int, info: Any, first_type: Any) -> Any:
    """`info` is of version 2, which has every field of the first."""
    if version == 2:
        return info
    if version != 1:
        fail(pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)
    return first_type(*(getattr(info, name) for name, _ in first_type._fields_))


class MigFunctions(NvmlBase):
    def nvmlDeviceGetMigMode(self, device: Any) -> list[int]:
        gpu = self._capable(device)
        return [int(gpu.mig_enabled), int(gpu.mig_pending)]

    def nvmlDeviceSetMigMode(self, device: Any, mode: int) -> int:
        """The result is the activation status: the call can succeed and leave the mode pending."""
        gpu = self._capable(device)
        self._require_privilege()
        if bool(mode) != gpu.mig_enabled and gpu.instances:
            fail(pynvml.NVML_ERROR_IN_USE)
        gpu.changes += 1
        gpu.mig_pending = bool(mode)
        if gpu.mig_pending != gpu.mig_enabled:
            listened_to = any(heard is gpu for heard, _, _ in self._machine.listeners)
            if gpu.processes or (gpu.model.ampere and listened_to):
                return int(pynvml.NVML_ERROR_IN_USE)
            if gpu.model.ampere and not gpu.resettable:
                return int(pynvml.NVML_ERROR_RESET_REQUIRED)
            gpu.mig_enabled = gpu.mig_pending
        return int(pynvml.NVML_SUCCESS)

    def nvmlDeviceGetGpuInstanceProfileInfo(self, device: Any, profile: int, version: int = 2) -> Any:
        gpu = self._capable(device)
        if not 0 <= profile < pynvml.NVML_GPU_INSTANCE_PROFILE_COUNT:
            fail(pynvml.NVML_ERROR_INVALID_ARGUMENT)
        for known in gpu.model.profiles:
            if known.enum == profile:
                info = pynvml.c_nvmlGpuInstanceProfileInfo_v2_t.from_buffer_copy(_profile_info(known))
                return _in_version(version, info, pynvml.c_nvmlGpuInstanceProfileInfo_t)
        return fail(pynvml.NVML_ERROR_NOT_SUPPORTED)

    def nvmlDeviceGetGpuInstancePossiblePlacements(
        self, device: Any, profileId: int, placementsRef: Any, countRef: Any
    ) -> int:
        profile = _profile(self._capable(device), profileId)
        places = [pynvml.c_nvmlGpuInstancePlacement_t(start, profile.size) for start in profile.starts]
        return _fill(placementsRef, countRef, places)

    def nvmlDeviceGetGpuInstances(
        self, device: Any, profileId: int, gpuInstancesRef: Any, countRef: Any
    ) -> int:
        gpu = self._in_mig_mode(device)
        profile = _profile(gpu, profileId)
        handles = [self._handle(i, pynvml.c_nvmlGpuInstance_t) for i in gpu.instances if i.profile is profile]
        return _fill(gpuInstancesRef, countRef, handles)

    def nvmlDeviceCreateGpuInstanceWithPlacement(self, device: Any, profileId: int, placement: Any) -> Any:
        gpu = self._in_mig_mode(device)
        profile, place = _profile(gpu, profileId), referent(placement)
        if place.start not in profile.starts or place.size != profile.size:
            fail(pynvml.NVML_ERROR_INVALID_ARGUMENT)
        return self._create(gpu, profile, [place.start])

    def nvmlDeviceCreateGpuInstance(self, device: Any, profileId: int) -> Any:
        gpu = self._in_mig_mode(device)
        profile = _profile(gpu, profileId)
        return self._create(gpu, profile, profile.starts[::-1])

    def nvmlGpuInstanceGetInfo(self, gpuInstance: Any) -> Any:
        instance = self._instance(gpuInstance)
        return pynvml.c_nvmlGpuInstanceInfo_t(
            self._handle(instance.gpu, pynvml.c_nvmlDevice_t),
            instance.id,
            instance.profile.id,
            pynvml.c_nvmlGpuInstancePlacement_t(instance.start, instance.profile.size),
        )

    def nvmlGpuInstanceDestroy(self, gpuInstance: Any) -> int:
        instance = self._instance(gpuInstance)
        if instance.computes:
            fail(pynvml.NVML_ERROR_IN_USE)
        instance.gpu.instances.remove(instance)
        instance.gpu.changes += 1
        return int(pynvml.NVML_SUCCESS)

    def nvmlGpuInstanceGetComputeInstanceProfileInfo(
        self, device: Any, profile: int, engProfile: int, version: int = 2
    ) -> Any:
        instance = self._instance(device)
        if not 0 <= profile < pynvml.NVML_COMPUTE_INSTANCE_PROFILE_COUNT or engProfile:
            fail(pynvml.NVML_ERROR_INVALID_ARGUMENT)
        slices = _compute_slices(instance, profile)
        info = pynvml.c_nvmlComputeInstanceProfileInfo_v2_t()
        info.id, info.sliceCount, info.instanceCount = (
            profile,
            slices,
            instance.profile.compute_slices // slices,
        )
        return _in_version(version, info, pynvml.c_nvmlComputeInstanceProfileInfo_t)

    def nvmlGpuInstanceGetComputeInstances(
        self, gpuInstance: Any, profileId: int, computeInstancesRef: Any, countRef: Any
    ) -> int:
        instance = self._instance(gpuInstance)
        slices = _compute_slices(instance, profileId)
        handles = [
            self._handle(c, pynvml.c_nvmlComputeInstance_t) for c in instance.computes if c.slices == slices
        ]
        return _fill(computeInstancesRef, countRef, handles)

    def nvmlGpuInstanceCreateComputeInstance(self, gpuInstance: Any, profileId: int) -> Any:
        instance = self._instance(gpuInstance)
        gpu, slices = instance.gpu, _compute_slices(instance, profileId)
        if slices + sum(compute.slices for compute in instance.computes) > instance.profile.compute_slices:
            fail(pynvml.NVML_ERROR_INSUFFICIENT_RESOURCES)
        gpu.changes += 1
        salt = 0 if self._machine.stable_mig_uuids else gpu.changes
        uuid = derived_uuid(gpu.uuid, instance.profile.id, instance.start, len(instance.computes), salt)
        instance.computes.append(ComputeInstance(instance, f"MIG-{uuid}", slices))
        return self._handle(instance.computes[-1], pynvml.c_nvmlComputeInstance_t)

    def nvmlComputeInstanceDestroy(self, computeInstance: Any) -> int:
        compute = self._mig_device(computeInstance)
        self._require_privilege()
        if compute.processes:
            fail(pynvml.NVML_ERROR_IN_USE)
        compute.parent.computes.remove(compute)
        compute.parent.gpu.changes += 1
        return int(pynvml.NVML_SUCCESS)

    def nvmlDeviceGetMaxMigDeviceCount(self, device: Any) -> int:
        return max((profile.most for profile in self._gpu(device).model.profiles), default=0)

    def nvmlDeviceGetMigDeviceHandleByIndex(self, device: Any, index: int) -> Any:
        gpu = self._capable(device)
        if not 0 <= index < max(profile.most for profile in gpu.model.profiles):
            fail(pynvml.NVML_ERROR_INVALID_ARGUMENT)
        # Numbered by placement, which leaves the gaps that a real GPU can have.
        for instance in gpu.instances:
            if 0 <= index - instance.start < len(instance.computes):
                return self._handle(instance.computes[index - instance.start], pynvml.c_nvmlDevice_t)
        return fail(pynvml.NVML_ERROR_NOT_FOUND)

    def nvmlDeviceGetGpuInstanceId(self, device: Any) -> int:
        return self._mig_device(device).parent.id

    def nvmlDeviceGetComputeInstanceId(self, device: Any) -> int:
        compute = self._mig_device(device)
        return compute.parent.computes.index(compute)

    def _create(self, gpu: FakeGpu, profile: MigProfile, starts: Sequence[int]) -> Any:
        present = gpu.instances
        taken = {slot for i in present for slot in range(i.start, i.start + i.profile.size)}
        free = [start for start in starts if taken.isdisjoint(range(start, start + profile.size))]
        compute_left = gpu.model.profiles[-1].compute_slices - sum(i.profile.compute_slices for i in present)
        media_taken = profile.media and any(i.profile.media for i in present)
        if not free or profile.compute_slices > compute_left or media_taken:
            fail(pynvml.NVML_ERROR_INSUFFICIENT_RESOURCES)
        instance_id = next(n for n in count(1) if all(i.id != n for i in present))
        present.append(GpuInstance(gpu, instance_id, profile, free[0]))
        gpu.changes += 1
        return self._handle(present[-1], pynvml.c_nvmlGpuInstance_t)

    def _require_privilege(self) -> None:
        if not self._machine.mig_privilege:
            fail(pynvml.NVML_ERROR_NO_PERMISSION)

    def _capable(self, handle: Any) -> FakeGpu:
        gpu = self._gpu(handle)
        if not gpu.model.profiles:
            fail(pynvml.NVML_ERROR_NOT_SUPPORTED)
        return gpu

    def _in_mig_mode(self, handle: Any) -> FakeGpu:
        gpu = self._gpu(handle)
        if not gpu.mig_enabled:
            fail(pynvml.NVML_ERROR_NOT_SUPPORTED)
        self._require_privilege()
        return gpu

    def _instance(self, handle: Any) -> GpuInstance:
        instance = self._target(handle, GpuInstance)
        self._enter(instance.gpu)
        self._require_privilege()
        if instance not in instance.gpu.instances:
            fail(pynvml.NVML_ERROR_INVALID_ARGUMENT)
        return instance

    def _mig_device(self, handle: Any) -> ComputeInstance:
        compute = self._target(handle, ComputeInstance)
        instance = compute.parent
        self._enter(instance.gpu)
        if compute not in instance.computes or instance not in instance.gpu.instances:
            fail(pynvml.NVML_ERROR_INVALID_ARGUMENT)
        return compute


def _profile(gpu: FakeGpu, profile_id: int) -> MigProfile:
    for profile in gpu.model.profiles:
        if profile.id == profile_id:
            return profile
    return fail(pynvml.NVML_ERROR_INVALID_ARGUMENT)


def _compute_slices(instance: GpuInstance, profile: int) -> int:
    slices = _COMPUTE_SLICES.get(profile)
    if slices is None or slices > instance.profile.compute_slices:
        fail(pynvml.NVML_ERROR_NOT_SUPPORTED)
    return slices
