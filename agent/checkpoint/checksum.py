"""A file's checksum: the sum of its pieces' hashes, each mixed with the piece's number.

Threads can therefore check the pieces in any order, and the manifest holds one number for a file of any size.
It finds accidents. Against other users stand the directory's owner and mode.
"""

import struct
from collections.abc import Iterable
from functools import lru_cache

from xxhash import xxh3_64_intdigest

# Part of format version 1. A piece stays in a core's cache between its read and its hash.
PIECE_BYTES = 256 * 1024


def piece_hash(piece: bytes | memoryview, number: int) -> int:
    """Zeros count for nothing, so a hole need not be read, and a copy that fills it still matches."""
    digest = xxh3_64_intdigest(piece)
    if digest == _digest_of_zeros(len(piece)):
        return 0
    return xxh3_64_intdigest(struct.pack("<QQ", digest, number))


@lru_cache(maxsize=16)
def _digest_of_zeros(length: int) -> int:
    return xxh3_64_intdigest(bytes(length))


def checksum(hashes: Iterable[int]) -> str:
    """Takes the hashes of all pieces in any order, or sums of them."""
    return f"{sum(hashes) % 2**64:016x}"
