"""NCCL's rules over gloo's sockets.

The functions below replace the `c10d` operators for the simulated device. Each collective is an all-gather of bytes
through gloo, followed by arithmetic in rank order. The checks follow torch's ProcessGroupNCCL.cpp: only contiguous
device tensors, only some dtypes and reductions, and one rank for each device. As there, an asynchronous call runs on a
stream of its own, and its Work makes a stream wait, not the host. Unlike NCCL, a call returns only once every rank has
made it, and calls that do not match raise an error instead of hanging.
"""

import functools
import json
import warnings
import weakref
from datetime import timedelta

import torch
import torch.distributed as dist
from torch._prims_common import suggest_memory_format
from torch.distributed import distributed_c10d as c10d

from tests_fabric.gpusim import BACKEND, DEVICE_TYPE, DISPATCH_KEY, visible_devices

_FLOATS = {torch.float16, torch.bfloat16, torch.float32, torch.float64}
_DTYPES = {torch.bool, torch.int8, torch.uint8, torch.int32, torch.int64, torch.float8_e4m3fn, torch.float8_e5m2}
_DTYPES |= _FLOATS
_REDUCTION_NAMES = {int(value): name for name, value in dist.ReduceOp.RedOpType.__members__.items()}
_REDUCTIONS = {
    "SUM": torch.add,
    "AVG": torch.add,
    "PREMUL_SUM": torch.add,
    "PRODUCT": torch.mul,
    "MIN": torch.minimum,
    "MAX": torch.maximum,
    "BAND": torch.bitwise_and,
    "BOR": torch.bitwise_or,
    "BXOR": torch.bitwise_xor,
}
_HEADER_BYTES = 128
_first_devices = weakref.WeakKeyDictionary()
"""For each process group, the index of the device of its first call."""
_library = torch.library.Library("c10d", "IMPL")


class ProcessGroupNCCL(dist.ProcessGroupGloo):
    """Only holds the sockets. torch hands CUDA tensors to the kernels below, and finds no backend for others."""

    class Options:
        def __init__(self, is_high_priority_stream=False):
            self.is_high_priority_stream = is_high_priority_stream
            self._timeout = timedelta(minutes=10)

    def __init__(self, store, rank, size, options):
        super().__init__(store, rank, size, options._timeout)


@functools.cache
def _stream_of_group(group_name, device):
    return torch.Stream(device)


