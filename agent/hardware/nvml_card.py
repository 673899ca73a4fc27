"""Describes a card. There is no table of models: everything is asked of the library."""

from typing import Any

import pynvml

from agent.hardware.host import HostFiles, pci_class
from agent.hardware.nvml_mig import Profile, read_profiles
from gpuplane.api.device import Hardware, MigPlace, MigSupport, MigType, Pci, shared_mig


class Cards:
    """What is known of the cards while NVML is open."""

    def __init__(self, nvml: Any, host: HostFiles) -> None:
        self.known: dict[str, Hardware] = {}
        # Each GPU's instances as they were last made, by their ids. Events name them so.
        self.places: dict[str, dict[int | None, MigPlace]] = {}
        # Likewise of a GPU that has not been laid out since NVML was opened: as the last survey found them.
        self.found_places: dict[str, dict[int | None, MigPlace]] = {}
        self._nvml = nvml
        self._host = host
        self._migs: dict[tuple[str, str, bool], MigSupport] = {}
        self._profiles: dict[tuple[str, str], tuple[Profile, ...]] = {}

    def profiles_of(self, uuid: str) -> tuple[Profile, ...]:
        card = self.known.get(uuid)
        return self._profiles.get((card.pci.device, card.product), ()) if card else ()

    def handle_of(self, uuid: str) -> Any:
        """Not by its UUID: that look-up fails for every GPU once any has fallen off the bus."""
        if uuid not in self.known:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)
        return self._nvml.nvmlDeviceGetHandleByPciBusId(self.known[uuid].pci.address)

    def describe(self, handle: Any, uuid: str, *, mig_capable: bool) -> Hardware:
        if uuid not in self.known:
            self.known[uuid] = self._read(handle, uuid, mig_capable)
        return self.known[uuid]

    def _read(self, handle: Any, uuid: str, mig_capable: bool) -> Hardware:
        nvml = self._nvml
        info = nvml.nvmlDeviceGetPciInfo(handle)
        # NVML writes the domain with eight digits and in upper case; sysfs with four, in lower case.
        domain, _, rest = info.busId.lower().partition(":")
        address = f"{int(domain, 16):04x}:{rest}"
        device, vendor = divmod(info.pciDeviceId, 0x10000)
        pci = Pci(address, f"{vendor:04x}", f"{device:04x}", pci_class(self._host, address))
        product = nvml.nvmlDeviceGetName(handle)
        if (kind := (pci.device, product, mig_capable)) not in self._migs:
            self._migs[kind] = self._read_mig(handle, kind[:2]) if mig_capable else MigSupport()
        return Hardware(pci, uuid, product, self._memory_mib(handle), self._migs[kind])

    def _read_mig(self, handle: Any, model: tuple[str, str]) -> MigSupport:
        self._profiles[model] = read_profiles(self._nvml, handle)
        types = tuple(MigType(profile.name, profile.capacity) for profile in self._profiles[model])
        return shared_mig(MigSupport(True, tuple(t.name for t in types), types))

    def _memory_mib(self, handle: Any) -> int:
        try:
            return int(self._nvml.nvmlDeviceGetMemoryInfo(handle).total) >> 20
        except pynvml.NVMLError as error:
            # Under MIG this takes a privilege, and a GPU with unified memory has no figure to give.
            if error.value in (pynvml.NVML_ERROR_NO_PERMISSION, pynvml.NVML_ERROR_NOT_SUPPORTED):
                return 0
            raise
