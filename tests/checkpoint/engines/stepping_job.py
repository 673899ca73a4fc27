"""A job that takes one step on its memory whenever a file asks it to, and tells the result in another.

stepping_job.py FOLDER cuda ORDINAL...    a process on each of these GPUs, real or stand-in
stepping_job.py FOLDER holding FILE       host memory, and a file held open as ROCm holds /dev/kfd
"""

import hashlib
import os
import sys
import time
from pathlib import Path
from uuid import UUID

SIZE = 2**20


def step(data):
    return hashlib.shake_128(data).digest(SIZE)


def digest(data):
    return hashlib.sha256(data).hexdigest()


class CudaMemory:
    """Between steps, the only copy of the data is on the GPU."""

    def __init__(self, ordinal):
        from cuda.bindings import driver

        self._driver = driver
        self._call("cuInit", 0)
        self._device = self._call("cuDeviceGet", ordinal)
        self._call("cuCtxSetCurrent", self._call("cuDevicePrimaryCtxRetain", self._device))
        self._address = self._call("cuMemAlloc", SIZE)

    def _call(self, name, *arguments):
        result, *values = getattr(self._driver, name)(*arguments)
        assert result == self._driver.CUresult.CUDA_SUCCESS, (name, result)
        return values[0] if values else None

    def read(self):
        data = bytearray(SIZE)
        self._call("cuMemcpyDtoH", data, self._address, SIZE)
        return data

    def write(self, data):
        self._call("cuMemcpyHtoD", self._address, data, SIZE)

    def place(self):
        return f"GPU-{UUID(bytes=self._call('cuDeviceGetUuid', self._device).bytes)}"


class HostMemory:
    def __init__(self, held):
        os.open(held, os.O_RDWR)

    def read(self):
        return self._data

    def write(self, data):
        self._data = data

    def place(self):
        return "host"


def tell(folder, rank, text):
    (folder / f"draft-{rank}").write_text(text)
    (folder / f"draft-{rank}").rename(folder / f"told-{rank}")


def main(folder, kind, *places):
    # Before CUDA is loaded, which a fork does not survive.
    rank = next((rank for rank in range(1, len(places)) if not os.fork()), 0)
    memory = CudaMemory(int(places[rank])) if kind == "cuda" else HostMemory(places[rank])
    memory.write(step(bytes([rank])))
    tell(folder, rank, str(os.getpid()))
    while True:
        if (asked := folder / f"asked-{rank}").exists():
            asked.unlink()
            memory.write(step(memory.read()))
            tell(folder, rank, f"{digest(memory.read())} {memory.place()}")
        time.sleep(0.005)


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
