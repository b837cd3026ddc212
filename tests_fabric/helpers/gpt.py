"""A hand-written GPT and a tiny Llama, and a loop that is the same on every mesh."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fabric._core.config.mesh_sizes import parse_sizes
from fabric.strategies import MeshStrategy
from tests_fabric.helpers.harness import Job, seeded, share, weights

VOCABULARY, LENGTH, ROWS = 24, 12, 12
PLAN = {
    "blocks.*.attention.[qkv]*": "colwise",
    "blocks.*.attention.out": "rowwise",
    "blocks.*.up": "colwise",
    "blocks.*.down": "rowwise",
}


class Attention(nn.Module):
    def __init__(self, width, heads, kv_heads, dropout):
        super().__init__()
        self.head_dim, self.dropout = width // heads, dropout
        self.query, self.out = nn.Linear(width, width), nn.Linear(width, width)
        self.key, self.value = (nn.Linear(width, kv_heads * self.head_dim, bias=False) for _ in range(2))

    def heads(self, x):
        return x.unflatten(-1, (-1, self.head_dim)).transpose(1, 2)

    def forward(self, x, mask):
        query, key, value = self.heads(self.query(x)), self.heads(self.key(x)), self.heads(self.value(x))
        mixed = F.scaled_dot_product_attention(
            query, key, value, mask, self.dropout, is_causal=mask is None, enable_gqa=True
        )
        return self.out(mixed.transpose(1, 2).flatten(2))


class GPTBlock(nn.Module):
    def __init__(self, width, heads, kv_heads, dropout):
        super().__init__()
        self.norm, self.attention = nn.LayerNorm(width), Attention(width, heads, kv_heads, dropout)
        self.up, self.down, self.drop = nn.Linear(width, 2 * width), nn.Linear(2 * width, width), nn.Dropout(dropout)

    def forward(self, x, mask):
        x = x + self.attention(self.norm(x), mask)
        return x + self.drop(self.down(F.gelu(self.up(x))))


class GPT(nn.Module):
    def __init__(self, width=24, heads=12, kv_heads=6, layers=2, length=LENGTH, dropout=0.0):
        super().__init__()
        self.embed, self.positions = nn.Embedding(VOCABULARY, width), nn.Embedding(length, width)
        self.blocks = nn.ModuleList(GPTBlock(width, heads, kv_heads, dropout) for _ in range(layers))
        self.head = nn.Linear(width, VOCABULARY, bias=False)
        self.head.weight = self.embed.weight
        nn.init.normal_(self.embed.weight, std=0.2)

    def forward(self, input_ids, position_ids=None, mask=None):
        x = self.embed(input_ids) + self.positions(position_ids)
        for block in self.blocks:
            x = block(x, mask)
        return self.head(x)


def gpt(plan=PLAN, **options):
    with seeded(0):
        model = GPT(**options)
    model.tensor_plan = plan
    return model


def llama(kind="Llama", config_kind=None, **options):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": VOCABULARY, "hidden_size": 24, "intermediate_size": 48, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 12, "num_key_value_heads": 6, "head_dim": 4, "initializer_range": 0.2}
    config = getattr(transformers, f"{config_kind or kind}Config")(**{"tie_word_embeddings": True, **sizes, **options})
    with seeded(0):
        return getattr(transformers, f"{kind}ForCausalLM")(config)


def gemma3(**options):
    """Its first layer has a sliding window, and its second has none."""
    layers = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 4}
    return llama("Gemma3", "Gemma3Text", **layers, query_pre_attn_scalar=4, **options)


def mesh_job(text, ranks=None, accelerator="cpu", **options):
    """A job on the mesh that the text names. By default it has as many ranks as that takes."""
    sizes = parse_sizes(text)
    return Job(partial(MeshStrategy, **sizes, **options), ranks or abs(math.prod(sizes.values())), accelerator)


def batches(steps=2):
    """Tokens, positions and labels. The first half of each sequence is a prompt, whose labels are ignored."""
    generator = torch.Generator().manual_seed(1)
    for _ in range(steps):
        tokens, labels = torch.randint(VOCABULARY, (2, ROWS, LENGTH), generator=generator)
        labels[:, : LENGTH // 2] = labels[0, 8:] = -100
        yield tokens, torch.arange(LENGTH).expand(ROWS, -1), labels


def logits_of(model, tokens, positions, **options):
    output = model(input_ids=tokens, position_ids=positions, **options)
    return getattr(output, "logits", output)


def loss_of(logits, labels):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten())


def train(fabric, model, optimizer, data, forward=logits_of):
    """Returns the gradient norms. A batch may have more tensors, which `forward` gets too."""
    norms = []
    for batch in data:
        optimizer.zero_grad()
        with fabric.context_parallel(share(fabric, batch)) as (tokens, positions, labels, *more):
            loss = loss_of(forward(model, tokens, positions, *more), labels)
            fabric.backward(loss, weight=(labels != -100).sum())
        norms.append(fabric.clip_gradients(model, optimizer, max_norm=1.0))
        optimizer.step()
    return torch.stack(norms).cpu()


def second_step(fabric, model, optimizer, path, saves):
    """The weights after a second step. The first is either taken and saved, or loaded."""
    model, optimizer = fabric.setup(model, optimizer)
    state, (first, second) = {"model": model, "optimizer": optimizer}, batches()
    if saves:
        train(fabric, model, optimizer, [first])
        fabric.save(path, state)
    else:
        fabric.load(path, state)
    train(fabric, model, optimizer, [second])
    assert fabric.diverged_parameters(model) == []
    return weights(model)


def sgd(model):
    return torch.optim.SGD([parameter for parameter in model.parameters() if parameter.requires_grad], lr=0.5)


def trained(fabric, model, data=None, forward=logits_of):
    """The gradient norms and the final weights."""
    model, optimizer = fabric.setup(model, sgd(model))
    return train(fabric, model, optimizer, data or batches(), forward), weights(model)


def trained_plainly(model, data=None, forward=logits_of):
    optimizer, norms = sgd(model), []
    for tokens, positions, labels, *more in data or batches():
        optimizer.zero_grad()
        loss_of(forward(model, tokens, positions, *more), labels).backward()
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), 1.0))
        optimizer.step()
    return torch.stack(norms), weights(model)
