"""`all_reduce(sync_grads=True)`: a loss on a statistic of the global batch takes the step of one process."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from fabric.errors import ConfigError
from tests_fabric.comm.test_gather import encoder, pairs, stepped, with_sgd
from tests_fabric.helpers.harness import assert_close, on_ranks, weights


def balancing_loss(logits, reduce=lambda statistics: statistics):
    """As in a mixture of experts, a product of two means over the batch. A mean over samples is added."""
    probabilities = logits.softmax(-1)
    chosen = torch.nn.functional.one_hot(probabilities.argmax(-1), 4)
    totals = reduce({"load": probabilities.sum(0), "chosen": chosen.sum(0), "tokens": len(logits)})
    load, chosen = totals["load"] / totals["tokens"], totals["chosen"] / totals["tokens"]
    return (load * chosen).sum() + load.square().sum() + logits.square().mean()


@on_ranks(["single", "ddp3", "fsdp3", "tp2x2", "cuda-ddp3"])
def test_a_balancing_loss_takes_the_step_of_one_process(fabric):
    # On three ranks the parts of 7 rows differ in length, and with 2 rows one rank holds a repeat.
    for rows, op, recomputes in [(7, "sum", False), (2, "sum", False), (2, "mean", False), (6, "mean", True)]:

        def loss_of(logits, op=op):
            return balancing_loss(logits, lambda sums: fabric.all_reduce(sums, reduce_op=op, sync_grads=True))

        data, plain = pairs(rows)[0], encoder()
        model, optimizer = with_sgd(fabric, encoder())
        for batch in fabric.setup_dataloaders(DataLoader(data, batch_size=rows)):
            logits = model(batch)
            fabric.backward(checkpoint(loss_of, logits, use_reentrant=False) if recomputes else loss_of(logits))
            optimizer.step()
        assert_close(weights(model), stepped(plain, balancing_loss(plain(data))))


@on_ranks(["single", "ddp3"])
def test_values_and_gradients_and_refusals(fabric):
    size = fabric.world_size
    value = torch.full((2,), fabric.global_rank + 1.0, device=fabric.device, dtype=torch.bfloat16, requires_grad=True)
    count = torch.ones((), device=fabric.device) * fabric.global_rank
    mean, mean_count = fabric.all_reduce([value, count], sync_grads=True)
    assert (mean.dtype, mean.tolist()) == (torch.bfloat16, [(size + 1) / 2] * 2)
    assert (mean_count, count) == ((size - 1) / 2, fabric.global_rank)
    (3 * (fabric.global_rank + 1) * mean).sum().backward()
    assert value.grad.tolist() == pytest.approx([3 * (size + 1) / 2] * 2)
    with pytest.raises(ConfigError, match="cannot differentiate reduce_op='max'"):
        fabric.all_reduce(value, reduce_op="max", sync_grads=True)
