"""The transport for CPU ranks on one Linux machine, where gloo would go through TCP at many times the cost.

The ranks map one file, in which each has two slots that it uses in turn. Data moves in *rounds*: a rank writes its
slot, waits at a barrier for the others, and reads theirs. The barrier keeps any rank from getting two rounds ahead, so
no slot is overwritten while it is being read. It is built from POSIX semaphores, which also order memory accesses on
CPUs that need it. The file has no name, so nothing is left behind after a kill.
"""

import ctypes
import fcntl
import itertools
import mmap
import os
import struct
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import IO, NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from typing_extensions import override

from fabric._comm.transports.base import Channel, Transport, indivisible
from fabric._core.tensors.flat import as_bytes
from fabric._launch.detect.cores import usable_cores
from fabric.errors import RankFailedError

_SWITCH = "FABRIC_SHARED_MEMORY"
_FOLDER = "/dev/shm"
SLOT_BYTES = 2**20
_CACHE_LINE = 128  # each semaphore and each header has one to itself
_HEADER = struct.Struct("16sqq")  # the operation, its length in bytes, and which round of its call this is
_SPIN_SECONDS = 500e-6
_SLEEP_NANOSECONDS = 10**8
_ONE_ROUND_BYTES = 2**17  # up to this total, every rank reduces everything, which saves a second round
_OPS: dict[str, Callable[..., Tensor]] = {
    "sum": torch.add,
    "product": torch.mul,
    "min": torch.minimum,
    "max": torch.maximum,
}


class _Layout(NamedTuple):
    """The number of the barrier's stages, and offsets into the file. The semaphores come first."""

    stages: int
    headers: int
    slots: int
    end: int


def _layout(size: int) -> _Layout:
    stages = (size - 1).bit_length()
    headers = size * stages * _CACHE_LINE
    slots = headers + 2 * size * _CACHE_LINE
    return _Layout(stages, headers, slots, end=slots + 2 * size * SLOT_BYTES)


def connect(fallback: Transport) -> "SharedMemory | None":
    """Map one file on all ranks of `fallback`. If any rank cannot, add the reason to its name and return None."""
    problem = ""
    if os.environ.get(_SWITCH) == "0":
        problem = f"{_SWITCH}=0"
    elif sys.platform != "linux":
        problem = "not Linux"

    file: IO[bytes] | None = None
    address = ""
    if fallback.rank == 0 and not problem:
        try:
            file = tempfile.TemporaryFile(dir=_FOLDER)  # noqa: SIM115
            os.posix_fallocate(file.fileno(), 0, _layout(fallback.size).end)  # fail now, not with SIGBUS later
            address = f"{os.fstat(file.fileno()).st_ino} /proc/{os.getpid()}/fd/{file.fileno()}"
        except OSError as error:
            problem = f"{_FOLDER}: {error.strerror}"
    address = fallback.channel.exchange(address.encode())[0].decode()

    memory = None
    if address and not problem:
        inode, path = address.split()
        try:
            if os.stat(path).st_ino != int(inode):  # in another container, that path is some other file
                raise FileNotFoundError(path)
            memory = SharedMemory(file or open(path, "r+b"), fallback.channel)  # noqa: SIM115
        except OSError:
            problem = "the ranks cannot open each other's memory"
    for reason in fallback.channel.exchange(problem.encode()):
        if reason:
            fallback.name += f" (no shared memory: {reason.decode()})"
            return None
    return memory


