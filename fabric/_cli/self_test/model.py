"""The tiny transformer that the trials train, and its data."""

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import TensorDataset
from typing_extensions import override

VOCABULARY, LENGTH, WIDTH, HEAD_WIDTH, EXPERTS = 32, 16, 64, 16, 4


class Block(nn.Module):
    """Causal self-attention and an MLP, each after a layer norm."""

    def __init__(self) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.query, self.key, self.value, self.out = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4))
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    @override
    def forward(self, x: Tensor) -> Tensor:
        normalized = self.attention_norm(x)
        query, key, value = (
            layer(normalized).unflatten(-1, (-1, HEAD_WIDTH)).transpose(1, 2)
            for layer in (self.query, self.key, self.value)
        )
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.down(functional.gelu(self.up(self.mlp_norm(x))))


class Experts(nn.Module):
    """A matrix for each expert. It computes all and then chooses, so that no shape depends on the routing."""

    def __init__(self) -> None:
        super().__init__()
        self.num_experts = EXPERTS
        self.weight = nn.Parameter(torch.zeros(EXPERTS, WIDTH, WIDTH))

    @override
    def forward(self, x: Tensor, indices: Tensor, weights: Tensor) -> Tensor:
        is_chosen = indices[..., None] == torch.arange(self.num_experts, device=indices.device)
        gates = (is_chosen * weights[..., None]).sum(1)
        return (gates.T[..., None] * (x @ self.weight)).sum(0)


class Transformer(nn.Module):
    """Its first weights depend only on `seed`, and every precision holds them without rounding."""

    tensor_plan = {
        **{f"blocks.*.{name}": "colwise" for name in ("query", "key", "value", "up")},
        **{f"blocks.*.{name}": "rowwise" for name in ("out", "down")},
    }
    expert_modules = ["experts"]

    def __init__(self, seed: int) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.blocks = nn.ModuleList([Block(), Block()])
        self.router, self.experts = nn.Linear(WIDTH, 1), Experts()
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY)
        generator = torch.Generator().manual_seed(seed)  # XLA's ranks may be threads, which share torch's own
        for name, parameter in self.named_parameters():
            if "norm" not in name:
                largest = 1 if name in ("tokens.weight", "positions.weight") else 1 / 16
                parameter.data = torch.randint(-64, 65, parameter.shape, generator=generator) * (largest / 64)

    @override
    def forward(self, tokens: Tensor, positions: Tensor) -> Tensor:
        x = self.tokens(tokens) + self.positions(positions)
        for block in self.blocks:
            x = block(x)
        # The token chooses its expert. A learnt choice could fall another way by rounding.
        rows = x.flatten(0, 1)
        x = x + self.experts(rows, tokens.reshape(-1, 1) % EXPERTS, self.router(rows).sigmoid()).view_as(x)
        return self.head(self.norm(x))


def sequences(count: int) -> TensorDataset:
    """Random tokens, their positions, and labels that can be learnt from them."""
    tokens = torch.randint(VOCABULARY, (count, LENGTH), generator=torch.Generator().manual_seed(0))
    return TensorDataset(tokens, torch.arange(LENGTH).repeat(count, 1), (tokens + 1) % VOCABULARY)
