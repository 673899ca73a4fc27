"""The catalog's bytes on the LUN: two copies of one record. docs/storage-format.md describes them.

A commit writes one copy and then the other, each payload before its header. So whenever it stops, one copy is
whole; and once it has returned, either copy can be lost.
"""

import errno
import hashlib
import struct
import zlib
from dataclasses import dataclass
from typing import Protocol

from agent.storage.lun.errors import Damaged, NewerFormat, RecordFull
from agent.storage.lun.store import MAX_PAYLOAD, Record

FORMAT = 1
BLOCK = 4096
SLOT = BLOCK + MAX_PAYLOAD
SIZE = 2 * SLOT

_MAGIC = b"GPUPLANE"
# The magic, the format and the block's closing CRC stay where they are in every later format.
_HEADER = struct.Struct("<8sIIQ32s")
_CRC = struct.Struct("<I")
_STARTS = (0, SLOT)


class Medium(Protocol):
    """Offsets and lengths are whole blocks."""

    def read(self, offset: int, length: int) -> bytes: ...

    def write(self, offset: int, data: bytes) -> None:
        """Durable on return."""


@dataclass(frozen=True)
class _Header:
    length: int
    generation: int
    digest: bytes

    @classmethod
    def of(cls, record: Record) -> "_Header":
        return cls(len(record.payload), record.generation, hashlib.sha256(record.payload).digest())

    def block(self) -> bytes:
        body = _HEADER.pack(_MAGIC, FORMAT, self.length, self.generation, self.digest)
        body = body.ljust(BLOCK - _CRC.size, b"\0")
        return body + _CRC.pack(zlib.crc32(body))


class Slots:
    """`initialise`, `recover` and `write` are for the holder of the mutex; the rest can run beside them."""

    def __init__(self, medium: Medium) -> None:
        self._medium = medium
        self._last_read: tuple[_Header, Record] | None = None

    def initialise(self) -> None:
        self.write(Record(0, b""))

    def generation(self) -> int:
        generations = [header.generation for header in self._headers() if header]
        return max(generations) if generations else self.read().generation

    def read(self) -> Record:
        headers = self._headers()
        while True:
            present = [(header, start) for header, start in zip(headers, _STARTS, strict=True) if header]
            for header, start in sorted(present, key=lambda slot: -slot[0].generation):
                if (last := self._last_read) and last[0] == header:
                    return last[1]
                if record := self._record(start, header):
                    self._last_read = header, record
                    return record
            # A writer can spoil both of our reads, but not without finishing a header between them.
            before, headers = headers, self._headers()
            if headers == before:
                raise _damaged()

    def recover(self) -> Record:
        """The latest record, after making both copies equal to it."""
        headers = self._headers()
        copies = [
            header and self._record(start, header) for header, start in zip(headers, _STARTS, strict=True)
        ]
        if not (whole := [copy for copy in copies if copy]):
            raise _damaged()
        latest = max(whole, key=lambda record: record.generation)
        # Somebody may have read a later record before it decayed, so its number is never used again.
        if (highest := max(header.generation for header in headers if header)) > latest.generation:
            renumbered = Record(highest + 1, latest.payload)
            for start, _ in sorted(zip(_STARTS, copies, strict=True), key=lambda slot: slot[1] is not None):
                self._write_copy(start, renumbered)
            return renumbered
        for start, copy in zip(_STARTS, copies, strict=True):
            if copy != latest:
                self._write_copy(start, latest)
        return latest

    def write(self, record: Record) -> None:
        """Both copies must be whole beforehand."""
        if len(record.payload) > MAX_PAYLOAD:
            raise RecordFull(
                f"the catalog would take {len(record.payload)} bytes of the {MAX_PAYLOAD} that it has: "
                "delete volumes or snapshots"
            )
        for start in _STARTS:
            self._write_copy(start, record)

    def _write_copy(self, start: int, record: Record) -> None:
        if record.payload:
            self._medium.write(start + BLOCK, record.payload.ljust(_padded(len(record.payload)), b"\0"))
        self._medium.write(start, _Header.of(record).block())

    def _headers(self) -> list[_Header | None]:
        return [_parse(self._read(start, BLOCK)) for start in _STARTS]

    def _record(self, start: int, header: _Header) -> Record | None:
        payload = self._read(start + BLOCK, _padded(header.length))[: header.length] if header.length else b""
        record = Record(header.generation, payload)
        return record if _Header.of(record) == header else None

    def _read(self, offset: int, length: int) -> bytes:
        try:
            return self._medium.read(offset, length)
        except OSError as error:
            # A bad sector is a damaged copy. Any other error says nothing about what the copy holds.
            if error.errno != errno.ENODATA:
                raise
            return bytes(length)


def _parse(block: bytes) -> _Header | None:
    body, (crc,) = block[: -_CRC.size], _CRC.unpack(block[-_CRC.size :])
    magic, version, length, generation, digest = _HEADER.unpack_from(body)
    if magic != _MAGIC or crc != zlib.crc32(body):
        return None
    if version > FORMAT:
        raise NewerFormat(
            f"the catalog has format {version}, and this release reads {FORMAT}: upgrade gpuplane"
        )
    return _Header(length, generation, digest) if length <= MAX_PAYLOAD else None


def _padded(length: int) -> int:
    return -(-length // BLOCK) * BLOCK


def _damaged() -> Damaged:
    return Damaged("both copies of the catalog are damaged: restore the whole LUN from a backup")
