"""The reference: what a loop does in plain PyTorch, in one process and in fp32, where it would call fabric."""

from contextlib import nullcontext
from types import SimpleNamespace

import torch
from torch import nn
from torch.utils.data import DataLoader

from fabric import Fabric
from tests_fabric.loops.loop import EPOCHS, ROWS
from tests_fabric.loops.training import Training


class NoFabric:
    strategy = SimpleNamespace(data_rank=0, data_world_size=1)

    def setup_module(self, module):
        return module

    def setup_optimizers(self, optimizer):
        return optimizer

    def full_parameters(self, module):
        return nullcontext()

    def no_backward_sync(self, module, enabled):
        return nullcontext()

    def backward(self, loss, **options):
        loss.backward(**options)

    def clip_gradients(self, module, optimizer, clip_val=None, max_norm=None, norm_type=2.0):
        parameters = [p for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
        norm = nn.utils.get_total_norm([p.grad for p in parameters], norm_type)
        if max_norm:
            nn.utils.clip_grad_norm_(parameters, max_norm, norm_type)
        if clip_val:
            nn.utils.clip_grad_value_(parameters, clip_val)
        return norm


class PlainTraining(Training):
    def __init__(self, loop):
        super().__init__(NoFabric(), loop)

    @property
    def dtype(self):
        return torch.float32

    def weighted_backward(self, loss, count, **options):
        total = sum(self.counts[self.step_number].flatten().tolist())
        (loss * count / total).backward(**options)

    def update(self):
        """As with torch's GradScaler, a step whose gradients have overflowed is skipped."""
        if self.step_number != self.loop.overflow_at:
            super().update()
        elif self.loop.optimizer == "closure":
            self.run_micro_batches()

    def epoch(self, number):
        if self.loop.loader is None:
            return super().epoch(number)
        return self.shuffled_epochs()[number]

    def shuffled_epochs(self):
        """A shuffle is arbitrary, so it is taken from fabric: from one process, with no peek, side pass or stop."""
        fabric, epochs = Fabric(accelerator="cpu", devices=1), []
        torch.manual_seed(self.loop.seed)
        for number in range(EPOCHS):
            if number == 0 or self.loop.loader == "new_each_epoch":
                loader = fabric.setup_dataloader(DataLoader(range(len(self.inputs)), batch_size=ROWS, shuffle=True))
            epochs.append(list(loader))
            assert sorted(torch.cat(epochs[-1]).tolist()) == list(range(len(self.inputs)))
        return epochs
