"""The errors for ranks that disagree or do not arrive. Each says where every rank is, and what to change."""

import linecache
from collections.abc import Sequence
from typing import NamedTuple

from fabric._comm.watchdog.call_log import BATCH_NORM, FINISHED, RETURN, Call
from fabric._core.process.callsite import show_site
from fabric.errors import MismatchError, OutOfStepError, RankFailedError, UsageError

UNKNOWN = "running"
"""Stands for the call of a rank that has not said where it is."""

_CHECKPOINT_CALLS = ("save", "checkpoint", "load", "load_raw", "resume", "save_pretrained", "full_state_dict")
_STEP_CALLS = {"backward", "optimizer.step", "clip_gradients"}
_BUFFER_BROADCAST = "buffer broadcast"
_IF_UNEVEN = "If the ranks have unequal numbers of batches, fabric.in_step(loader) ends them together."
_NO_ANSWER = "did not answer. It is stopped, has gone, or is in native code that holds Python's global lock."
_MAX_STACKS = 4
_OUTER_FRAMES, _INNER_FRAMES = 4, 8
_BATCH_NORM_ADVICE = (
    "In training mode, batch norm uses the samples of all ranks, so every rank must run the same layers. Call "
    "model.eval() before a forward on one rank, or pass sync_batchnorm=False to fabric.setup()."
)
_SAME_STEPS = "Every rank must take the same number of steps; fabric.in_step(loader) ends them together."


class Missing(NamedTuple):
    """The ranks that a call has waited for in vain."""

    stacks: list[tuple[int, list[str] | None]]
    """Each rank and its stack, which is None if it has not answered."""
    have_arrived: bool = False
    """Whether they have all begun the call, and are stuck inside it."""


def out_of_step(calls: Sequence[Sequence[str]], ranks: Sequence[int] | None = None) -> OutOfStepError:
    """The error for ranks that are in different calls. `calls` has the name and the call site of each of `ranks`."""
    width = max(len(name) for name, _ in calls) + 2
    lines = ["the ranks are waiting in different calls, so none can go on."]
    for rank, (name, site) in zip(ranks or range(len(calls)), calls, strict=True):
        lines.append(f"  rank {rank}: {name:{width}}{site}".rstrip())
    lines.append(_advice({name for name, _ in calls} - {UNKNOWN}))
    return OutOfStepError("\n".join(lines))


def _advice(names: set[str]) -> str:
    if names == {RETURN, FINISHED}:
        return "The result holds a sharded model or its tensors, so every rank must return it, not rank 0 alone."
    if "model.save_pretrained" in names:
        return (
            "The model is sharded, so one rank cannot save it alone. Call fabric.save_pretrained(folder, model) on "
            "every rank. Or call fabric.full_state_dict(model) on every rank, and pass that as state_dict= on rank 0."
        )
    for name in _CHECKPOINT_CALLS:
        if name in names:
            return f"Every rank must call fabric.{name}(), not rank 0 alone."
    if BATCH_NORM in names:
        return f"{_BATCH_NORM_ADVICE} {_IF_UNEVEN}"
    model_calls = sorted(name for name in names if name == "forward" or name.startswith("model."))
    if model_calls:
        methods = [name for name in model_calls if name != "forward"]
        what = f"{methods[0]}()" if methods else "forward"
        advice = f"A sharded model communicates in {what}, so every rank must call it, the same number of times."
        if methods or names & _STEP_CALLS:
            return advice
        # A rank that has one batch more than the others also stops in forward, and nothing tells the two apart.
        return f"{advice} {_IF_UNEVEN}"
    if _BUFFER_BROADCAST in names:
        return f"The model's buffers are broadcast from rank 0 there, so every rank must get there. {_IF_UNEVEN}"
    if names <= _STEP_CALLS:
        return "Every rank must make the same backward passes and optimizer steps, in the same order."
    if "backward" in names or "optimizer.step" in names:
        others = sorted(names - _STEP_CALLS - {FINISHED, RETURN})
        if not others:
            return _SAME_STEPS
        return f"Every rank must call {others[0]} at the same step. {_IF_UNEVEN}"
    return "Every rank must make the same calls in the same order."


def out_of_step_within(
    name: str, sites: Sequence[str], operations: Sequence[str], ranks: Sequence[int]
) -> OutOfStepError:
    """The error for ranks that are in calls of one name, but have reached different collectives there."""
    lines = [f"the ranks are all in {name}, but send different tensors, so none can go on."]
    for rank, site, operation in zip(ranks, sites, operations, strict=True):
        lines.append(f"  rank {rank}: {name}  {site} ({operation})")
    lines.append("Every rank must use the same model here, with parameters and buffers of the same shapes.")
    return OutOfStepError("\n".join(lines))


