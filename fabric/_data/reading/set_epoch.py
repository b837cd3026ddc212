"""Keeping the epoch of samplers and data sets in step with the loader's, in both directions.

Each pass calls `set_epoch` on all that have it. The user's own call on a sampler reaches the loader through a hook. A
data set gets no hook, since it is copied and hashed, so its `epoch` attribute is watched instead.
"""

import functools
import weakref
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor
from torch.utils.data import DataLoader
from torch.utils.weak import WeakIdKeyDictionary
from typing_extensions import override

from fabric._core.process.private_random import PrivateRandom
from fabric._data.reading.nested import has_set_epoch, nested_objects

_KNOWN_EPOCHS = WeakIdKeyDictionary()
"""The last epoch seen on each data set. Any other value was set by the user. Loaders may share data sets."""


class EpochLink:
    """The samplers and data sets of one loader that have `set_epoch`."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self.datasets = [part for part in nested_objects(loader.dataset) if has_set_epoch(part)]
        samplers = filter(has_set_epoch, nested_objects(loader.batch_sampler, loader.sampler))
        self._samplers = [sampler for sampler in samplers if not any(sampler is part for part in self.datasets)]
        self._given_epoch: int | None = None

    def connect(self, loader: Any) -> None:
        """Start a set-up loader at the epoch that these have, and tell it of the user's later calls on a sampler."""
        self.follow_datasets(loader)
        loader.set_epoch(max((_epoch_of(part) or 0 for part in self._samplers + self.datasets), default=0))
        for sampler in self._samplers:
            _SetEpochHook.install(sampler).loaders.add(loader)

    def follow_datasets(self, loader: Any) -> None:
        """Give a set-up loader the epoch that the user has set on a data set, if there is a new one."""
        for dataset in self.datasets:
            epoch = _epoch_of(dataset)
            if epoch is not None and epoch != _KNOWN_EPOCHS.get(dataset):
                _KNOWN_EPOCHS[dataset] = epoch
                loader.set_epoch(epoch)

    def set_on_datasets(self, epoch: int, seed_for: Callable[..., int], only_if_other: bool = False) -> None:
        """Call `set_epoch` on the data sets. With `only_if_other`, not if the last call gave them the same epoch."""
        if self.datasets and not (only_if_other and epoch == self._given_epoch):
            self._given_epoch = epoch
            call_set_epoch_seeded(self.datasets, epoch, seed_for("data", epoch))


def offer_set_epoch(sampler: Any, loader: Any) -> None:
    """Give `loader.sampler` a `set_epoch`, which programs that were written for a `DistributedSampler` call.

    But a list takes no attributes, and a tensor or a sampler with a `state_dict` might put them in a checkpoint.
    """
    if hasattr(sampler, "__dict__") and not isinstance(sampler, Tensor):
        if not hasattr(sampler, "set_epoch") and not hasattr(sampler, "state_dict"):
            _SetEpochHook.install(sampler)
        if isinstance(hook := vars(sampler).get("set_epoch"), _SetEpochHook):
            hook.loaders.add(loader)


def call_set_epoch(parts: Iterable[Any], epoch: int) -> None:
    """Call `set_epoch` on every sampler or data set that has it."""
    parts = [part for part in parts if has_set_epoch(part)]
    # The hooks are removed meanwhile: an outer sampler may call an inner one's, and that is not a call by the user.
    hooks = [(part, vars(part).pop("set_epoch")) for part in parts if "set_epoch" in vars(part)]
    try:
        for part in parts:
            part.set_epoch(epoch)
            _KNOWN_EPOCHS[part] = _epoch_of(part)
    finally:
        for part, hook in hooks:
            vars(part)["set_epoch"] = hook


def call_set_epoch_seeded(parts: Iterable[Any], epoch: int, seed: int) -> None:
    """`call_set_epoch`, such that random draws in `set_epoch` are the same in every rank, worker and run."""
    with PrivateRandom(seed):
        call_set_epoch(parts, epoch)


def _epoch_of(part: Any) -> int | None:
    epoch = getattr(part, "epoch", None)
    return epoch if isinstance(epoch, int) else None


class _SetEpochHook:
    """The `set_epoch` of one sampler object. It calls that of its class, if there is one, and those of its loaders."""

    def __init__(self, sampler: Any = None) -> None:
        self._sampler = sampler if has_set_epoch(sampler) else None
        self.loaders: weakref.WeakSet[Any] = weakref.WeakSet()

    @classmethod
    def install(cls, sampler: Any) -> "_SetEpochHook":
        """Return the sampler's hook, after installing one if it has none."""
        if not isinstance(vars(sampler).get("set_epoch"), cls):
            vars(sampler)["set_epoch"] = cls(sampler)
        return vars(sampler)["set_epoch"]

    def __call__(self, epoch: int, *args: Any, **kwargs: Any) -> Any:
        sampler = self._sampler
        result = None if sampler is None else type(sampler).set_epoch(sampler, epoch, *args, **kwargs)
        for loader in self.loaders:
            loader.set_epoch(epoch)
        return result

    @override
    def __reduce__(self) -> Any:
        """A copy of the sampler belongs to no loader."""
        if self._sampler is None:
            return type(self), ()
        return functools.partial, (type(self._sampler).set_epoch, self._sampler)
