"""Opens NVML, and makes it let go of the driver."""

from typing import Any

import pynvml

from agent.hardware.nvml_library import NvmlLibrary

_NOT_HELD = (
    pynvml.NVML_ERROR_UNINITIALIZED,
    pynvml.NVML_ERROR_DRIVER_NOT_LOADED,
    pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH,
)


class Session:
    def __init__(self, nvml: Any, library: NvmlLibrary | None) -> None:
        # Goes up whenever NVML is opened anew.
        self.number = 0
        self._nvml = nvml
        self._library = library
        self._open = False
        # NVML counts its openings, and lets go of the driver only when each has been shut down.
        self._openings = 0

    def open(self) -> None:
        if not self._open:
            if self._library:
                self._library.load()
            self._nvml.nvmlInit()
            self._open = True
            self._openings += 1
            self.number += 1

    def close(self) -> int:
        """Returns NVML's error, if it may still hold the driver."""
        self._open = False
        while self._openings:
            try:
                self._nvml.nvmlShutdown()
            except pynvml.NVMLError as error:
                if error.value not in _NOT_HELD:
                    return int(error.value)
            self._openings -= 1
        if self._library:
            self._library.unload()
        return 0