class SharedMemory(Channel):
    """The mapped file: this round's slots, and the barrier that ends the writing of them."""

    def __init__(self, file: IO[bytes], fallback: Channel) -> None:
        rank, size = fallback.rank, fallback.size
        super().__init__(rank, size, fallback.watchdog)
        self._file, self._fallback = file, fallback
        layout = _layout(size)
        self._buffer = mmap.mmap(file.fileno(), layout.end)
        self._turn = 0
        """Which of its two slots each rank writes next."""
        self._headers = [[layout.headers + (turn * size + r) * _CACHE_LINE for r in range(size)] for turn in (0, 1)]
        self._slots = [[layout.slots + (turn * size + r) * SLOT_BYTES for r in range(size)] for turn in (0, 1)]
        self._views: dict[tuple[int, torch.dtype, int], list[Tensor]] = {}
        self.subgroups: dict[ProcessGroup, SharedMemory | None] = {}
        """The mapped files of the process groups that this rank has used. All its Fabrics share them."""
        has_own_cores = size * torch.get_num_threads() <= usable_cores()
        self.spin_seconds = _SPIN_SECONDS if has_own_cores else 0.0

        self._libc = ctypes.CDLL(None)
        base = ctypes.addressof(ctypes.c_char.from_buffer(self._buffer))

        def semaphore(owner: int, stage: int) -> ctypes.c_void_p:
            return ctypes.c_void_p(base + (owner * layout.stages + stage) * _CACHE_LINE)

        # A dissemination barrier: at stage k, signal the rank 2**k above, and wait for the one 2**k below.
        self._stages = []
        for stage in range(layout.stages):
            above, below = (rank + 2**stage) % size, (rank - 2**stage) % size
            self._libc.sem_init(semaphore(rank, stage), 1, 0)
            self._stages.append((semaphore(above, stage), semaphore(rank, stage), below))
        fcntl.lockf(file, fcntl.LOCK_EX, 1, rank)  # the system releases this lock when the process dies

    @override
    def exchange(self, message: bytes) -> list[bytes]:
        rounds = []
        for done in itertools.count(0, SLOT_BYTES):
            self.raise_unless_free()  # until this rank has passed the latest barrier, the others may read its slot
            offsets, chunk = self._slots[self._turn], message[done : done + SLOT_BYTES]
            self._buffer[offsets[self.rank] : offsets[self.rank] + len(chunk)] = chunk
            lengths = self.barrier(b"exchange", len(message))
            ends = [max(0, min(SLOT_BYTES, length - done)) for length in lengths]
            rounds.append([self._buffer[at : at + end] for at, end in zip(offsets, ends, strict=True)])
            if done + SLOT_BYTES >= max(lengths):
                break
        return [b"".join(chunks) for chunks in zip(*rounds, strict=True)]

    @override
    def gather(self, message: bytes) -> list[bytes]:
        return self._fallback.gather(message)  # here every rank would hold all the messages

    @override
    def background(self) -> Channel:
        return self._fallback.background()

    def slots_like(self, chunk: Tensor, copies: int = 1) -> list[Tensor]:
        """Each rank's slot for the coming round, as a flat tensor with room for so many copies of `chunk`."""
        self.raise_unless_free()
        count = chunk.numel() * copies
        key = (self._turn, chunk.dtype, count)
        if key not in self._views:
            if len(self._views) > 256:
                self._views.clear()
            with torch.inference_mode(False):  # they are kept, and an inference tensor cannot be written later
                self._views[key] = [
                    torch.frombuffer(self._buffer, dtype=chunk.dtype, count=count, offset=offset)
                    for offset in self._slots[self._turn]
                ]
        return self._views[key]

    @indivisible
    def barrier(self, operation: bytes, length: int) -> tuple[int, ...]:
        """Wait until all ranks have written their slots for the same operation, and return each rank's `length`."""
        headers = self._headers[self._turn]
        _HEADER.pack_into(self._buffer, headers[self.rank], operation, length, self.watchdog.log.next_round())
        self._turn ^= 1
        for theirs, own, peer in self._stages:
            self._libc.sem_post(theirs)
            if self._libc.sem_trywait(own) != 0:
                self._wait(own, peer)
        operations, lengths, rounds = zip(*[_HEADER.unpack_from(self._buffer, at) for at in headers], strict=True)
        # Messages may differ in length, and have a check of their own.
        if len(set(operations)) > 1 or (operation != b"exchange" and len({*zip(lengths, rounds, strict=True)}) > 1):
            from fabric._comm.transports import failed_checks

            raise failed_checks.error_for_operations(self._fallback, f"{operation.decode()} of {length} bytes")
        return lengths

    def _wait(self, semaphore: ctypes.c_void_p, peer: int) -> None:
        since = time.monotonic()
        while time.monotonic() - since < self.spin_seconds:
            if self._libc.sem_trywait(semaphore) == 0:
                return
        while self._libc.sem_timedwait(semaphore, _timespec(time.time_ns() + _SLEEP_NANOSECONDS)) != 0:
            self.watchdog.check_wait(since)
            if self._is_alive(peer):
                continue
            if self._libc.sem_trywait(semaphore) == 0:  # it signalled just before it ended
                return
            gone, waiting = self.watchdog.members[peer], self.watchdog.rank
            raise RankFailedError(f"rank {gone} has gone while rank {waiting} was waiting for it.")

    def _is_alive(self, rank: int) -> bool:
        try:
            fcntl.lockf(self._file, fcntl.LOCK_SH | fcntl.LOCK_NB, 1, rank)
        except OSError:
            return True  # it still holds its lock
        return False


