"""The one object through which the rest of fabric talks to other ranks.

Whatever all ranks must do together happens inside a named *call*, so that an error can say where each rank is:

    with comm.call("setup"):
        sizes = comm.all_gather_object(len(dataset))

The methods that a user reaches through `Fabric` begin a call of their own. The others expect to be inside one.
"""

import math
import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import timedelta
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from fabric._comm.collectives import reduce_and_broadcast
from fabric._comm.collectives.checks import Describe, check_same, checked_exchange
from fabric._comm.transports.base import LocalChannel, LocalTransport, Transport
from fabric._core.process import interrupts
from fabric._core.process.timeline import Activity, Timeline
from fabric._core.tensors import torch_private
from fabric._core.tensors.batch_share import BatchShare
from fabric._core.tensors.packing import pack, unpack
from fabric.errors import ConfigError

if TYPE_CHECKING:
    from fabric._comm.collectives.gather import Gatherer

T = TypeVar("T")
DEFAULT_TIMEOUT = timedelta(minutes=30)
_SMALL_OBJECT_ELEMENTS = 2**16


class Communicator:
    """The collectives of a set of ranks.

    Args:
        transport: What carries the data.
        device: This rank's device, on which results arrive.
        timeout: How long a call waits for a slow rank.
    """

    def __init__(self, transport: Transport, device: torch.device, timeout: timedelta = DEFAULT_TIMEOUT) -> None:
        self.transport = transport
        self.device = device
        self.timeout = timeout
        self.rank, self.size = transport.rank, transport.size
        self.name = transport.name
        """What carries the data, such as "nccl" or "shared memory"."""
        self.backend = transport.backend
        """The backend of `process_group`, such as "nccl" or "cpu:gloo,cuda:nccl"."""
        self.uses_shared_memory = self.name == "shared memory"
        """Whether the cores that compute also do the communicating, so that the two cannot overlap."""
        self.watchdog = transport.watchdog
        self.timeline = Timeline()
        """Where this rank's time goes. Its subgroups have the same one."""
        self.batch_share = BatchShare()
        """How much this rank's batch counts. Its subgroups have the same one."""
        self.supports_float64 = True
        """Whether the device computes in fp64. If not, the results for Python floats are on the CPU."""
        self._timeout_seconds = timeout.total_seconds()
        self._subgroups: dict[Any, Communicator] = {}

    @classmethod
    def local(cls, device: torch.device) -> "Communicator":
        """The communicator of a job that has one process."""
        return cls(LocalTransport(LocalChannel()), device)

    @property
    def process_group(self) -> dist.ProcessGroup | None:
        """The torch.distributed group of these ranks that suits the device and the timeout, if they have one.

        It is not always the default group. All ranks must read it together the first time, since that may create it.
        """
        return self.transport.process_group

    def for_group(self, group: Any) -> "Communicator":
        """The communicator of a process group that this rank is in, with the same timeout. None means all ranks.

        Its calls are not counted among those of the whole job, since not every rank makes them.
        """
        if group is None or group is dist.group.WORLD:
            return self
        if not isinstance(group, dist.ProcessGroup) or group not in self._subgroups:
            from fabric._comm.transports.subgroups import transport_for

            transport = transport_for(group, self.transport, self._timeout_seconds)
            if transport is self.transport:
                return self
            self._subgroups[group] = self._of_same_job(transport)
        return self._subgroups[group]

    def for_this_rank(self) -> "Communicator":
        """The communicator of a group that has only this rank."""
        return self._of_same_job(LocalTransport(LocalChannel()))

    def _of_same_job(self, transport: Transport) -> "Communicator":
        comm = Communicator(transport, self.device, self.timeout)
        comm.timeline, comm.batch_share, comm.supports_float64 = self.timeline, self.batch_share, self.supports_float64
        return comm

    def call(self, name: str, no_timeout: bool = False) -> AbstractContextManager[None]:
        """The context of a call that all ranks make.

        Errors show `name` and the user's line. A call made inside another one counts as part of the outer one.
        """
        return self.watchdog.call(name, math.inf if no_timeout else self._timeout_seconds)

    def call_in_pass(self, name: str) -> AbstractContextManager[None]:
        """`call`, for a collective that autograd may run. There it is a part of the pass's one call, "backward".

        A pass begins that call at a parameter's first gradient, which may come before this collective on one rank and
        after it on another. So that they agree on the numbers, this call and the next "backward" have the same one.
        """
        if torch_private.is_inside_backward():
            return self.watchdog.call("backward", self._timeout_seconds, is_continued=True)
        return self.call(name)

    @contextmanager
    def long_call(self, name: str, activity: Activity = Activity.SAVING) -> Iterator[None]:
        """A call that reads or writes files. All ranks must begin it within the timeout, and may then take any time.

        From then on, a first Ctrl-C waits for its end.
        """
        with self.call(name):
            if self.size > 1:
                self.checked_all_gather()
                self.watchdog.log.may_take_any_time = True
            with interrupts.during_checkpoint, self.timeline.span(activity, name):
                yield

    def waiting(self) -> AbstractContextManager[None]:
        """A context in which the call under way communicates, for `Fabric.report` and the profiler."""
        return self.timeline.span(Activity.RANKS, self.watchdog.current.name) if self.size > 1 else nullcontext()

    def begin_waiting(self) -> None:
        """`waiting`, for a hook that runs before torch communicates. A later hook calls `timeline.end`."""
        if self.size > 1 and self.timeline.is_recording():
            self.timeline.recorder().begin(Activity.RANKS, self.watchdog.current.name)

    def wait_checks(self) -> None:
        """Finish the checks that run beside collectives on a device, and raise if one has failed."""
        self.watchdog.state.pending_checks.finish()

    # What a user calls. `Fabric` documents these.

    def barrier(self) -> None:
        """Wait until all ranks are here. Does not wait for the device."""
        with self.call("barrier"):
            self.checked_all_gather()

    def broadcast(self, obj: T, src: int = 0, device: torch.device | None = None) -> T:
        """Rank `src`'s object, with its tensors on `device`, which is this rank's by default."""
        if not isinstance(src, int) or not 0 <= src < self.size:
            raise ConfigError(f"src={src!r} is not a rank of this job. Give one from 0 to {self.size - 1}.")
        with self.call("broadcast"), self.waiting():
            return reduce_and_broadcast.broadcast(self.transport, device or self.device, obj, src)

    def all_reduce(self, data: Any, reduce_op: Any = "mean", counts: bool = True, sync_grads: bool = False) -> Any:
        """Reduce every tensor and number in `data`. Unless this rank `counts`, it adds nothing to a sum or product."""
        op = reduce_and_broadcast.parse_reduce_op(reduce_op)
        leaves = reduce_and_broadcast.Leaves("all_reduce", data, self.device, self.supports_float64)
        if sync_grads:
            from fabric._comm.collectives import reduce_with_gradients

            with self.call_in_pass(f"all_reduce({op!r}, sync_grads=True)"), self.waiting():
                is_repeat, backward = self.batch_share.is_from_repeats(data), self._sum_gradient_of_this_call(counts)
                return reduce_with_gradients.all_reduce(self.transport, leaves, op, counts, is_repeat, backward)
        with self.call("all_reduce"), self.waiting():
            if reduce_and_broadcast.can_reduce_in_place(leaves, op):
                reduce_and_broadcast.reduce_flats(self.transport, leaves, leaves.tensors, op, counts)
                return data
            from fabric._comm.collectives.reduce_copies import all_reduce

            return all_reduce(self.transport, leaves, op, counts)

    def all_gather(self, data: Any, sync_grads: bool = False) -> Any:
        """Stack every tensor and number in `data` over the ranks."""
        from fabric._comm.collectives.all_gather import all_gather

        leaves = reduce_and_broadcast.Leaves("all_gather", data, self.device, self.supports_float64)
        with self.call_in_pass("all_gather"), self.waiting():
            return all_gather(self.transport, leaves, sync_grads, self._sum_gradient_of_this_call())

    def gather(self, data: Any, pad_value: float | None = None, first_partners: Sequence[int] | None = None) -> Any:
        """The ranks' values, concatenated in rank order. Each rank's entry in `first_partners` stands for it."""
        partners = first_partners or range(self.size)
        with self.call_in_pass("gather"), self.waiting():
            sum_gradient = self._sum_gradient_of_this_call(counts=partners[self.rank] == self.rank)
            return self._gatherer.gather(data, pad_value, partners, sum_gradient)

    @cached_property
    def _gatherer(self) -> "Gatherer":
        from fabric._comm.collectives.gather import Gatherer

        return Gatherer(self.transport, self.device, self.batch_share)

    def _sum_gradient_of_this_call(self, counts: bool = True) -> Callable[[Tensor], Tensor]:
        """The backward pass of the call under way. Its check tells that call from others with the same shapes."""
        call = self.watchdog.current
        return partial(self.sum_gradient, subject=f"the gradient of {call.name} (call {call.number})", counts=counts)

    def any(self, name: str, flag: bool) -> bool:
        """Whether `flag` is true on any rank, in a call of that name. Involves no device."""
        if self.size == 1:
            return flag
        with self.call(name):
            return b"1" in self.checked_all_gather(payload=b"1" if flag else b"")

    # Python objects. These check that all ranks are in the same call.

    def checked_all_gather(
        self, subject: object = None, payload: bytes = b"", describe: Describe = list, advice: str | None = None
    ) -> list[bytes]:
        """Every rank's payload, provided that the `repr` of `subject` is the same on all ranks.

        `describe` gives the subject in words for the error, and is called only if there is one. `advice` is the
        error's last line.
        """
        with self.waiting():
            return checked_exchange(self.transport, subject, payload, describe, advice)

    def check_same(self, subject: object, describe: Describe, advice: str | None = None) -> None:
        """The same check with no payload, for every step: on a device it does not wait, and the error comes later.

        There `describe` is always called, and only its first kilobyte is sent.
        """
        if self.size > 1:
            with self.waiting():
                check_same(self.transport, self.device.type == "cpu", subject, describe, advice)

    def all_gather_object(self, value: T) -> list[T]:
        """Every rank's small picklable value."""
        if self.size == 1:
            return [value]
        return [pickle.loads(data) for data in self.checked_all_gather(payload=pickle.dumps(value))]

    def distinct_objects(self, value: T) -> list[T]:
        """Like `all_gather_object`, but a value that several ranks have is listed once, where the first has it."""
        if self.size == 1:
            return [value]
        return [pickle.loads(data) for data in dict.fromkeys(self.checked_all_gather(payload=pickle.dumps(value)))]

    def gather_object(self, obj: T) -> list[T]:
        """Every rank's object, on rank 0's CPU. The other ranks get an empty list, and hold one object at a time."""
        if self.size == 1:
            return [obj]
        skeleton, tensors = pack(obj)
        is_small = sum(tensor.numel() for tensor in tensors) < _SMALL_OBJECT_ELEMENTS
        are_large = self.checked_all_gather(payload=b"" if is_small else b"1")
        own = pickle.dumps((skeleton, [tensor.cpu() for tensor in tensors])) if is_small else b""
        objects = [unpack(*pickle.loads(data)) if data else obj for data in self.transport.channel.gather(own)]
        for rank, is_large in enumerate(are_large):
            if is_large:
                theirs = self.broadcast(obj, rank, torch.device("cpu"))
                if self.rank == 0:
                    objects[rank] = theirs
                del theirs
        return objects

    def run_or_raise_all(self, work: Callable[[], T]) -> T:
        """Call `work` on each rank. If it raises on one, it raises on all."""
        try:
            result = work()
        except Exception as error:
            self.propagate_error(error)
            raise
        self.propagate_error(None)
        return result

    def propagate_error(self, error: BaseException | None) -> None:
        """Tell the other ranks whether this one has failed. If it has not but another has, raise that one's error."""
        if self.size == 1:
            return
        if error is not None:
            from fabric._comm.collectives.shared_errors import encode

            self.checked_all_gather(payload=encode(error))
        elif any(messages := self.checked_all_gather()):
            from fabric._comm.collectives.shared_errors import first_of

            raise first_of(messages)

    # Tensors of a model's forward and backward passes. These check that all ranks name the same `subject`.

    def checked_all_gather_tensor(self, tensor: Tensor, subject: str) -> Tensor:
        """The ranks' small tensors, stacked on a new first axis, unseen by autograd."""
        from fabric._comm.collectives.all_gather import checked_all_gather_tensor

        with self.waiting():
            return checked_all_gather_tensor(self.transport, tensor, subject)

    def sum_gradient(self, gradient: Tensor, subject: str, counts: bool = True) -> Tensor:
        """The backward pass of a collective: the sum of the gradients of the ranks that count. It begins a call."""
        from fabric._comm.collectives.all_gather import checked_sum
        from fabric._comm.collectives.gradients import SumOverRanks

        def sum_over_ranks(tensor: Tensor) -> Tensor:
            with self.call_in_pass("backward"), self.waiting():
                return checked_sum(self.transport, tensor if counts else torch.zeros_like(tensor), subject)

        again = partial(self.sum_gradient, subject=subject, counts=counts)
        return self.batch_share.sum_gradient(gradient, lambda tensor: SumOverRanks.apply(tensor, sum_over_ranks, again))

    # Tensors. These check nothing: the caller knows that shapes and dtypes are the same on all ranks.

    def average_(self, tensor: Tensor) -> None:
        """Average a contiguous tensor in place."""
        with self.waiting():
            self.transport.average(tensor)

    def all_reduce_(self, tensor: Tensor, op: str) -> None:
        """Reduce a contiguous tensor in place. `op` is "sum", "product", "min" or "max"."""
        with self.waiting():
            reduce_and_broadcast.reduce_in_place(self.transport, tensor, op)

    def all_gather_tensor(self, tensor: Tensor) -> Tensor:
        """The ranks' contiguous tensors, stacked on a new first axis."""
        with self.waiting():
            return self.transport.all_gather(tensor)

    def broadcast_coalesced(self, tensors: Iterable[Tensor], src: int = 0) -> None:
        """Overwrite any number of tensors with those of rank `src`, in few collectives, unseen by autograd."""
        with self.waiting():
            reduce_and_broadcast.broadcast_coalesced(self.transport, tensors, src)

    def flush_graph(self) -> None:
        """Start the collectives that a lazy device has only recorded. Call this before reading a result."""
        self.transport.flush_graph()
