"""Making each sample count once, in a step whose shards differ in size or include repeats.

Ranks average their gradients, so a backward pass must know this rank's share of the global batch. It is that of the
batch that was yielded last. If a loop holds several batches with different shares, because it reads ahead or zips two
loaders, no one factor is right, and the backward pass is refused.

A repeat is yielded only to a loop that trains on it, where its share is 0, or that reads `loader.padding`. In any other
loop its rank ends a step early, and if the other ranks would wait for that one, the loop is refused.

Nothing here communicates: all ranks know the sizes of all shards, run the same loop, and so decide alike.
"""

import sys
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from functools import partial

import torch

from fabric._comm.communicator import Communicator
from fabric._data.reading.source import Item, Shares, UnevenStep
from fabric._data.training import Training


@dataclass
class LoaderUse:
    """What loops have done with one loader."""

    was_trained_on: bool = False
    """Also assumed of a loader that has been loaded from a checkpoint."""
    padding: int = 0
    """That of the batch that was yielded last."""
    padding_reads: int = 0


class BatchWeights:
    """Sets the share of the batch in hand, from the open passes of all loaders of one Fabric."""

    def __init__(self, training: Training, comm: Communicator, data_rank: int, forward_communicates: bool) -> None:
        self.training = training
        self.comm = comm
        self.forward_communicates = forward_communicates
        self.passes: list[WeightedPass] = []
        """The passes whose last batch the loop may yet train on. The one that yielded last comes last."""
        self._data_rank = data_rank

    def expects_training(self) -> bool:
        """Whether a loop that begins now, with gradients enabled, is likely to train.

        Until the first optimizer step, the model's mode says little: a pretrained one is often trained in eval mode.
        """
        engine = self.training.engine
        has_begun = engine.optimizer_steps or self.training.was_resumed
        return engine.has_model_in_training() if has_begun else engine.has_optimizer()

    def add_batch(self, run: "WeightedPass") -> None:
        """Note that `run` is about to yield a batch."""
        if self.passes != [run]:
            others = [other for other in self.passes if other is not run]
            self.passes = [other for other in others if other.is_open or other.is_in_step_with(run)] + [run]
        self.comm.batch_share.is_latest_batch = True
        self._set_share()

    def remove(self, run: "WeightedPass") -> None:
        """Note that the loop will not train on the batches of `run`, or no more."""
        self.comm.batch_share.is_latest_batch = False
        if run in self.passes:
            self.passes.remove(run)
            self._set_share()

    def _set_share(self) -> None:
        in_hand: set[Shares] = set()
        for run in self.passes:
            if run is self.passes[-1] or run.is_in_step_with(self.passes[-1]):
                in_hand |= run.in_hand
        batch_share = self.comm.batch_share
        if len(in_hand) > 1:
            from fabric._data.uneven_refusals import check_backward

            batch_share.check_backward = partial(check_backward, in_hand)
            batch_share.set(1.0)
        else:
            shares = next(iter(in_hand), None)
            batch_share.check_backward = None
            batch_share.set(None if shares is None else shares[self._data_rank])


