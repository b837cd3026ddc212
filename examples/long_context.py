"""A transformer learns to recall the first token of a long sequence, which no single rank holds.

Run it as `fabric run --devices 4 --strategy context=2,tensor=2 examples/long_context.py`. The script is the same for
any other strategy, and for one process.
"""

import os

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from fabric import Fabric

LENGTH, STEPS = int(os.environ.get("LENGTH", 256)), int(os.environ.get("STEPS", 150))
WIDTH, HEAD_DIM, VOCABULARY, BATCH, IGNORED = 64, 8, 16, 16, -100


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.RMSNorm(WIDTH), nn.RMSNorm(WIDTH)
        self.query, self.key, self.value, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        normed = self.attention_norm(x)
        # The number of heads is left open, since under tensor parallelism a rank has only some of them.
        heads = [f(normed).unflatten(-1, (-1, HEAD_DIM)).transpose(1, 2) for f in (self.query, self.key, self.value)]
        x = x + self.out(F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.mlp_norm(x))))


class Transformer(nn.Module):
    tensor_plan = dict.fromkeys(["*.query", "*.key", "*.value", "*.up"], "colwise")
    tensor_plan |= dict.fromkeys(["*.out", "*.down"], "rowwise")

    def __init__(self) -> None:
        super().__init__()
        self.embed, self.positions = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.blocks, self.head = nn.Sequential(Block(), Block()), nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens: Tensor, position_ids: Tensor) -> Tensor:
        return self.head(self.blocks(self.embed(tokens) + self.positions(position_ids)))


def make_data(count: int) -> TensorDataset:
    """Random tokens. In the last quarter of a sequence, each position is labelled with the first token."""
    tokens = torch.randint(VOCABULARY, (count, LENGTH))
    labels = tokens[:, :1].repeat(1, LENGTH)
    labels[:, : LENGTH * 3 // 4] = IGNORED
    return TensorDataset(tokens, torch.arange(LENGTH).expand(count, -1), labels)


def main(fabric: Fabric) -> None:
    fabric.seed_everything(0)
    rows = BATCH // fabric.data_world_size
    train = fabric.setup_dataloader(DataLoader(make_data(STEPS * BATCH), batch_size=rows))
    held_out = fabric.setup_dataloader(DataLoader(make_data(4 * BATCH), batch_size=rows), exact=True)
    model = Transformer()
    model, optimizer = fabric.setup(model, torch.optim.AdamW(model.parameters(), lr=3e-3))

    for batch in train:
        optimizer.zero_grad()
        with fabric.context_parallel(batch) as (tokens, positions, labels):
            loss = F.cross_entropy(model(tokens, positions).flatten(0, 1), labels.flatten())
            fabric.backward(loss, weight=(labels != IGNORED).sum())
        fabric.clip_gradients(model, optimizer, max_norm=1.0)
        optimizer.step()
    fabric.print(f"a rank computed {tokens.shape[1]} of {LENGTH} positions")

    right = labelled = 0
    for batch in held_out:
        with torch.no_grad(), fabric.context_parallel(batch) as (tokens, positions, labels):
            right += (model(tokens, positions).argmax(-1) == labels).sum()
            labelled += (labels != IGNORED).sum()
    right, labelled = fabric.all_reduce((right, labelled), reduce_op="sum")
    fabric.print(f"held-out accuracy: {right / labelled:.1%}")


if __name__ == "__main__":
    Fabric().launch(main)
