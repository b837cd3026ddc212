"""Which loops fabric may refuse, under which strategy, and in which words. Any other refusal is a fault.

Under DDP in fp32, these are only loops that stock DDP cannot run either, or gets wrong.
"""

from collections.abc import Callable
from dataclasses import dataclass

from tests_fabric.loops.loop import Loop

EVERY_JOB = ("",)
BUCKETED = ("ddp2", "ddp3-gloo", "zero")
FSDP = ("fsdp", "hybrid")

EDIT_WHILE_HELD_BACK = "the change cannot reach them"
"""A warning, and not an error, since zeroing looks the same and is right. Here it counts as a refusal."""


@dataclass(frozen=True)
class Refusal:
    cause: str
    words: str
    """A part of the error's message."""
    jobs: tuple[str, ...]
    """How the names of the jobs begin."""
    applies: Callable[[Loop], object]


REFUSALS = [
    Refusal(
        "SAM under a loss scale",
        "overflow in fp16",
        EVERY_JOB,
        lambda loop: loop.scales_loss and loop.optimizer.startswith("sam"),
    ),
    Refusal(
        "an edit by hand when no pass of the step has synchronised",
        "before they were final",
        EVERY_JOB,
        lambda loop: loop.edit and loop.no_sync == "all",
    ),
    Refusal(
        "an optimizer that is not set up, when no pass of the step has synchronised",
        "not set up has stepped",
        EVERY_JOB,
        lambda loop: loop.second_optimizer == "not_set_up" and loop.no_sync == "all",
    ),
    Refusal(
        "weighted gradients that are zeroed by hand before any step",
        "zeroed by hand before any step",
        EVERY_JOB,
        lambda loop: loop.counts and loop.zeroes_by_hand and loop.discards_gradients,
    ),
    Refusal(
        "16-true: an edit by hand",
        "fp16 is too narrow",
        EVERY_JOB,
        lambda loop: loop.edit and loop.precision == "16-true",
    ),
    Refusal(
        "DDP: a reentrant checkpoint gives a gradient twice",
        "got a gradient twice",
        BUCKETED,
        lambda loop: (
            loop.checkpointing == "reentrant"
            and (loop.forwards == 2 or loop.penalty == "weights" or loop.has_two_heads)
        ),
    ),
    Refusal(
        "DDP: find_unused_parameters cannot see into a reentrant checkpoint",
        "got a gradient twice",
        ("ddp2-find-unused",),
        lambda loop: loop.checkpointing == "reentrant",
    ),
    Refusal(
        "FSDP: ranks run different blocks", "must run the same blocks", FSDP, lambda loop: loop.experts == "module_list"
    ),
    Refusal(
        "two models share a sharded module that was not set up",
        "also part of another model",
        (*FSDP, "tp"),
        lambda loop: loop.layout == "shared",
    ),
    Refusal(
        "accumulate_unsharded: the last pass is not synchronised",
        "FSDP has not reduced it",
        ("fsdp2-unsharded",),
        lambda loop: loop.no_sync == "all",
    ),
    Refusal(
        "accumulate_unsharded: an edit between micro-batches",
        EDIT_WHILE_HELD_BACK,
        ("fsdp2-unsharded",),
        lambda loop: loop.edit and (loop.no_sync == "all" or (loop.no_sync and loop.edits_each_micro_batch)),
    ),
    Refusal(
        "accumulate_unsharded: a save between micro-batches",
        "cannot be saved",
        ("fsdp2-unsharded",),
        lambda loop: loop.no_sync and loop.stops_within_a_step,
    ),
    Refusal(
        "FSDP: a loss that was kept aside needs weights that have been freed",
        "went round them",
        FSDP,
        lambda loop: (
            loop.side_loss and (2 in (loop.forwards, loop.backwards) or loop.extra_forward or loop.penalty == "weights")
        ),
    ),
    Refusal(
        "FSDP: one parameter of a layer is replaced",
        "FSDP would put the old one back",
        FSDP,
        lambda loop: loop.change == "replace_parameter",
    ),
    Refusal(
        "a gradient penalty on a sharded model, outside full_parameters",
        "cannot go through a sharded model",
        (*FSDP, "tp"),
        lambda loop: loop.penalty == "gradient",
    ),
    Refusal(
        "an optimizer takes one norm over sharded and plain parameters",
        "not sharded alike",
        (*FSDP, "tp"),
        lambda loop: loop.optimizer in ("sam_closure", "sam_two_calls", "global_norm"),
    ),
    Refusal(
        "SlowMo: a step outside step()",
        "SlowMo counts its period",
        ("slowmo",),
        lambda loop: loop.optimizer == "sam_two_calls",
    ),
]


def allowed_cause(loop, job, message):
    """The cause of a refusal, or None if this loop must not be refused so under this job."""
    for refusal in REFUSALS:
        if refusal.words in message and job.startswith(refusal.jobs) and refusal.applies(loop):
            return refusal.cause
    return None