class WeightedPass:
    """One pass over a loader, in a job of several data ranks."""

    def __init__(self, weights: BatchWeights, use: LoaderUse, in_step: bool) -> None:
        """`in_step` is True under `Fabric.in_step`."""
        self.use = use
        self.is_open = True
        self.in_hand: set[Shares] = set()
        """The shares of its last batch, and of those before it that no backward pass came between."""
        self._weights = weights
        self._engine = weights.training.engine
        self._needs_all_ranks = in_step or weights.forward_communicates
        self._expects_training = torch.is_grad_enabled() and (use.was_trained_on or weights.expects_training())
        self._was_trained_on = False
        self._had_gradients = False
        """True once it has yielded a batch with gradients enabled."""
        self._batches = 0
        self._reads_ahead = False
        """True once it has yielded two batches with no backward pass between them."""
        self._prefetches = False
        """True if the first backward pass came after exactly two batches. A loop that skips batches rarely does so."""
        # These three are counts at the time of its last batch.
        self._backwards = self._padding_reads = 0
        self._calls: dict[str, int] = {}

    def is_trained_on(self) -> bool:
        """Whether a backward pass has followed one of its batches."""
        return self._was_trained_on or (self._batches > 0 and self._backwards != self._engine.backwards)

    def is_evaluation(self) -> bool:
        """Whether the loop only evaluates. Before its first batch, this is a guess."""
        trains = self.is_trained_on() if self._batches else self._expects_training
        return not (trains and torch.is_grad_enabled())

    def is_in_step_with(self, other: "WeightedPass") -> bool:
        """Whether this pass is used for training too, and no backward pass came between the last batches of the two."""
        is_for_training = self.use.was_trained_on if self.is_open else self._was_trained_on
        return is_for_training and self._backwards == other._backwards

    def follow(self, items: Iterator[Item]) -> Generator[Item, None, None]:
        """The items that the loop gets. Each has its share set for as long as the loop may train on it."""
        keeps_share = False
        is_finalizing = sys.is_finalizing  # a pass that is still open at exit is closed after modules are gone
        try:
            for item in items:
                step = item[2]
                has_repeats = step is not None and step.has_repeats
                if step is not None and has_repeats and not self._takes_repeats(step):
                    if step.padding:
                        continue
                    has_repeats = False
                is_guess = not self._batches
                self._record_batch(step)
                yield item
                if step is not None and has_repeats and is_guess and not (self.is_trained_on() or self._read_padding()):
                    from fabric._data.uneven_refusals import repeats_would_count

                    raise repeats_would_count(step)
            keeps_share = self._may_train_after_end()
        finally:
            self.is_open = False
            self.use.was_trained_on |= self.is_trained_on()
            if not keeps_share and not is_finalizing():
                self._weights.remove(self)

    def _read_padding(self) -> bool:
        return self._batches > 0 and self._padding_reads != self.use.padding_reads

    def _takes_repeats(self, step: UnevenStep) -> bool:
        """Whether the ranks with no sample get their repeat. If not, they end a step early."""
        if not self.is_evaluation() or self._read_padding():
            return True
        if not self._batches:  # `follow` then checks what the loop did with them
            return self._needs_all_ranks
        is_training_iterator = self._had_gradients and self.is_trained_on()  # its ranks would stay a step apart
        if self._needs_all_ranks or is_training_iterator or self._calls != self._weights.comm.watchdog.call_numbers():
            from fabric._data.uneven_refusals import repeats_would_count

            raise repeats_would_count(step)
        return False

    def _record_batch(self, step: UnevenStep | None) -> None:
        backwards = self._engine.backwards
        if self._batches and backwards == self._backwards:
            self._reads_ahead = True
        elif self._batches:
            self._prefetches |= self._reads_ahead and self._batches == 2
            self._was_trained_on = self.use.was_trained_on = True
            self.in_hand = set()
        self._batches += 1
        self._backwards, self._padding_reads = backwards, self.use.padding_reads
        if self._reads_ahead or not self._was_trained_on:
            self._calls = self._weights.comm.watchdog.call_numbers()
        if not torch.is_grad_enabled():
            self._weights.remove(self)
            return
        self._had_gradients = True
        if len(self.in_hand) < 2 or (step is not None and step.has_repeats):  # two are enough for a refusal
            self.in_hand.add(None if step is None else step.shares)
        self._weights.add_batch(self)

    def _may_train_after_end(self) -> bool:
        """Whether a loop that reads ahead may still hold an uneven batch, now that the pass is exhausted."""
        if not self._reads_ahead or self.in_hand <= {None} or self not in self._weights.passes:
            return False
        if not self.is_trained_on():  # `list(loader)`, unless it is an evaluation
            return self._engine.has_model_in_training() and self._weights.passes == [self]
        if self._backwards != self._engine.backwards:  # that backward pass may have been for an earlier batch
            self.in_hand.add(None)
            if self._prefetches:  # the uneven batch is still in hand when the next pass yields its first
                self._backwards = self._engine.backwards
            self._weights.add_batch(self)
        return True
