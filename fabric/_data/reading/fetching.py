"""Fetching a loader's batches, with the CPU as default device wherever torch draws for an order.

Under `torch.set_default_device("cuda")`, a sampler's `torch.randperm(n)` would draw from the GPU's generator, which
gives another order than the CPU's, and one that differs between ranks. And forked workers cannot use that device.
"""

import functools
import inspect
import itertools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.overrides import has_torch_function_unary
from torch.utils.data import DataLoader, IterableDataset, IterDataPipe, MapDataPipe

from fabric._core.tensors import torch_private


def cpu_as_default_device() -> AbstractContextManager[Any]:
    """A context for samplers and iterators that hold no tensors on a device."""
    return torch.device("cpu") if _has_default_device() else nullcontext()


def _has_default_device() -> bool:
    # A default device is a torch function mode, and asking whether there is any is far quicker.
    return has_torch_function_unary(None) and torch.get_default_device().type != "cpu"


def iterate(loader: DataLoader[Any]) -> Iterator[Any]:
    """`iter(loader)`. With workers, call `workers.iterate`."""
    if only_fetches_and_collates(loader) and not isinstance(loader.dataset, IterableDataset):
        assert loader.batch_sampler is not None
        return map(functools.partial(_fetch_batch, loader.dataset, loader.collate_fn), loader.batch_sampler)
    with cpu_as_default_device():
        batches = iter(loader)
    if not (inspect.isgenerator(batches) and _has_default_device()):
        return batches
    # A subclass whose __iter__ is a generator creates torch's iterator only for its first batch.
    with cpu_as_default_device():
        first = list(itertools.islice(batches, 1))
    return itertools.chain(first, batches)


def only_fetches_and_collates(loader: DataLoader[Any]) -> bool:
    """Whether torch's iterator would do no more than fetch samples and collate them.

    It would also label each batch for the profiler, even while that is off, which costs about 4% of a tiny step.
    """
    return (
        type(loader) is DataLoader
        and loader.batch_sampler is not None
        and not (loader.num_workers or loader.pin_memory or torch_private.is_profiling())
        and not isinstance(loader.dataset, IterDataPipe | MapDataPipe)
    )


def _fetch_batch(dataset: Any, collate: Callable[[Any], Any], indices: list[Any]) -> Any:
    if getattr(dataset, "__getitems__", None):
        return collate(dataset.__getitems__(indices))
    return collate([dataset[index] for index in indices])