def different_data(
    name: str, sites: Sequence[str], descriptions: Sequence[Sequence[str]], ranks: Sequence[int], advice: str | None
) -> MismatchError:
    """The error for ranks in one call with different data. It shows only the lines of description that differ."""
    common = set.intersection(*(set(description) for description in descriptions))
    lines = [f"the ranks differ in {name}." if advice else f"the ranks gave {name} different data."]
    for rank, site, description in zip(ranks, sites, descriptions, strict=True):
        own = [line for line in description if line not in common]
        lines.append(f"  rank {rank} ({site}): {'; '.join(own[:4]) or 'nothing different among what is listed'}")
    if advice is None and any(BATCH_NORM in line for description in descriptions for line in description):
        advice = _BATCH_NORM_ADVICE
    elif advice is None and name == "backward":
        advice = "If one rank's loss uses what a collective has gathered, every rank's loss must use it."
    elif advice is None:
        advice = "Keys, shapes and dtypes must be equal on all ranks."
        if name in ("all_reduce", "all_gather"):
            advice += " For tensors of unequal lengths, use fabric.gather()."
        if name == "all_gather":
            advice += " A loader's last batch may divide unevenly; set up with exact=False, it is padded with repeats."
        if name == "all_reduce" and any("float64" in line for description in descriptions for line in description):
            advice += " A Python float counts as torch.float64."
    return MismatchError("\n".join([*lines, advice]))


def different_threads(name: str, sites: Sequence[str], threads: Sequence[str], ranks: Sequence[int]) -> UsageError:
    """The error for ranks whose calls come from different threads."""
    lines = [f"the ranks call {name} from different threads."]
    for rank, site, thread in zip(ranks, sites, threads, strict=True):
        lines.append(f"  rank {rank} ({site}): {thread or 'the main thread'}")
    lines.append(
        "The ranks pair their calls by order, so two threads could get each other's results. Make all calls from one "
        "thread that has the same name on all ranks, or give each thread a process group, and pass that as `group`."
    )
    return UsageError("\n".join(lines))


def different_rounds(name: str, sites: Sequence[str], rounds: Sequence[int], ranks: Sequence[int]) -> OutOfStepError:
    """The error for ranks that are in calls of one name, of which some have only just begun."""
    lines = [f"the ranks are at different points of {name}, so none can go on."]
    for rank, site, round in zip(ranks, sites, rounds, strict=True):
        lines.append(f"  rank {rank}: {name}  {site} (exchange {round})")
    return OutOfStepError("\n".join([*lines, f"An exception has ended an earlier {name} on some ranks only."]))


def timed_out(rank: int, seconds: float, call: Call, missing: Missing | None) -> RankFailedError:
    """The error for a wait that has reached the strategy's timeout. `missing` is None if the store does not answer."""
    if missing is None:
        who = "another rank. The job's store, usually served by rank 0, does not answer either"
    elif not missing.stacks:
        who = "ranks that are themselves waiting"
    else:
        which = "got there but did not finish" if missing.have_arrived else "did not get there"
        who = f"rank(s) {[rank for rank, _ in missing.stacks]}, which {which}"
    lines = [f"rank {rank} has waited {seconds:g} s in {_at(call)} for {who}."]
    lines += _stacks(missing.stacks if missing else [])
    lines.append("If it is only slow, raise the strategy's `timeout`, or put long work under fabric.rank_zero_first().")
    return RankFailedError("\n".join(lines))


def outlasts(rank: int, seconds: float, stack: list[str]) -> str:
    """The warning for a rank that goes on long after others have finished."""
    headline = f"rank {rank} is still running {seconds:g} s after another rank has finished. The job waits for it."
    return "\n".join([headline, *_stacks([(rank, stack)])])


def takes_long(rank: int, call: Call, stack: list[str]) -> str:
    """The warning for a rank whose part of a save or load takes longer than the timeout."""
    headline = f"rank {rank} has been in {_at(call)} for {call.timeout:g} s. Reading and writing have no time limit."
    return "\n".join([headline, *_stacks([(rank, stack)])])


def show_stack(frames: Sequence[tuple[str, int, str]]) -> list[str]:
    """A line for each frame. Of a long stack, only the ends."""
    lines = [
        f"{show_site(file, line)} in {function}: {linecache.getline(file, line).strip()}".rstrip(": ")
        for file, line, function in frames
    ]
    if len(lines) > _OUTER_FRAMES + _INNER_FRAMES:
        return [*lines[:_OUTER_FRAMES], "...", *lines[-_INNER_FRAMES:]]
    return lines


def _at(call: Call) -> str:
    return f"{call.name} at {show_site(*call.site)}" if call.site[0] else call.name


def _stacks(stacks: Sequence[tuple[int, list[str] | None]]) -> list[str]:
    """Each stack once, with the ranks that have it. The rarest come first, since they tend to be the cause."""
    ranks_by_stack: dict[tuple[str, ...] | None, list[int]] = {}
    for rank, stack in stacks:
        ranks_by_stack.setdefault(None if stack is None else tuple(stack), []).append(rank)
    lines = []
    for frames, ranks in sorted(ranks_by_stack.items(), key=lambda item: len(item[1]))[:_MAX_STACKS]:
        who = f"rank {ranks[0]}" if len(ranks) == 1 else f"each of the ranks {ranks}"
        if frames is None:
            lines.append(f"  {who} {_NO_ANSWER}")
        else:
            lines += [f"  {who} is at:", *(f"    {frame}" for frame in frames)]
    if len(ranks_by_stack) > _MAX_STACKS:
        lines.append(f"  and {len(ranks_by_stack) - _MAX_STACKS} more stack(s)")
    return lines
