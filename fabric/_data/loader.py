"""The loader that `Fabric.setup_dataloaders` returns.

It connects three parts: a `PassTracker` says where each iterator begins, a `Source` reads this rank's batches from
there, and the accelerator copies them to the device. A batch counts as consumed when it is yielded, so what workers or
the device copy have read ahead never shows in the saved position.
"""

import copy
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

from torch.utils.data import BatchSampler
from typing_extensions import override

from fabric._core.config.settings import whole_number
from fabric._core.process import interrupts
from fabric._core.process.timeline import Timeline
from fabric._data.indexed.dataset_check import compare_order
from fabric._data.indexed.source import IndexedSource
from fabric._data.numbering import LoaderNumber
from fabric._data.passes import PassTracker
from fabric._data.reading.position import Position
from fabric._data.reading.source import Item, Source
from fabric._data.training import Training
from fabric._data.uneven_steps import BatchWeights, LoaderUse, WeightedPass

ToDevice = Callable[[Iterator[Item]], Iterator[Item]]
InStep = Callable[[Iterable[Any]], Iterator[Any]]

# The source's copy of the loader has values of its own for these, so they are read from the user's loader.
_REPLACED_ATTRIBUTES = ("sampler", "batch_sampler", "generator", "worker_init_fn")


class FabricLoader:
    """What `Fabric.setup_dataloaders` returns. Other attributes are those of the user's loader.

    Example:
        ```python
        loader = fabric.setup_dataloaders(DataLoader(dataset, batch_size=8, shuffle=True))
        for epoch in range(loader.epoch, 10):
            for batch in loader:
                ...
        ```
    """

    _source: Source
    _number: LoaderNumber
    _passes: PassTracker
    _to_device: ToDevice | None
    _timeline: Timeline
    _weights: BatchWeights | None
    _use: LoaderUse

    def __init__(
        self,
        source: Source,
        number: LoaderNumber,
        to_device: ToDevice | None,
        training: Training,
        weights: BatchWeights | None,
        timeline: Timeline,
    ) -> None:
        """All loaders of a Fabric have the same `training` and `weights`. With one data rank, `weights` is None."""
        # Through `vars`, since `__setattr__` passes unknown names on to the DataLoader.
        vars(self).update(
            _source=source,
            _number=number,
            _passes=PassTracker(training, number.note_use),
            _to_device=to_device,
            _timeline=timeline,
            _weights=weights,
            _use=LoaderUse(),
        )
        if source.epoch_link is not None:
            source.epoch_link.connect(self)

    @property
    def epoch(self) -> int:
        """The epoch under way, or the next one once a pass is exhausted.

        Example:
            ```python
            for epoch in range(loader.epoch, 10):  # after a resume, starts at the saved epoch
                ...
            ```
        """
        self._follow_dataset_epochs()
        return self._passes.position.epoch

    @property
    def padding(self) -> int:
        """How many rows at the end of the batch just yielded are repeats.

        An evaluation that reads this in every step gets a batch on every rank, and must leave those rows out.

        Example:
            ```python
            rows = [batch[: len(batch) - loader.padding] for batch in loader]
            ```
        """
        self._use.padding_reads += 1
        return self._use.padding

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next pass. A position that was loaded for the same epoch is kept.

        Example:
            ```python
            loader.set_epoch(3)
            batches = list(loader)  # in the order of epoch 3
            ```
        """
        epoch = whole_number("epoch", epoch, least=0)
        if epoch > 0 and not self._number.was_used:  # see `numbering.py`
            self._source.index = self._number.saved_index
        self._passes.set_epoch(epoch)

    def _follow_dataset_epochs(self) -> None:
        """Adopt an epoch that the user has set on a data set."""
        if self._source.epoch_link is not None:
            self._source.epoch_link.follow_datasets(self)

    def __len__(self) -> int:
        return len(self._source)

    def __iter__(self) -> Iterator[Any]:
        return self._in_step(None)

    def _in_step(self, in_step: InStep | None) -> Iterator[Any]:
        """A pass. Under `Fabric.in_step`, it counts as exhausted on all ranks when one runs out."""
        # A loop often calls `iter(loader)` in `except StopIteration`. NumPy's calls would then leave that exception in
        # the generator below, and its traceback would keep the loop's frame, and so this iterator, alive.
        if isinstance(handled := sys.exc_info()[1], StopIteration):
            handled.__traceback__ = None
        return self._iterate(in_step)

    def _iterate(self, in_step: InStep | None) -> Iterator[Any]:
        """One pass. Around each batch, it moves the position, forks the random numbers, and lets a Ctrl-C through."""
        self._follow_dataset_epochs()
        passes, source, link = self._passes, self._source, self._source.epoch_link
        is_finalizing = sys.is_finalizing  # an iterator that is still held at exit is closed after modules are gone
        run = passes.begin()
        is_for_training = partial(passes.is_for_training, run)
        is_exhausted, needs_comparing = False, isinstance(source, IndexedSource) and not source.per_rank
        try:
            source.rank_random.next_batch(run, first_of=self)
            interrupts.before_next_batch(run, is_for_training, is_first=True)
            if link is not None:  # a side pass leaves the data sets alone if it can, since the loop is reading them
                link.set_on_datasets(run.start.order.epoch, source.seed_for, only_if_other=run.is_side)
            with ExitStack() as stack:
                for batch, samples, uneven in self._read(run.position, in_step, stack):
                    passes.advance(run, samples)
                    if needs_comparing and run.is_trained_on and self._weights is not None:
                        needs_comparing = False
                        compare_order(run, source.index, self._weights.comm)
                    self._use.padding = 0 if uneven is None else uneven.padding
                    yield batch
                    source.rank_random.next_batch(run)
                    passes.go_on(run)
                    interrupts.before_next_batch(run, is_for_training)
                    if link is not None and not run.is_side:  # another pass may have changed their epoch
                        link.set_on_datasets(run.start.order.epoch, source.seed_for, only_if_other=True)
            is_exhausted = True
        finally:
            if not is_finalizing():
                interrupts.end_loop(run)
                source.rank_random.end_loop(run)
                passes.close(run, is_exhausted)
                if link is not None and run.batches == 1 and passes.position.order.epoch < run.start.epoch:
                    link.set_on_datasets(passes.position.order.epoch, source.seed_for)  # a peek is undone there too

    def _read(self, position: Position, in_step: InStep | None, stack: ExitStack) -> Iterator[Item]:
        """The rest of a pass: read, copied to the device, timed, ended with the other ranks', and weighted."""
        weighted = self._weights and WeightedPass(self._weights, self._use, in_step is not None)
        is_evaluation = weighted.is_evaluation if weighted else lambda: False
        reading, position.source_state = self._source.read(
            position.order, position.samples, position.source_state(), is_evaluation
        )
        stack.enter_context(closing(reading))
        items = reading if self._to_device is None else self._to_device(reading)
        items = self._timeline.waiting_for_data(items)
        if in_step is not None:
            items = in_step(items)
        return stack.enter_context(closing(weighted.follow(items))) if weighted else items

    def state_dict(self) -> dict[str, Any]:
        """The epoch, and how many of its samples all ranks together have consumed.

        Example:
            ```python
            fabric.save("last.ckpt", {"model": model, "loader": loader})  # calls state_dict
            ```
        """
        self._follow_dataset_epochs()
        source = self._source
        state = self._passes.state_dict()
        state.update(seed=source.seed, index=source.index, world_size=source.ranks)
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Make the next pass continue from where `state_dict` was called.

        Example:
            ```python
            new_loader.load_state_dict(loader.state_dict())
            rest_of_epoch = list(new_loader)
            ```
        """
        from fabric._data import restore

        position = restore.restore_loader(self._checked_state(state), self._source, self._number)
        self._use.was_trained_on = True
        self._follow_dataset_epochs()
        self._passes.move_to(position)

    def _checked_state(self, state: dict[str, Any]) -> dict[str, Any]:
        """This rank's part of a saved state. Raises if the loader cannot continue from it, and changes nothing."""
        from fabric._data import restore

        return restore.checked_state(state, self._source)

    def __deepcopy__(self, memo: dict[int, Any]) -> "FabricLoader":
        """A copy has its own data and position, but belongs to the same job."""
        source = self._source
        of_the_job = (self._passes.training, self._weights, source.rank_random, getattr(source, "check", None))
        memo.update({id(part): part for part in of_the_job if part is not None})
        twin = memo[id(self)] = object.__new__(type(self))
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "_source" not in vars(self):
            raise AttributeError(name)
        original = self._source.original
        if name == "_dataloader":  # Lightning's name
            return original
        value = getattr(original if name in _REPLACED_ATTRIBUTES else self._source.loader, name)
        if name == "sampler" or (name == "batch_sampler" and type(value) is BatchSampler):
            from fabric._data.reading.set_epoch import offer_set_epoch

            offer_set_epoch(value if name == "sampler" else value.sampler, self)
        return value

    @override
    def __setattr__(self, name: str, value: Any) -> None:
        if name == "epoch":
            self.set_epoch(value)
        else:
            setattr(self._source.loader, name, value)
