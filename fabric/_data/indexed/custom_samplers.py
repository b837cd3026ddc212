"""Running a sampler of the user's, such that its order depends only on a seed and an epoch.

It may draw from any generator, and shuffle a list of its own in place. So private random state is swapped in for each
chunk of its items, and its shuffles are undone after the pass.
"""

import itertools
import operator
import sys
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils import data

from fabric._core.process.private_random import GENERATORS, PrivateRandom
from fabric._core.tensors import tree
from fabric._data.indexed.order import CHUNK_SIZE, Chunks
from fabric._data.reading.fetching import cpu_as_default_device
from fabric._data.reading.nested import nested_objects
from fabric._data.reading.set_epoch import call_set_epoch


class SamplerRunner:
    """Runs the sampler of one loader."""

    def __init__(self, outermost: Any) -> None:
        """`outermost` is the loader's batch sampler, or its sampler if it has none."""
        self._outermost = outermost
        self._last_to_run: _InPlaceShuffles | None = None

    def chunks(self, sampler: Iterable[Any], seed: int, epoch: int) -> Chunks:
        """The items of `sampler`, which is the outermost sampler or the one inside it."""
        samplers = [part for part in nested_objects(self._outermost, sampler) if not isinstance(part, data.Dataset)]
        attributes = [value for part in samplers for value in vars(part).values()]
        generators = list({id(value): value for value in attributes if isinstance(value, GENERATORS)}.values())
        # A sampler that keeps a tensor or a generator on a device may draw there. Any other draws on the CPU.
        devices = list(dict.fromkeys(value.device for value in attributes if _is_on_device(value)))
        private_random = PrivateRandom(
            seed, [*generators, *(_DefaultGenerator(device) for device in devices if device.type != "xla")]
        )
        is_finalizing = sys.is_finalizing  # a pass that is still open at exit is closed after modules are gone

        self._switch_to(None)
        shuffles = self._last_to_run = _InPlaceShuffles(samplers)
        items = None
        try:
            while True:
                self._switch_to(shuffles)
                with private_random, nullcontext() if devices else cpu_as_default_device():
                    if items is None:
                        call_set_epoch(samplers, epoch)
                        items = iter(sampler)
                    chunk = _next_chunk(items)
                if devices:
                    chunk = tree.map_tensors(Tensor.cpu, chunk)  # a forked worker cannot use indices on a device
                yield chunk
                if len(chunk) < CHUNK_SIZE:
                    return
        finally:
            if self._last_to_run is shuffles and not is_finalizing():
                self._switch_to(None)

    def _switch_to(self, shuffles: "_InPlaceShuffles | None") -> None:
        """Leave the samplers as one pass has shuffled them, or for None as the user built them."""
        if self._last_to_run is shuffles:
            return
        if self._last_to_run is not None:
            self._last_to_run.undo()
        if shuffles is not None:
            shuffles.redo()
        self._last_to_run = shuffles


def _next_chunk(items: Iterator[Any]) -> list[Any]:
    # Lists are copied, since a batch sampler may yield one list again and again and refill it.
    return [item.copy() if type(item) is list else item for item in itertools.islice(items, CHUNK_SIZE)]


def _is_on_device(value: Any) -> bool:
    return isinstance(value, Tensor | torch.Generator) and value.device.type not in ("cpu", "meta")


class _DefaultGenerator:
    """The generator that a device draws from if it is given none, with the methods that `PrivateRandom` calls."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._module = device, torch.get_device_module(device)

    def get_state(self) -> Tensor:
        return self._module.get_rng_state(self._device)

    def set_state(self, state: Tensor) -> None:
        self._module.set_rng_state(state, self._device)

    def seed(self, seed: int) -> None:
        self.set_state(torch.Generator(self._device).manual_seed(seed).get_state())


class _InPlaceShuffles:
    """What one pass has done to samplers that shuffle a list, array or tensor of their own in place.

    If that were not undone, each order would depend on all earlier ones, and a resumed run could not repeat it.
    """

    def __init__(self, samplers: list[Any]) -> None:
        self._originals: list[tuple[Any, str, Any]] = []
        self._shuffled: list[tuple[Any, str, Any]] = []
        for sampler in samplers:
            if type(sampler).__module__.startswith("torch"):
                continue
            for name, value in vars(sampler).items():
                if isinstance(value, list | np.ndarray | Tensor) and name not in ("data_source", "dataset"):
                    self._originals.append((sampler, name, _copy(value)))

    def undo(self) -> None:
        """Restore the attributes that have been shuffled. Any other change to them is kept."""
        self._shuffled = []
        for sampler, name, original in self._originals:
            value = getattr(sampler, name, None)
            if _is_shuffle(original, value):
                self._shuffled.append((sampler, name, value))
                setattr(sampler, name, _copy(original))

    def redo(self) -> None:
        """Put back what `undo` took away, so that this pass can continue."""
        for sampler, name, value in self._shuffled:
            setattr(sampler, name, value)


def _copy(values: Any) -> Any:
    return values.clone() if isinstance(values, Tensor) else values.copy()


def _is_shuffle(old: Any, new: Any) -> bool:
    """Whether `new` holds the elements of `old` in another order."""
    if type(old) is not type(new):
        return False
    if isinstance(old, list):
        if len(old) != len(new) or all(map(operator.is_, old, new)):
            return False
        old, new = (np.fromiter(map(id, values), np.uintp, len(values)) for values in (old, new))
    elif isinstance(old, Tensor):
        if old.is_floating_point():
            return False
        old, new = old.cpu().numpy(), new.cpu().numpy()
    if not np.issubdtype(old.dtype, np.integer) or np.array_equal(old, new):
        return False
    return np.array_equal(np.sort(old, axis=None), np.sort(new, axis=None))
