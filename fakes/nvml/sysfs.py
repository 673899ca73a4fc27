"""What a machine's sysfs says of its GPUs. The board has two sockets, which take turns at four slots each."""

from collections.abc import Sequence
from functools import cache

from agent.hardware import host

FIRST_BUS = 0x1A
BUSES_PER_SLOT = 3


@cache
def slot_of(address: str) -> int:
    return (int(address[-7:-5], 16) - FIRST_BUS) // BUSES_PER_SLOT


def socket_of(slot: int) -> int:
    return slot // 4 % 2


def read(path: str, addresses: Sequence[str]) -> str:
    address = path.split("/")[-2]
    return _files(address).get(path, "") if address in addresses else ""


@cache
def _files(address: str) -> dict[str, str]:
    return {
        host.NUMA_NODE.format(address=address): str(socket_of(slot_of(address))),
        host.PCI_CLASS.format(address=address): "0x030200",
    }
