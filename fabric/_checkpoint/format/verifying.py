"""The CRC-32 of files that are read. One core does that more slowly than a disk reads, so threads share it."""

import functools
import os
import zlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from fabric._core.process.progress_bar import track
from fabric._storage.paths import StoragePath

T = TypeVar("T")

_BLOCK, _PART = 2**19, 2**24
"""A block stays in a core's cache between its read and its sum. A part is what one thread takes at a time."""
_MOST_THREADS = 4
_POLYNOMIAL, _ONE = 0xEDB88320, 1 << 31
"""A CRC-32 is a polynomial modulo this one, and has the lowest power in its highest bit."""


def checksum(place: StoragePath, size: int) -> int:
    """The CRC-32 of a file's first `size` bytes."""
    parts = [range(start, min(start + _PART, size)) for start in range(0, size, _PART)]
    crc32 = 0
    with place.open() as file:

        def of_part(part: range) -> int:
            own = 0
            for start in part[::_BLOCK]:
                length = min(_BLOCK, part.stop - start)
                own = zlib.crc32(os.pread(file.fileno(), length, start) if place.local else file.read(length), own)
            return own

        for part, own in zip(parts, checksums(place, of_part, parts, len), strict=True):
            crc32 = _multiply(crc32, _shift(8 * len(part))) ^ own
    return crc32


def checksums(
    place: StoragePath, of_part: Callable[[T], int], parts: Sequence[T], size: Callable[[T], int]
) -> list[int]:
    """The checksum of each part of a file. Unless the file is local, they are computed in order, in this thread."""
    threads = min(_MOST_THREADS, os.cpu_count() or 1) if place.local and sum(map(size, parts)) > _PART else 1
    with ThreadPoolExecutor(threads, "fabric-verify") as pool:
        sums: Iterator[int] = pool.map(of_part, parts) if threads > 1 else map(of_part, parts)
        try:
            return [next(sums) for _ in track("Checking", parts, size)]
        finally:
            pool.shutdown(cancel_futures=True)


@functools.lru_cache(maxsize=256)
def _shift(bits: int) -> int:
    """The factor for the CRC-32 of some data once so many bits follow it, which is x to the power of `bits`."""
    if bits < 32:
        return _ONE >> bits
    half = _shift(bits // 2)
    return _multiply(_multiply(half, half), _ONE >> bits % 2)


def _multiply(first: int, second: int) -> int:
    product = 0
    for power in range(32):
        if first & _ONE >> power:
            product ^= second
        second = second >> 1 ^ (_POLYNOMIAL if second & 1 else 0)
    return product
