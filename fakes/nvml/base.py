"""What every fake NVML function shares: the checks before a call, and opaque handles."""

import ctypes
from functools import cache
from typing import Any, NoReturn, TypeVar

import pynvml

from fakes.nvml.machine import FakeGpu, Machine

T = TypeVar("T")


def fail(code: int) -> NoReturn:
    raise pynvml.NVMLError(code)


def referent(reference: Any) -> Any:
    """What `ctypes.byref` or `ctypes.pointer` points at."""
    return reference._obj if hasattr(reference, "_obj") else reference.contents


# The handles that `_numbered` has made, and their numbers by their ids. Threads may race to make one, and
# the loser's id must not pass to another object.
_HANDLES: list[Any] = []
_NUMBERS: dict[int, int] = {}


@cache
def _numbered(pointer_type: Any, number: int) -> Any:
    """All machines share these, and each reads the number in its own table."""
    _HANDLES.append(handle := pointer_type.from_buffer_copy(ctypes.c_void_p(number)))
    _NUMBERS[id(handle)] = number
    return handle


class NvmlBase:
    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self._opened = 0
        self._boot = 0
        self._calls_until_failure: int | None = None
        self._failure: BaseException | None = None
        self._objects: list[object] = []
        self._numbers: dict[object, int] = {}

    def fail_call(self, error: BaseException | None, *, after: int = 0) -> None:
        """Let `after` calls through, then raise `error` once. None calls that off."""
        self._calls_until_failure, self._failure = after, error

    def _enter(self, gpu: FakeGpu | None = None) -> None:
        if self._calls_until_failure is not None:
            self._calls_until_failure -= 1
            if self._calls_until_failure < 0 and self._failure:
                self._calls_until_failure = None
                raise self._failure
        if not self._opened or self._boot != self._machine.boots:
            fail(pynvml.NVML_ERROR_UNINITIALIZED)
        if self._machine.driver_error:
            fail(self._machine.driver_error)
        if gpu and gpu.lost:
            fail(pynvml.NVML_ERROR_GPU_IS_LOST)

    def _handle(self, target: object, pointer_type: Any) -> Any:
        if target not in self._numbers:
            self._objects.append(target)
            self._numbers[target] = len(self._objects)
        return _numbered(pointer_type, self._numbers[target])

    def _target(self, handle: Any, kind: type[T] | tuple[type[T], ...]) -> T:
        number = _NUMBERS.get(id(handle)) or ctypes.c_void_p.from_buffer_copy(handle).value
        target = self._objects[number - 1] if number and number <= len(self._objects) else None
        if not isinstance(target, kind):
            fail(pynvml.NVML_ERROR_INVALID_ARGUMENT)
        return target

    def _gpu(self, handle: Any) -> FakeGpu:
        """`_target` and `_enter`, with a short way for the usual case, as nearly every call begins here."""
        number, machine = _NUMBERS.get(id(handle), 0), self._machine
        gpu = self._objects[number - 1] if 0 < number <= len(self._objects) else None
        if type(gpu) is not FakeGpu:
            gpu = self._target(handle, FakeGpu)
        sound = self._opened and self._boot == machine.boots and not (machine.driver_error or gpu.lost)
        if not sound or self._calls_until_failure is not None:
            self._enter(gpu)
        return gpu