class Call:
    """One collective, from the checks on its tensors to the Work that it returns.

    `inputs` and `results` are CPU tensors over the memory of the device tensors that the caller passed.
    """

    def __init__(self, name, group, inputs, outputs, async_op, op=None, root=None):
        group = dist.ProcessGroup.unbox(group)
        self.device = inputs[0].device
        self.rank, self.size = group.rank(), group.size()
        self.sockets = group._get_backend(self.device)
        self.is_nccl = group.name() != "gloo"  # gloo takes GPU tensors too, with fewer rules
        _first_devices.setdefault(group, self.device.index)
        if self.is_nccl and (graph := getattr(torch._C._CUDAGraph, "capturing", None)):
            graph.holding_collectives.add(graph)
        self.outputs = outputs
        self.op = op
        self.reduction = None if op is None else _REDUCTION_NAMES[op.op()]
        self.signature = " ".join(str(p) for p in (name, self.reduction, root, inputs[0].dtype) if p is not None)

        for tensor in inputs:
            self._check(tensor, must_be_contiguous=True)
        for tensor in outputs:  # torch fills a list of outputs by copying, so any layout will do there
            self._check(tensor, must_be_contiguous=name not in ("allgather_", "gather_"))

        self.stream = torch.accelerator.current_stream(self.device)
        if async_op:
            own_stream = _stream_of_group(group.group_name, self.device)
            own_stream.wait_stream(self.stream)
            self.stream = own_stream
            for tensor in (*inputs, *outputs):
                torch.ops.gpusim.hold_for_stream(tensor, own_stream)
        with self.stream:
            self.inputs = [torch.ops.gpusim.host_view(tensor, False, name) for tensor in inputs]
            self.results = [torch.ops.gpusim.host_view(tensor, True, name) for tensor in outputs]

    def _check(self, tensor, must_be_contiguous):
        if tensor.device != self.device:
            raise ValueError("Tensors must be CUDA and dense" if tensor.is_cpu else "Tensors must be on one GPU")
        if not self.is_nccl:
            return
        if must_be_contiguous and not tensor.is_contiguous(memory_format=suggest_memory_format(tensor)):
            raise ValueError("Tensors must be contiguous")
        if tensor.dtype not in _DTYPES:
            raise TypeError(f"Input tensor data type is not supported for NCCL process group: {tensor.dtype}")
        if self.reduction in ("BAND", "BOR", "BXOR"):
            raise ValueError(f"Cannot use ReduceOp.{self.reduction} with NCCL")
        if self.reduction == "AVG" and tensor.dtype == torch.bool:
            raise TypeError("Cannot use ReduceOp.AVG with boolean inputs")
        if self.reduction == "PREMUL_SUM" and tensor.dtype not in _FLOATS:
            raise TypeError("PreMulSum Data type must be half, float, bfloat16 or double")

    def _all_gather_bytes(self, own):
        if self.size == 1:
            return [own.clone()]
        rows = [torch.empty_like(own) for _ in range(self.size)]
        self.sockets.allgather([rows], [own]).wait()
        return rows

    def exchange(self, tensor, equal_sizes=True):
        """Return every rank's tensor, flat and in the order of its memory, which is all that NCCL sees."""
        own = _flat_memory(tensor).view(torch.uint8)
        header = json.dumps([self.signature, len(own), visible_devices()[self.device.index]])
        header = torch.frombuffer(bytearray(header.encode().ljust(_HEADER_BYTES)), dtype=torch.uint8)
        headers = [json.loads(row.numpy().tobytes()) for row in self._all_gather_bytes(header)]
        signatures, lengths, devices = zip(*headers, strict=True)
        if self.is_nccl and len(set(devices)) < self.size:
            raise dist.DistBackendError(f"NCCL error: Duplicate GPU detected: the ranks are on devices {devices}")
        if len(set(signatures)) > 1 or (equal_sizes and len(set(lengths)) > 1):
            raise dist.DistBackendError(f"gpusim: NCCL would hang or corrupt data on {signatures} of {lengths} bytes")
        padding = own.new_zeros(max(lengths) - len(own) + 8)  # gloo needs equal sizes, and none empty
        rows = self._all_gather_bytes(torch.cat([own, padding]))
        return [row[:length].view(tensor.dtype) for row, length in zip(rows, lengths, strict=True)]

    def reduce(self, tensor):
        rows = self.exchange(tensor)
        if self.reduction == "PREMUL_SUM":
            rows = [row * torch.ops.gpusim.premultiplier(self.op) for row in rows]
        total = functools.reduce(_REDUCTIONS[self.reduction], rows)
        return total / self.size if self.reduction == "AVG" else total

    def finish(self, values):
        """Write `values` to the outputs, and return the Work."""
        for result, value in zip(self.results, values, strict=True):
            if result.numel() != value.numel():
                raise ValueError(f"The output has {result.numel()} elements, and the collective gives {value.numel()}")
            _flat_memory(result).copy_(value)
        with self.stream:
            future = torch.futures.Future(devices=[self.device])
            future.set_result(list(self.outputs) or [torch.empty(1, device=self.device)])
        return torch._C._distributed_c10d._create_work_from_future(future).boxed()


def _flat_memory(tensor):
    if torch.ops.aten.is_non_overlapping_and_dense(tensor):
        return tensor.as_strided((tensor.numel(),), (1,))
    return tensor.view(-1)


def allreduce_(tensors, group, op, sparse_indices, async_op=True, timeout=-1):
    return tensors, allreduce_coalesced_(tensors, group, op, async_op)


def allreduce_coalesced_(tensors, group, op, async_op=True, timeout=-1):
    call = Call("allreduce_", group, tensors, tensors, async_op, op)
    return call.finish([call.reduce(tensor) for tensor in call.inputs])


def reduce_(tensors, group, op, root, root_tensor, async_op=True, timeout=-1):
    call = Call("reduce_", group, tensors, tensors, async_op, op, root)
    total = call.reduce(call.inputs[0])
    return call.finish([total if call.rank == root else _flat_memory(call.inputs[0])])


def broadcast_(tensors, group, root, root_tensor, async_op=True, timeout=-1):
    call = Call("broadcast_", group, tensors, tensors, async_op, root=root)
    return tensors, call.finish([call.exchange(call.inputs[0])[root]])


def allgather_(outputs, inputs, group, async_op=True, timeout=-1):
    call = Call("allgather_", group, inputs, outputs[0], async_op)
    return outputs, call.finish(call.exchange(call.inputs[0], equal_sizes=len({t.numel() for t in outputs[0]}) == 1))


def gather_(outputs, inputs, group, root, async_op=True, timeout=-1):
    call = Call("gather_", group, inputs, outputs[0] if outputs else [], async_op, root=root)
    return call.finish(call.exchange(call.inputs[0])[: len(call.results)])