class SharedMemoryTransport(Transport):
    """Reduces in rank order, so every rank gets the same bits, however the values are divided into buckets.

    Sparse tensors go through `fallback`.
    """

    name = "shared memory"

    def __init__(self, memory: SharedMemory, fallback: Transport) -> None:
        super().__init__(memory)
        self.backend, self.memory, self.fallback = fallback.backend, memory, fallback

    @property
    @override
    def process_group(self) -> ProcessGroup | None:
        return self.fallback.process_group

    @override
    def all_reduce(self, tensor: Tensor, op: str, divisor: int = 1) -> None:
        memory = self.memory
        for chunk in _chunks(tensor):
            slots = memory.slots_like(chunk)
            if divisor == 1:
                slots[self.rank].copy_(chunk)
            else:
                torch.div(chunk, divisor, out=slots[self.rank])
            memory.barrier(op.encode(), tensor.nbytes)
            if self.size == 2 or chunk.nbytes * self.size <= _ONE_ROUND_BYTES:
                reduce_in_order(op, slots, out=chunk)
                continue
            # Each rank reduces one slice and all copy the results, so the work per rank does not grow with the job.
            results = [slot.tensor_split(self.size)[rank] for rank, slot in enumerate(memory.slots_like(chunk))]
            reduce_in_order(op, [slot.tensor_split(self.size)[self.rank] for slot in slots], results[self.rank])
            memory.barrier(b"reduced", tensor.nbytes)
            torch.cat(results, out=chunk)

    @override
    def average(self, tensor: Tensor) -> None:
        if tensor.is_sparse:
            self.fallback.average(tensor)
        else:
            self.all_reduce(tensor, "sum", divisor=self.size)

    @override
    def all_gather(self, tensor: Tensor) -> Tensor:
        rows = tensor.new_empty(self.size, tensor.numel())
        self.all_gather_into(rows, tensor)
        return rows.view(self.size, *tensor.shape)

    def all_gather_into(self, output: Tensor, tensor: Tensor) -> None:
        """Fill `output` with the ranks' tensors, one after another. `tensor` may be this rank's part of it."""
        flat, length, done = output.view(-1), tensor.numel(), 0
        is_in_place = tensor.data_ptr() == output.data_ptr() + self.rank * tensor.nbytes
        for chunk in _chunks(tensor):
            slots, count = self.memory.slots_like(chunk), chunk.numel()
            slots[self.rank].copy_(chunk)
            self.memory.barrier(b"all_gather", tensor.nbytes)
            for rank, slot in enumerate(slots):
                if rank != self.rank or not is_in_place:
                    flat.narrow(0, rank * length + done, count).copy_(slot)
            done += count

    @override
    def broadcast(self, tensor: Tensor, src: int) -> None:
        for chunk in _chunks(as_bytes(tensor)):
            slot = self.memory.slots_like(chunk)[src]
            if self.rank == src:
                slot.copy_(chunk)
            self.memory.barrier(b"broadcast", tensor.nbytes)
            if self.rank != src:
                chunk.copy_(slot)


def _timespec(nanoseconds: int) -> bytes:
    return struct.pack("ll", *divmod(nanoseconds, 10**9))


def _chunks(tensor: Tensor) -> Iterator[Tensor]:
    """Flat views that each fit in a slot."""
    flat = tensor if tensor.dim() == 1 else tensor.view(-1)
    if tensor.nbytes > SLOT_BYTES:
        yield from flat.split(SLOT_BYTES // tensor.element_size())
    elif tensor.nbytes:
        yield flat


def reduce_in_order(op: str, tensors: list[Tensor], out: Tensor) -> None:
    """Reduce two tensors or more, from the first to the last."""
    _OPS[op](tensors[0], tensors[1], out=out)
    for tensor in tensors[2:]:
        _OPS[op](out, tensor, out=out)
