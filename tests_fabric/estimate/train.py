"""A training script whose peak is both estimated and measured: `train.py MODEL ROWS [checkpoint]`."""

import sys
from contextlib import nullcontext

import torch
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

from fabric import Fabric
from tests_fabric.helpers import gpt

LENGTH, ACCUMULATED = 64, 2
SIZES = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 16, "num_attention_heads": 8}
SIZES |= {"num_key_value_heads": 4, "vocab_size": 512, "use_cache": False}
EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 64}


class RecomputedBlock(gpt.GPTBlock):
    def forward(self, x, mask):
        return checkpoint(super().forward, x, mask, use_reentrant=False)


def build(kind, recomputes):
    if kind == "gpt":
        model = gpt.gpt(width=128, heads=8, kv_heads=4, layers=3, length=LENGTH, dropout=0.1)
        for block in model.blocks if recomputes else ():
            block.__class__ = RecomputedBlock
        return model
    model = gpt.llama(**SIZES) if kind == "llama" else gpt.llama("Qwen3Moe", **SIZES, **EXPERTS, initializer_range=0.02)
    if recomputes:
        model.gradient_checkpointing_enable()
    return model


def train(fabric, kind, rows, recomputes=False):
    with fabric.init_module(empty_init=True) if kind == "llama" else nullcontext():
        model = build(kind, recomputes)
    model = fabric.setup(model)
    optimizer = fabric.setup_optimizers(torch.optim.AdamW(model.parameters()))
    count = 2 * ACCUMULATED * int(rows) * fabric.data_world_size
    tokens = torch.randint(gpt.VOCABULARY, (count, LENGTH))
    data = TensorDataset(tokens, torch.arange(LENGTH).expand(count, -1), tokens)
    for number, batch in enumerate(fabric.setup_dataloader(DataLoader(data, batch_size=int(rows))), start=1):
        is_last = number % ACCUMULATED == 0
        with fabric.no_backward_sync(model, enabled=not is_last), fabric.context_parallel(batch) as (*inputs, labels):
            loss = gpt.loss_of(gpt.logits_of(model, *inputs), labels)
            fabric.backward(loss)
        if not torch.isfinite(loss) or loss.item() <= 0:
            raise RuntimeError(f"the loss is {loss}")
        if is_last:
            fabric.clip_gradients(model, optimizer, max_norm=1.0)
            optimizer.step()
            optimizer.zero_grad()


if __name__ == "__main__":
    Fabric().launch(train, *sys.argv[1:])
