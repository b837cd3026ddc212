"""The part of `torch._C` that a CPU build lacks. torch.cuda's own Python code runs on it unchanged."""

import itertools
import os
import sys
import weakref
from types import SimpleNamespace

from tests_fabric.gpusim import visible_devices

torch = sys.modules["torch"]  # still being imported
C = torch._C
_started_in = None
"""The id of the process that started CUDA. Any other process that inherits it is a bad fork."""
_urgent_streams = itertools.cycle(range(33, 65))


class _Stream(C.Stream):
    priority = 0

    def __new__(cls, priority=0, **known):
        if priority < 0 and not known:  # as on CUDA, urgent streams have a pool of their own
            default = C._accelerator_getStream(_current())
            known = {"device_index": default.device_index, "device_type": default.device_type}
            known["stream_id"] = next(_urgent_streams)
        return super().__new__(cls, **known) if known else super().__new__(cls, torch.device("cuda", _current()))

    @property
    def cuda_stream(self):
        return self.stream_id

    def __eq__(self, other):
        return (self.device, self.stream_id) == (other.device, other.stream_id)


class _Event(C.Event):
    cuda_event = 0

    def __new__(cls, external=False, **options):
        return super().__new__(cls, "cuda", **options)


class _Graph:
    """A CUDA graph that only remembers whether it has captured a collective. What it captures runs at once."""

    capturing = None
    holding_collectives = weakref.WeakSet()

    def __new__(cls, keep_graph=False):
        return super().__new__(cls)

    def capture_begin(self, **options):
        _Graph.capturing = self

    def capture_end(self):
        _Graph.capturing = None

    def replay(self):
        raise NotImplementedError("gpusim cannot replay a CUDA graph")

    def reset(self):
        _Graph.holding_collectives.discard(self)


def _current():
    return C._accelerator_hooks_get_current_device()


def _count():
    """As with a real driver, even asking this spoils later forks."""
    global _started_in
    _started_in = _started_in or os.getpid()
    return len(visible_devices())


def _init():
    if not _count():
        raise RuntimeError("No CUDA GPUs are available")
    torch.cuda.default_generators = tuple(torch.ops.gpusim.generator(index) for index in range(_count()))


def _exchange(index):
    return index if index < 0 else C._accelerator_exchangeDevice(index)


def _stream(index):
    stream = C._accelerator_getStream(index)
    return stream.stream_id, stream.device_index, stream.device_type


def _set_stream(**stream):
    C._accelerator_setStream(C.Stream(**stream))


def _properties(index):
    return SimpleNamespace(
        name="Simulated GPU",
        major=8,
        minor=0,
        total_memory=2**34,
        multi_processor_count=1,
        memory_clock_rate=1_215_000,
        memory_bus_width=5120,
        uuid=visible_devices()[index],
    )


def _new_storage(cls, *args, **options):
    """Create a CUDA storage, which torch.load does and a CPU build refuses."""
    if torch.device(options.get("device") or "cpu").type != "cuda":
        return C.StorageBase.__new__(cls, *args, **options)
    with torch.utils._python_dispatch._disable_current_modes():
        return torch.empty(args or 0, dtype=torch.uint8, device=options["device"]).untyped_storage()


def _resize_storage(storage, size):
    """Resize a CUDA storage, which FSDP does and a CPU build refuses."""
    if storage.device.type != "cuda":
        return C.StorageBase.resize_(storage, size)
    with torch.utils._python_dispatch._disable_current_modes():
        torch.ops.gpusim.resize_storage(torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage), size)
    return storage


def add_bindings():
    """Add the functions that torch.cuda looks for. Call it before torch.cuda is imported."""
    vars(C).update(
        _cudart=SimpleNamespace(),
        _CudaStreamBase=_Stream,
        _CudaEventBase=_Event,
        _CUDAGraph=_Graph,
        _graph_pool_handle=None,
        _cuda_CUDAAllocator_AllocatorState=None,
        _set_cached_tensors_enabled=lambda enabled: None,
        _cuda_isCurrentStreamCapturing=lambda: _Graph.capturing is not None,
        _nccl_version=lambda: 2 << 32 | 27 << 16,
        _nccl_version_suffix=lambda: b"",
        _cuda_init=_init,
        _cuda_isInBadFork=lambda: _started_in not in (None, os.getpid()),
        _cuda_getDeviceCount=_count,
        _cuda_getArchFlags=lambda: None,
        _cuda_getDevice=_current,
        _cuda_setDevice=C._accelerator_setDeviceIndex,
        _cuda_exchangeDevice=_exchange,
        _cuda_maybeExchangeDevice=lambda index: _exchange(index),  # dynamo needs two distinct functions
        _cuda_getCurrentStream=_stream,
        _cuda_getDefaultStream=lambda index: (0, *_stream(index)[1:]),
        _cuda_getCurrentRawStream=lambda index: _stream(index)[0],
        _cuda_setStream=_set_stream,
        _cuda_synchronize=lambda: C._accelerator_synchronizeDevice(_current()),
        _cuda_sleep=lambda cycles: None,
        _cuda_set_sync_debug_mode=lambda mode: torch.ops.gpusim.sync_mode(mode),
        _cuda_get_sync_debug_mode=lambda: torch.ops.gpusim.sync_mode(-1),
        _cuda_hasPrimaryContext=lambda index: bool(torch.ops.gpusim.touched() >> index & 1),
        _cuda_emptyCache=lambda: None,
        _cuda_memoryStats=C._accelerator_getDeviceStats,
        _cuda_resetPeakMemoryStats=C._accelerator_resetPeakStats,
    )


def install():
    """Replace what torch.cuda has set up for a CPU build. Call it after torch is imported."""
    C._has_cuda = True
    torch.cuda._get_device_properties = _properties
    torch.cuda._device_count_nvml = lambda: len(visible_devices())
    torch.UntypedStorage.__new__, torch.UntypedStorage.resize_ = staticmethod(_new_storage), _resize_storage
