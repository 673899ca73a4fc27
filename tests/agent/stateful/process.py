"""One life of the agent, on an NVML that takes time and goes wrong to order."""

from contextlib import suppress
from dataclasses import dataclass

import pynvml

from agent.hardware.nvml import NvmlHardware
from agent.run import run_agent
from fakes.nvml.health import BellPump
from fakes.nvml.library import FakeNvml
from gpuplane.kube.client import Client
from tests.agent.stateful.lockstep import Killed

CHANGES = (
    "nvmlDeviceSetMigMode",
    "nvmlDeviceCreateGpuInstanceWithPlacement",
    "nvmlGpuInstanceCreateComputeInstance",
    "nvmlComputeInstanceDestroy",
    "nvmlGpuInstanceDestroy",
)
# Made up, so that a pass is long enough for something to happen during it. Other calls take no time.
SECONDS = dict.fromkeys(CHANGES, 0.03) | {
    "nvmlDeviceSetMigMode": 1.5,
    "nvmlInit": 0.5,
    "nvmlDeviceGetHandleByIndex": 0.02,
    "nvmlEventSetCreate": 0.01,
}
# From these functions, these codes are no failure but an answer, which the agent has no way to doubt.
ANSWERS = {
    "nvmlDeviceGetMigMode": (pynvml.NVML_ERROR_NOT_SUPPORTED,),
    "nvmlDeviceGetGpuInstanceProfileInfo": (
        pynvml.NVML_ERROR_NOT_SUPPORTED,
        pynvml.NVML_ERROR_INVALID_ARGUMENT,
    ),
    "nvmlDeviceGetTotalEccErrors": (
        pynvml.NVML_ERROR_NOT_SUPPORTED,
        pynvml.NVML_ERROR_FUNCTION_NOT_FOUND,
        pynvml.NVML_ERROR_NO_PERMISSION,
        pynvml.NVML_ERROR_INVALID_ARGUMENT,
    ),
    "nvmlEventSetWait": (pynvml.NVML_ERROR_TIMEOUT,),
    "nvmlShutdown": (
        pynvml.NVML_ERROR_UNINITIALIZED,
        pynvml.NVML_ERROR_DRIVER_NOT_LOADED,
        pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH,
    ),
}


@dataclass
class Trap:
    """It lets `after` calls through, counting only those in `among` if that names any."""

    after: int
    among: tuple[str, ...] = ()
    # What it does: fail with this code, and every call for `lasting` seconds; or hang; or kill the agent.
    code: int = 0
    lasting: float = 0
    hang: float = 0
    # Whether the call takes effect first.
    late: bool = False
    # The call that it caught.
    sprung: str = ""


class Driver:
    """What is in store for NVML's callers. It outlives them."""

    def __init__(self):
        self.traps = []
        self.calls = 0
        # Each injected failure: the function and the code.
        self.failures = []
        self.outage = Trap(0), 0.0

    def trap_for(self, name, now):
        self.calls += 1
        for trap in self.traps:
            trap.after -= not trap.among or name in trap.among
        if trap := next((trap for trap in self.traps if trap.after < 0), None):
            self.traps.remove(trap)
            trap.sprung = name
            if trap.lasting:
                self.outage = Trap(0, code=trap.code), now + trap.lasting
            return trap
        return self.outage[0] if now < self.outage[1] else None


class AgentProcess:
    """To the agent it is NVML and the kubelet, so that a kill can cut it off from both at one stroke."""

    def __init__(self, loop, world, node, *, driver, watch, on_killed):
        self.alive = True
        self._loop, self._driver, self._watch, self._on_killed = loop, driver, watch, on_killed
        self._nvml, self._pump = FakeNvml(node.machine), BellPump(node.machine)
        self._devices, self._scope, self._plugins = node.kubelet.devices, world.scope, {}
        self.task = world.scope.spawn(
            run_agent(
                client=Client(node.link, clock=world.clock),
                node=node.machine.name,
                hardware=NvmlHardware(self, node.machine, pump=self._pump),
                fault_store=node.machine.fault_file,
                kubelet=self,
                dra=node.kubelet.dra,
                hami_files=node.machine.hami_files,
            )
        )

    def kill(self):
        """The kernel closes its files and sockets. None of its own clean-up has any effect."""
        self.alive = False
        self._pump.stop()
        with suppress(pynvml.NVMLError):
            while True:
                self._nvml.nvmlShutdown()
        for plugin in self._plugins:
            self._scope.spawn(self._devices.close(plugin))
        self.task.cancel()
        self._loop.wake_threads()

    async def open(self, plugin):
        if self.alive:
            self._plugins[plugin] = None
            await self._devices.open(plugin)

    async def close(self, plugin):
        self._plugins.pop(plugin, None)
        await self._devices.close(plugin)

    def __getattr__(self, name):
        if not name.startswith("nvml"):
            return getattr(self._devices, name)
        return lambda *arguments: self._call(name, arguments)

    def _call(self, name, arguments):
        self._take(SECONDS.get(name))
        trap = self._driver.trap_for(name, self._loop.time())
        # A start that fails holds nothing.
        late = trap and trap.late and not (trap.code and name == "nvmlInit")
        if trap and not late:
            self._spring(trap, name)
        if name in CHANGES:
            self._watch.before_change(name, self._nvml._target(arguments[0], object), *arguments[1:])
        try:
            return getattr(self._nvml, name)(*arguments)
        finally:
            if late:
                self._spring(trap, name)

    def _spring(self, trap, name):
        if trap.code:
            code = pynvml.NVML_ERROR_UNKNOWN if trap.code in ANSWERS.get(name, ()) else trap.code
            self._driver.failures.append((name, code))
            raise pynvml.NVMLError(code)
        if not trap.hang:
            self._loop.call_soon(self._on_killed)
        # The pump has no thread of its own here, so a wait that hung would hold up its caller instead.
        if name != "nvmlEventSetWait":
            self._take(trap.hang or 0.001)

    def _take(self, seconds):
        if seconds and self.alive:
            self._loop.block(seconds)
        if not self.alive:
            raise Killed
