"""The loops in which a step of unequal shards cannot be made to count each sample once."""

from fabric._data.reading.source import Shares, UnevenStep
from fabric.errors import UsageError


def check_backward(in_hand: set[Shares], is_weighted: bool) -> None:
    """Raise if a backward pass needs the share of its batch, while the loop holds batches with all these shares."""
    has_repeats = any(shares is not None and 0 in shares for shares in in_hand)
    if is_weighted and not has_repeats:
        return
    weights = "" if has_repeats else "pass weight=len(batch) to fabric.backward, "
    raise UsageError(
        "The loop holds several batches, and one of them is divided unequally among the ranks, so this backward pass "
        "cannot be weighted: fabric does not know which batch it is for. Train on each batch before you take another, "
        f"{weights}or give the loaders drop_last=True. With exact=False at set-up, all ranks count alike, repeats "
        "included. A loop that only reads a loader belongs under torch.no_grad()."
    )


def repeats_would_count(step: UnevenStep) -> UsageError:
    """The error for an evaluation that needs all ranks in a step with repeats, and does not leave those out."""
    return UsageError(
        f"The loader's last step has samples for only {len(step.sizes) - step.sizes.count(0)} of {len(step.sizes)} "
        "ranks. The others get a repeat, to stay in step with them, and this loop would count it twice. Drop it in "
        "every step with rows[: len(rows) - loader.padding]. Or, if nothing in the loop needs all ranks, set the "
        "loader up with exact=True and gather after the loop. If the batch size is above 1, torch.no_grad() around "
        "the whole loop may be enough."
    )
