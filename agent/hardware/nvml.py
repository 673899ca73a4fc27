"""The NVML adapter. It holds no table of models: everything is asked of the library."""

from collections.abc import Collection
from contextlib import suppress
from typing import Any

import pynvml

from agent.hardware import host as host_facts
from agent.hardware import permissions
from agent.hardware.backends import HardwareBackend, Site
from agent.hardware.host import HostFiles, MountedHost
from agent.hardware.interface import Gpu, Partition, Survey
from agent.hardware.nvml_errors import explain, unless
from agent.hardware.nvml_library import NvmlLibrary
from agent.hardware.nvml_mig import MigGpu, Profile, read_profiles
from agent.obstacle import Obstacle
from gpuplane.api.device import Hardware, MigSupport, MigType, Pci


def open_hardware(arguments: str, site: Site) -> HardwareBackend:
    if arguments:
        raise ValueError(f"nvml takes no arguments, but was given {arguments!r}")
    library = NvmlLibrary(site.host_root, site.driver_roots)
    hardware = NvmlHardware(pynvml, MountedHost(site.host_root), library)
    return HardwareBackend(hardware, permissions.device_access, permissions.mig_privilege)


class NvmlHardware:
    """`nvml` is the `pynvml` module, or anything with its functions. Use it from one thread at a time."""

    def __init__(self, nvml: Any, host: HostFiles, library: NvmlLibrary | None = None) -> None:
        self._nvml = nvml
        self._library = library
        self._host = host
        self._open = False
        self._known: dict[str, Hardware] = {}
        self._profiles: dict[tuple[str, str], tuple[Profile, ...]] = {}

    def survey(self) -> Survey:
        survey = Survey(
            self._host.read(host_facts.BOOT_ID), toolkit_problem=host_facts.toolkit_problem(self._host)
        )
        try:
            if not self._open:
                if self._library:
                    self._library.load()
                self._nvml.nvmlInit()
                self._open = True
            version = self._nvml.nvmlSystemGetDriverVersion()
            count = self._nvml.nvmlDeviceGetCount()
        except Obstacle as obstacle:
            return survey._replace(driver_problem=obstacle.problem)
        except pynvml.NVMLError as error:
            problem = explain(error.value, "NVML is unusable").problem
            self.close()
            if self._library:
                self._library.unload()
            return survey._replace(driver_problem=problem)
        gpus = {gpu.hardware.uuid: gpu for gpu in map(self._examine, range(count)) if gpu}
        if len(gpus) < count:
            # A lost GPU cannot say which it is, but it is one that we knew and no longer see.
            lost = explain(pynvml.NVML_ERROR_GPU_IS_LOST, "validation failed").problem
            gpus |= {uuid: Gpu(known, fault=lost) for uuid, known in self._known.items() if uuid not in gpus}
        self._known = {uuid: gpu.hardware for uuid, gpu in gpus.items()}
        ordered = tuple(sorted(gpus.values(), key=lambda gpu: gpu.hardware.pci.address))
        return survey._replace(driver_version=version, unreadable=max(0, count - len(gpus)), gpus=ordered)

    def partition(self, uuid: str, mig_profile: str) -> tuple[Partition, ...]:
        if not mig_profile:
            self.restore(uuid, mig_enabled=False)
            return (Partition(uuid),)
        profiles = self._profiles_of(uuid)
        profile = next((p for p in profiles if p.name == mig_profile), None)
        if profile is None:
            raise Obstacle(
                "ProfileNotSupported", f"the GPU has no MIG profile {mig_profile}; use another pool"
            )
        try:
            return MigGpu(self._nvml, uuid, profiles).fill(profile)
        except pynvml.NVMLError as error:
            raise explain(error.value, f"creating {mig_profile} instances failed") from error

    def mig_devices(self, uuid: str) -> Collection[str]:
        try:
            return MigGpu(self._nvml, uuid, self._profiles_of(uuid)).mig_devices()
        except pynvml.NVMLError as error:
            raise explain(error.value, "listing MIG devices failed") from error

    def restore(self, uuid: str, *, mig_enabled: bool) -> None:
        try:
            if self._known[uuid].mig.capable:
                MigGpu(self._nvml, uuid, self._profiles_of(uuid)).clear(mig_enabled=mig_enabled)
        except pynvml.NVMLError as error:
            raise explain(error.value, "removing MIG instances failed") from error

    def close(self) -> None:
        self._known.clear()
        self._profiles.clear()
        if self._open:
            self._open = False
            with suppress(pynvml.NVMLError):  # The driver may be gone already.
                self._nvml.nvmlShutdown()

    def _profiles_of(self, uuid: str) -> tuple[Profile, ...]:
        known = self._known[uuid]
        return self._profiles.get((known.pci.device, known.product), ())

    def _examine(self, index: int) -> Gpu | None:
        """A GPU is valid if it answers live queries. None if it cannot even be identified."""
        nvml = self._nvml
        hardware = None
        try:
            handle = nvml.nvmlDeviceGetHandleByIndex(index)
            uuid = nvml.nvmlDeviceGetUUID(handle)
            hardware = self._known.get(uuid)
            mode = unless(pynvml.NVML_ERROR_NOT_SUPPORTED, nvml.nvmlDeviceGetMigMode, handle)
            hardware = hardware or self._describe(handle, uuid, mig_capable=mode is not None)
        except pynvml.NVMLError as error:
            fault = explain(error.value, "validation failed").problem
            return Gpu(hardware, fault=fault) if hardware else None
        return Gpu(hardware, mig_enabled=mode is not None and mode[0] == pynvml.NVML_DEVICE_MIG_ENABLE)

    def _describe(self, handle: Any, uuid: str, *, mig_capable: bool) -> Hardware:
        nvml = self._nvml
        info = nvml.nvmlDeviceGetPciInfo(handle)
        # NVML writes the domain with eight digits and in upper case; sysfs with four, in lower case.
        domain, _, rest = info.busId.lower().partition(":")
        address = f"{int(domain, 16):04x}:{rest}"
        device, vendor = divmod(info.pciDeviceId, 0x10000)
        pci = Pci(address, f"{vendor:04x}", f"{device:04x}", host_facts.pci_class(self._host, address))
        product = nvml.nvmlDeviceGetName(handle)
        model = pci.device, product
        if mig_capable and model not in self._profiles:
            self._profiles[model] = read_profiles(nvml, handle)
        types = tuple(MigType(profile.name, profile.capacity) for profile in self._profiles.get(model, ()))
        return Hardware(
            pci,
            uuid,
            product,
            self._memory_mib(handle),
            MigSupport(mig_capable, tuple(t.name for t in types), types),
        )

    def _memory_mib(self, handle: Any) -> int:
        try:
            return int(self._nvml.nvmlDeviceGetMemoryInfo(handle).total) >> 20
        except pynvml.NVMLError as error:
            # Under MIG this takes a privilege, and a GPU with unified memory has no figure to give.
            if error.value in (pynvml.NVML_ERROR_NO_PERMISSION, pynvml.NVML_ERROR_NOT_SUPPORTED):
                return 0
            raise
