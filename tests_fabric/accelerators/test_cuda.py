"""Nothing of ours makes the host wait for the GPU in a step."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from fabric.loggers import CSVLogger
from tests_fabric.helpers.harness import on_ranks


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
@on_ranks(["cuda", "cuda-nccl1"])
def test_a_step_never_synchronises(fabric, precision, workers, tmp_path):
    fabric.loggers.append(CSVLogger(tmp_path))
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 1))
    model, optimizer = fabric.setup(model, torch.optim.AdamW(model.parameters(), fused=False))
    data = TensorDataset(torch.randn(96, 8))
    loader = fabric.setup_dataloader(DataLoader(data, batch_size=8, shuffle=True, num_workers=workers))
    try:
        for step, (x,) in enumerate(loader):
            assert x.is_cuda
            optimizer.zero_grad()
            for number, weight in enumerate((3, (x > 0).sum())):
                with fabric.no_backward_sync(model, enabled=number == 0):
                    loss = model(x).square().mean()
                    fabric.backward(loss, weight=weight)
            norm = fabric.clip_gradients(model, optimizer, max_norm=1)
            optimizer.step()
            fabric.log_dict(fabric.all_reduce({"loss": loss, "norm": norm, "step": step}), step)
            fabric.all_gather(loss)
            if step == 2:  # torch itself waits while it sets up its state
                torch.cuda.set_sync_debug_mode("error")
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert step == 11


@on_ranks(["cuda"])
def test_a_batch_is_not_overwritten_while_a_slow_step_reads_it(fabric):
    data = TensorDataset(torch.arange(64.0)[:, None].expand(64, 2**16).contiguous())
    sums = []
    for (x,) in fabric.setup_dataloader(DataLoader(data, batch_size=4, num_workers=1)):
        torch.cuda._sleep(10**7)
        sums.append(x.mean(1))
    assert torch.cat(sums).tolist() == list(range(64))


def _awkward(rows):
    return nn.utils.rnn.pack_sequence([torch.ones(2, 1)] * len(rows)), torch.arange(3).expand(len(rows), 3)


@on_ranks(["cuda"])
def test_batches_that_cannot_simply_be_pinned(fabric):
    for packed, expanded in fabric.setup_dataloader(DataLoader(range(4), 2, collate_fn=_awkward, num_workers=1)):
        assert packed.data.is_cuda and packed.batch_sizes.is_cpu and expanded.is_cuda
