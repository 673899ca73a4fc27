"""As much of a virtual machine as it takes to use a vhost-user disk: one queue, one request at a time."""

import mmap
import os
import select
import socket
import struct
from contextlib import ExitStack

_QUEUE = 8
# Where each part lies in the machine's memory.
_AVAILABLE, _USED, _HEADER, _STATUS, _DATA, _MEMORY = 0x100, 0x200, 0x300, 0x400, 0x1000, 0x2000
_GET_FEATURES, _SET_FEATURES, _SET_OWNER, _SET_MEM_TABLE = 1, 2, 3, 5
_SET_NUM, _SET_ADDR, _SET_BASE, _SET_KICK, _SET_CALL = 8, 9, 10, 12, 13
_SET_BACKEND_CHANNEL = 21
_VERSION_1 = 1 << 32
_NEXT, _DEVICE_WRITES = 1, 2


class Disk(ExitStack):
    def __init__(self, path):
        super().__init__()
        self._socket = self.enter_context(socket.socket(socket.AF_UNIX))
        self._socket.settimeout(60)
        self._socket.connect(str(path))
        memory, self._kick, self._call = descriptors = os.memfd_create("ram"), os.eventfd(0), os.eventfd(0)
        for descriptor in descriptors:
            self.callback(os.close, descriptor)
        os.ftruncate(memory, _MEMORY)
        self._ram, self._sent = self.enter_context(mmap.mmap(memory, _MEMORY)), 0
        self._send(_SET_OWNER)
        self.notices, theirs = map(self.enter_context, socket.socketpair())
        self._send(_SET_BACKEND_CHANNEL, b"", theirs.fileno())
        self._send(_SET_FEATURES, struct.pack("Q", _VERSION_1))
        self._send(_SET_MEM_TABLE, struct.pack("IIQQQQ", 1, 0, 0, _MEMORY, 0, 0), memory)
        self._send(_SET_NUM, struct.pack("II", 0, _QUEUE))
        self._send(_SET_BASE, struct.pack("II", 0, 0))
        self._send(_SET_ADDR, struct.pack("IIQQQQ", 0, 0, 0, _USED, _AVAILABLE, 0))
        self._send(_SET_CALL, bytes(8), self._call)
        self._send(_SET_KICK, bytes(8), self._kick)
        # Its answer shows that all of the above has been taken in.
        self._send(_GET_FEATURES)
        with self._socket.makefile("rb") as answers:
            assert len(answers.read(20)) == 20

    def write(self, sector, data):
        self._ram[_DATA : _DATA + len(data)] = data
        self._request(1, sector, len(data), 0)

    def read(self, sector, length):
        self._ram[_DATA : _DATA + length] = bytes(length)
        self._request(0, sector, length, _DEVICE_WRITES)
        return self._ram[_DATA : _DATA + length]

    def _request(self, kind, sector, length, direction):
        struct.pack_into("IIQ", self._ram, _HEADER, kind, 0, sector)
        parts = (_HEADER, 16, _NEXT), (_DATA, length, _NEXT | direction), (_STATUS, 1, _DEVICE_WRITES)
        for index, part in enumerate(parts):
            struct.pack_into("QIHH", self._ram, 16 * index, *part, index + 1)
        self._sent += 1
        struct.pack_into("H", self._ram, _AVAILABLE + 2, self._sent)
        os.eventfd_write(self._kick, 1)
        while struct.unpack_from("H", self._ram, _USED + 2) != (self._sent,):
            assert select.select([self._call], [], [], 60)[0], "the disk did not answer"
            os.eventfd_read(self._call)
        assert self._ram[_STATUS] == 0

    def _send(self, request, payload=b"", *descriptors):
        socket.send_fds(self._socket, [struct.pack("III", request, 1, len(payload)) + payload], descriptors)
