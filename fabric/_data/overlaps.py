"""Two open passes over one loader: which of them is the training loop, and what a checkpoint could not hold.

A pass that begins during a training loop is a side pass. But until its first optimizer step, a loop looks like a peek
that was left in a variable, and the new pass *displaces* it: it is ended as that peek would be. If it then goes on
after all, it gets its place back, or is refused if harm was done meanwhile.
"""

import dataclasses

import torch

from fabric._core.process.seeds import derive
from fabric._data.reading.position import Order, Position
from fabric._data.training import Engine, Pass
from fabric.errors import UsageError

_TRAINS_ON_SIDE_PASS = (
    "This loop trains on a loader while an earlier iterator over it is still in use, so a checkpoint could not say "
    "where to resume. If you are done with the earlier iterator, delete it, or call loader.set_epoch() before this "
    "loop. If you need both, set up a second loader."
)
_OVERLAPS = (
    "Two iterators over this loader are read in turns, as in zip(loader, loader), but a loader has one order and one "
    "position. Set up a second loader for one of them."
)
_IS_SPOILT = (
    "This loop began another pass over its loader before its first optimizer step, and was taken for a peek. So that "
    "pass began in mid-epoch, or the last save has its position. Set up a second loader for that pass, or make it "
    "after the step."
)


def is_training_loop(run: Pass, engine: Engine) -> bool:
    """Whether an open pass is a loop, rather than an iterator that was left in a variable."""
    if run.is_abandoned:
        return False
    if not engine.has_optimizer():  # then a second batch is the only sign of a loop
        return run.batches > 1
    is_in_mid_epoch = run.batches > 1 or run.start.samples > 0  # as in the first step after a resume
    return run.is_trained_on or (is_in_mid_epoch and not torch.is_grad_enabled())


def begin_side_pass(loop: Pass) -> Pass:
    """A pass in the epoch of `loop`, whose shuffle depends on where that loop is."""
    at = loop.position
    start = Position(at.epoch, Order(at.epoch, derive(at.order.variant, at.samples, loop.side_passes)))
    loop.side_passes += 1
    return Pass(start, dataclasses.replace(start), is_side=True)


def check_can_go_on(run: Pass, current: Pass | None, engine: Engine) -> None:
    """Raise unless this pass may yield another batch, while the loader's position is that of `current`."""
    if run.is_side:
        if run.steps_at_batch != engine.optimizer_steps:
            raise UsageError(_TRAINS_ON_SIDE_PASS)
    elif run is current:
        if run.is_spoilt:
            raise UsageError(_IS_SPOILT)
    elif current is not None:
        raise UsageError(_OVERLAPS)
    elif run.is_trained_on:  # an old peek may be read again after a loop, but moves nothing
        raise UsageError(_TRAINS_ON_SIDE_PASS)
