"""What a process group of NCCL's needs at its start, and at the end of the process."""

import gc
import threading
from collections.abc import Iterable
from concurrent.futures import Future

import torch
import torch.distributed as dist

from fabric._core.process.log import logger

_PATIENCE = 10.0  # seconds


def show_device(device: torch.device) -> None:
    """Make the default group's first call, from which a later `dist.barrier()` takes its GPU.

    Otherwise it guesses that from the rank. `init_process_group(device_id=...)` would also settle it, but would forbid
    any other device in every group of the process.
    """
    dist.all_reduce(torch.zeros(1, device=device))


def destroy_groups_at_exit(devices: Iterable[torch.device]) -> None:
    """NCCL does not destroy a communicator while a CUDA graph holds one of its calls, and waits without limit."""
    for device in devices:
        torch.cuda.synchronize(device)  # so that no other rank still needs this one if it stops waiting
    for value in gc.get_objects():  # torch has no list of the graphs that it, or the script, has captured
        if issubclass(type(value), torch.cuda.CUDAGraph):
            value.reset()

    destroyed: Future[None] = Future()

    def destroy() -> None:
        try:
            dist.destroy_process_group()
        except Exception as error:
            destroyed.set_exception(error)
        else:
            destroyed.set_result(None)

    thread = threading.Thread(target=destroy, name="fabric-destroy-groups", daemon=True)
    try:
        thread.start()
    except RuntimeError:  # Python 3.12 starts no thread at exit
        destroy()
    else:
        thread.join(_PATIENCE)
    if destroyed.done():
        destroyed.result()
    else:
        logger.info("NCCL has not shut down within %.0f s, so this rank exits without waiting for it", _PATIENCE)
