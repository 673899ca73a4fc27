"""The NVML adapter."""

import logging
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import pynvml

from agent.hardware import host as host_facts
from agent.hardware import permissions
from agent.hardware.backends import HardwareBackend, Site
from agent.hardware.host import HostFiles, MountedHost
from agent.hardware.interface import Gpu, HardwareEvent, Kernel, Locality, Partition, Survey
from agent.hardware.nvml_busy import DRIVER, EVENTS, TOPOLOGY, Alone, Subject
from agent.hardware.nvml_card import Cards
from agent.hardware.nvml_damage import damage
from agent.hardware.nvml_errors import explain, optional, unless
from agent.hardware.nvml_events import EventListener, Pump, ThreadPump
from agent.hardware.nvml_library import NvmlLibrary
from agent.hardware.nvml_mig import MigGpu
from agent.hardware.nvml_session import Session
from agent.hardware.nvml_topology import read_localities
from agent.obstacle import Obstacle, unforeseen
from gpuplane.api.device import Hardware, MigPlace
from gpuplane.api.node_state import Problem

log = logging.getLogger(__name__)

MODULE_VERSION = "/sys/module/nvidia/version"

_NOWHERE = Locality()


def open_hardware(arguments: str, site: Site) -> HardwareBackend:
    if arguments:
        raise ValueError(f"nvml takes no arguments, but was given {arguments!r}")
    library = NvmlLibrary(site.host_root, site.driver_roots)
    hardware = NvmlHardware(pynvml, MountedHost(site.host_root), library)
    return HardwareBackend(hardware, permissions.device_access, permissions.mig_privilege)