def scatter_(outputs, inputs, group, root, async_op=True, timeout=-1):
    call = Call("scatter_", group, inputs[0] if inputs else outputs, outputs, async_op, root=root)
    rows = call.exchange(torch.cat([_flat_memory(tensor) for tensor in call.inputs]), equal_sizes=False)
    return outputs, call.finish([rows[root].view(call.size, -1)[call.rank]])


def allgather_into_tensor_coalesced_(outputs, inputs, group, async_op=True):
    if dist.ProcessGroup.unbox(group).name() == "gloo":
        raise RuntimeError("gpusim: gloo would crash on GPU tensors in this all-gather, which DTensors use")
    return _all_gather_each(outputs, inputs, group, async_op)


def _all_gather_each(outputs, inputs, group, async_op):
    call = Call("_allgather_base_", group, inputs, outputs, async_op)
    return call.finish([torch.cat(call.exchange(tensor)) for tensor in call.inputs])


def _allgather_base_(output, given, group, async_op=True, timeout=-1):
    return output, _all_gather_each([output], [given], group, async_op)


def reduce_scatter_tensor_coalesced_(outputs, inputs, group, op, async_op=True, timeout=-1):
    call = Call("_reduce_scatter_base_", group, inputs, outputs, async_op, op)
    return call.finish([call.reduce(tensor).view(call.size, -1)[call.rank] for tensor in call.inputs])


def _reduce_scatter_base_(output, given, group, op, async_op=True, timeout=-1):
    return output, reduce_scatter_tensor_coalesced_([output], [given], group, op, async_op)


def reduce_scatter_(outputs, inputs, group, op, async_op=True, timeout=-1):
    call = Call("reduce_scatter_", group, inputs[0], outputs, async_op, op)
    return outputs, call.finish([[call.reduce(tensor) for tensor in call.inputs][call.rank]])


def alltoall_(outputs, inputs, group, async_op=True, timeout=-1):
    call = Call("alltoall_", group, inputs, outputs, async_op)
    return outputs, call.finish([call.exchange(tensor, equal_sizes=False) for tensor in call.inputs][call.rank])


def alltoall_base_(output, given, group, output_sizes, input_sizes, async_op=True, timeout=-1):
    call = Call("alltoall_base_", group, [given], [output], async_op)
    parts = call.inputs[0].split(input_sizes or len(given) // call.size)
    return call.finish([torch.cat([call.exchange(part, equal_sizes=False) for part in parts][call.rank])])


def barrier(tensor, group, device_ids, async_op=True, timeout=-1):
    unboxed = dist.ProcessGroup.unbox(group)
    if DEVICE_TYPE == "cuda" and unboxed.name() != "gloo" and not device_ids and not unboxed.bound_device_id:
        device_ids = [_first_devices.get(unboxed, dist.get_rank() % len(visible_devices()))]  # as torch guesses
    token = torch.zeros(1, device=torch.device(DEVICE_TYPE, *device_ids[:1]))
    call = Call("barrier", group, [token], [token], False)
    work = call.finish(call.exchange(call.inputs[0])[:1])
    call.stream.synchronize()
    return work


_KERNELS = [
    *(allreduce_, allreduce_coalesced_, reduce_, broadcast_, allgather_, gather_, scatter_, barrier),
    *(allgather_into_tensor_coalesced_, _allgather_base_, reduce_scatter_tensor_coalesced_, _reduce_scatter_base_),
    *(reduce_scatter_, alltoall_, alltoall_base_),
]


def _shutdown(group, shutdown=dist.ProcessGroup.shutdown):
    if group.name() != "gloo" and torch._C._CUDAGraph.holding_collectives:
        raise dist.DistBackendError("gpusim: NCCL would wait until the CUDA graphs that hold its calls are gone")
    shutdown(group)


def install():
    if DEVICE_TYPE == "cuda":
        c10d.ProcessGroupNCCL = dist.ProcessGroupNCCL = ProcessGroupNCCL
        c10d._NCCL_AVAILABLE, c10d.default_pg_nccl_timeout = True, timedelta(minutes=10)
        dist.ProcessGroup.shutdown = _shutdown
        dist.Logger.set_runtime_stats_and_log = lambda logger: None  # DDP's timer for CUDA is in the CUDA build alone
    else:
        dist.Backend.register_backend(BACKEND, dist.ProcessGroupGloo, devices=[DEVICE_TYPE])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for kernel in _KERNELS:
            _library.impl(kernel.__name__, kernel, DISPATCH_KEY, allow_override=True)