class NvmlHardware:
    """`nvml` is the `pynvml` module, or anything with its functions.

    Calls come one at a time, but for those that hang. What such a call is busy with, later ones go round.
    """

    def __init__(
        self, nvml: Any, host: HostFiles, library: NvmlLibrary | None = None, pump: Pump | None = None
    ) -> None:
        self._nvml = nvml
        self._host = host
        self._session = Session(nvml, library)
        self._start_anew = False
        self._cards = Cards(nvml, host)
        self._listener = EventListener(nvml, pump or ThreadPump(), lambda: self._cards)
        self._localities: tuple[list[str], dict[str, Locality]] = [], {}
        self._busy: set[Subject] = set()
        self._surveys = 0

    def listen(self, deliver: Callable[[HardwareEvent], None] | None) -> None:
        self._listener.deliver = deliver

    def kernel(self) -> Kernel:
        return Kernel(self._host.read(host_facts.BOOT_ID), self._host.read(MODULE_VERSION))

    def survey(self, boot_id: str = "", known: Sequence[Hardware] = ()) -> Survey:
        turn = self._surveys = self._surveys + 1
        survey = Survey(
            self._host.read(host_facts.BOOT_ID), toolkit_problem=host_facts.toolkit_problem(self._host)
        )
        try:
            with Alone(self._busy, DRIVER):
                version, count = self._start()
        except Obstacle as obstacle:
            return survey._replace(driver_problem=obstacle.problem)
        cards = {card.uuid: card for card in known if boot_id == survey.boot_id} | self._cards.known
        gpus, handles, silence = {}, {}, None
        for index in range(count):
            uuid, handle, found = self._examine(index)
            places = self._find_places(uuid) if isinstance(found, Gpu) and found.mig_enabled else {}
            if turn != self._surveys:
                return survey  # It hung and was given up on, and must not disturb its successors.
            self._cards.found_places.pop(uuid, None)
            if places:
                self._cards.found_places[uuid] = places
            if isinstance(found, Gpu):
                gpus[uuid], handles[uuid] = found, (handle, found.hardware.pci.address)
            elif card := self._cards.known.get(uuid) or cards.get(uuid):
                gpus[uuid] = Gpu(card, fault=found, answers=False)
            else:
                silence = found
        if silence:
            # It cannot say which it is, but it is one that we knew and no longer see.
            taken = {gpu.hardware.pci.address for gpu in gpus.values()}
            for uuid, card in cards.items():
                if uuid not in gpus and card.pci.address not in taken:
                    gpus[uuid] = Gpu(card, fault=silence, answers=False)
        self._cards.known = {uuid: card for uuid, card in self._cards.known.items() if uuid in gpus}
        localities = self._read_localities(handles)
        self._listen_to(list(handles))
        placed = [
            gpu if (near := localities.get(uuid, _NOWHERE)) is gpu.locality else gpu._replace(locality=near)
            for uuid, gpu in gpus.items()
        ]
        return survey._replace(
            driver_version=version,
            unreadable=max(0, count - len(gpus)),
            gpus=tuple(sorted(placed, key=lambda gpu: gpu.hardware.pci.address)),
            session=self._session.number,
            all_heard=len(self._listener.heard) == count,
        )

    def partition(self, uuid: str, mig_profile: str) -> tuple[Partition, ...]:
        if not mig_profile:
            self.restore(uuid, mig_enabled=False)
            with self._working_on(uuid, "reading its minor number failed") as gpu:
                return (Partition(uuid, minor=gpu.minor()),)
        profile = next((p for p in self._cards.profiles_of(uuid) if p.name == mig_profile), None)
        if profile is None:
            raise Obstacle(
                "ProfileNotSupported", f"the GPU has no MIG profile {mig_profile}; use another pool"
            )
        places = self._cards.places
        self._cards.found_places.pop(uuid, None)
        if any(place.profile != mig_profile for place in places.get(uuid, {}).values()):
            del places[uuid]
        with self._working_on(uuid, f"creating {mig_profile} instances failed") as gpu:
            partitions = gpu.fill(profile)
        places[uuid] = {p.instance_id: MigPlace(mig_profile, p.start or 0) for p in partitions}
        return partitions

    def mig_devices(self, uuid: str) -> Collection[str]:
        with self._working_on(uuid, "listing MIG devices failed") as gpu:
            return gpu.mig_devices()

    def restore(self, uuid: str, *, mig_enabled: bool) -> None:
        self._cards.places.pop(uuid, None)
        self._cards.found_places.pop(uuid, None)
        if self._cards.known[uuid].mig.capable:
            with self._working_on(uuid, "removing MIG instances failed") as gpu:
                gpu.clear(mig_enabled=mig_enabled)

    def close(self) -> None:
        with Alone(self._busy, DRIVER):
            if code := self._shut_down():
                raise explain(code, "closing NVML failed")

    def _find_places(self, uuid: str) -> dict[int | None, MigPlace]:
        """A GPU may wait long to be laid out, and an XID meanwhile should fail only the instance it names."""
        if uuid not in self._cards.places:
            with suppress(Obstacle), self._working_on(uuid, "listing MIG instances failed") as gpu:
                return gpu.places()
        return {}

    @contextmanager
    def _working_on(self, uuid: str, doing: str) -> Iterator[MigGpu]:
        look_up = partial(self._cards.handle_of, uuid)
        with Alone(self._busy, uuid):
            try:
                yield MigGpu(self._nvml, look_up, self._cards.profiles_of(uuid), partial(self._unheard, uuid))
            except pynvml.NVMLError as error:
                raise explain(error.value, doing) from error

    @contextmanager
    def _unheard(self, uuid: str) -> Iterator[None]:
        """A change of mode may reset the GPU, which any listener would block."""
        heard = self._listener.heard
        self._listen_to([other for other in heard if other != uuid])
        self._start_anew = self._listener.leaked
        try:
            yield
        finally:
            self._localities = [], {}  # MIG can take its NVLinks down.
            self._listen_to(heard)
            if self._listener.heard != heard and (deliver := self._listener.deliver):
                deliver(HardwareEvent())

    def _listen_to(self, uuids: Sequence[str]) -> None:
        with suppress(Obstacle), Alone(self._busy, EVENTS):
            self._listener.listen_to(uuids)

    def _start(self, *, again: bool = True) -> tuple[str, int]:
        """The driver's version and its count of GPUs. One failed call is no reason to withdraw them all."""
        if self._start_anew and self._busy == {DRIVER}:
            self._shut_down()
        try:
            self._session.open()
            return self._nvml.nvmlSystemGetDriverVersion(), self._nvml.nvmlDeviceGetCount()
        except pynvml.NVMLError as error:
            if self._busy == {DRIVER}:
                self._shut_down()
            if again:
                return self._start(again=False)
            raise explain(error.value, "NVML is unusable") from error

    def _shut_down(self) -> int:
        """Returns NVML's error, if it may still hold the driver."""
        self._listen_to(())
        self._cards, self._localities = Cards(self._nvml, self._host), ([], {})
        self._start_anew = False
        if not (code := self._session.close()):
            self._listener.leaked = False
        return code

    def _examine(self, index: int, *, again: bool = True) -> tuple[str, Any, Gpu | Problem]:
        """Its UUID and its handle, as far as they can be had, and the GPU or else why it does not answer."""
        nvml, uuid = self._nvml, ""
        try:
            with Alone(self._busy, index):
                handle = nvml.nvmlDeviceGetHandleByIndex(index)
                uuid = nvml.nvmlDeviceGetUUID(handle)
            with Alone(self._busy, uuid):
                mode = unless(pynvml.NVML_ERROR_NOT_SUPPORTED, nvml.nvmlDeviceGetMigMode, handle)
                card = self._cards.describe(handle, uuid, mig_capable=mode is not None)
                mig_enabled = mode is not None and mode[0] == pynvml.NVML_DEVICE_MIG_ENABLE
                minor = optional(nvml.nvmlDeviceGetMinorNumber, handle)
                fault = damage(nvml, handle, mig_enabled=mig_enabled)
                locality = self._localities[1].get(uuid, _NOWHERE)
                return uuid, handle, Gpu(card, mig_enabled, fault, minor, locality)
        except pynvml.NVMLError as error:
            if again:
                return self._examine(index, again=False)
            # At the look-up, a GPU that is off the bus may give no better code than this.
            lost = not uuid and error.value == pynvml.NVML_ERROR_UNKNOWN
            code = pynvml.NVML_ERROR_GPU_IS_LOST if lost else error.value
            return uuid, None, explain(code, "validation failed").problem
        except Obstacle as obstacle:
            return uuid, None, obstacle.problem
        except Exception as error:
            log.exception("examining GPU %d failed", index)
            return uuid, None, unforeseen(error).problem

    def _read_localities(self, handles: dict[str, tuple[Any, str]]) -> dict[str, Locality]:
        if list(handles) != self._localities[0]:
            with suppress(Obstacle), Alone(self._busy, TOPOLOGY):
                self._localities = list(handles), read_localities(self._nvml, self._host, handles)
        return self._localities[1]
