"""Dropout under tensor and context parallelism, and layer drop under FSDP."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from fabric.errors import MismatchError
from tests_fabric.helpers.gpt import mesh_job
from tests_fabric.helpers.harness import JOBS, assert_close, assert_same, jobs, on_gpus, whole


class Masked(nn.Module):
    """Keeps the dropout masks from before, inside and after its split region."""

    tensor_plan = {"up": "colwise", "down": "rowwise"}

    def __init__(self):
        super().__init__()
        self.up, self.down, self.dropout = nn.Linear(48, 144), nn.Linear(144, 48), nn.Dropout(0.5)
        self.masks, self.recomputed = {}, ()

    def drop(self, name, x):
        mask = self.dropout(torch.ones_like(x))
        self.masks[name] = mask
        return x * mask

    def forward(self, x):
        steps = [
            lambda x: self.drop("before", x),
            self.up,
            lambda x: self.drop("inside", x.sin()),
            self.down,
            lambda x: self.drop("after", x).sin(),
        ]
        if not self.recomputed:
            return _run(steps, x)
        start, stop = self.recomputed
        return _run(steps[stop:], checkpoint(_run, steps[start:stop], _run(steps[:start], x), use_reentrant=False))


def _run(steps, x):
    for step in steps:
        x = step(x)
    return x


def _count_masks(fabric):
    fabric.seed_everything(0)
    model, x = fabric.setup(Masked()), torch.ones(1, 48, device=fabric.device)
    loader = fabric.setup_dataloader(DataLoader(range(fabric.data_world_size)))

    def step(forward, masks):
        model.zero_grad()
        fabric.backward(forward(x).sum())
        for name, mask in model.masks.items():
            masks.setdefault(name, []).append(tuple(mask.flatten().tolist()))
        return [whole(parameter.grad) for parameter in model.parameters()]

    def run(recomputed=(), forward=model):
        fabric.seed_everything(0)
        model.recomputed, masks = recomputed, {}
        gradients = [step(forward, masks), step(forward, masks), *(step(forward, masks) for _ in loader)]
        return gradients, masks

    expected, masks = run()
    for recomputed in ((0, 5), (0, 3), (2, 3), (2, 5)):
        assert_same(run(recomputed)[0], expected)
    if fabric.data_world_size == 1:
        assert_close(run(forward=torch.compile(model, backend="eager"))[0], expected)
    return masks


@pytest.mark.parametrize("mesh", ["tensor=3", "shard=2,tensor=2"])
def test_tensor_partners_have_other_masks_only_inside_a_split_region(mesh):
    ranks = mesh_job(mesh).run(_count_masks)
    counts = {name: len({mask for masks in ranks for mask in masks[name]}) / 3 for name in ranks[0]}
    data_ranks = 2 if "shard" in mesh else 1
    assert counts == {"before": data_ranks, "inside": len(ranks), "after": data_ranks}


def _llama_with_lora(fabric):
    from tests_fabric.helpers.hugging_face import TOKENS, lora, peft, tiny_llama

    model = peft.get_peft_model(
        tiny_llama(attention_dropout=0.5, vocab_size=24),
        lora(target_modules="all-linear", lora_dropout=0.5, init_lora_weights=False),
    )
    model.gradient_checkpointing_enable({"use_reentrant": False})
    seeds = {}
    for name, module in model.named_modules():
        if name.endswith("lora_dropout.default") and ".0." in name:
            module.register_forward_pre_hook(
                lambda *_, name=name: seeds.update({name.split(".")[-3]: torch.initial_seed()})
            )
    model = fabric.setup(model.train())
    tokens = fabric.to_device(TOKENS[0])
    fabric.backward(model(tokens, labels=tokens).loss)  # raises if the partners' gradients differ
    return seeds


def test_the_dropout_of_an_adapter_follows_its_input():
    pytest.importorskip("tests_fabric.helpers.hugging_face")
    first, second = mesh_job("tensor=2").run(_llama_with_lora)
    assert len(first) == 7
    assert {name for name in first if first[name] != second[name]} == {"o_proj", "down_proj"}


def _context_masks(fabric):
    fabric.seed_everything(0)
    masks = []
    for _ in fabric.setup_dataloader(DataLoader(range(4))):
        with fabric.context_parallel(torch.ones(1, 128, device=fabric.device)) as part:
            masks.append(tuple(nn.functional.dropout(part).flatten().tolist()))
    return masks


def test_context_partners_and_data_ranks_all_have_other_masks():
    ranks = mesh_job("shard=2,context=2").run(_context_masks)
    assert len({mask for masks in ranks for mask in masks}) == 8


def _step_inside_the_block(fabric):
    fabric.seed_everything(fabric.data_rank)
    model = nn.Linear(1, 1)
    _, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters()))
    drawn = []
    for _ in fabric.setup_dataloader(DataLoader(range(4))):
        drawn.append(torch.rand(()).item())
        with fabric.context_parallel(torch.ones(1, 2, device=fabric.device)):
            optimizer.step()
    return tuple(drawn)


def test_context_partners_still_agree_after_a_step_inside_the_block():
    assert len(set(mesh_job("shard=2,context=2").run(_step_inside_the_block))) == 2


def _bart_with_layer_drop(fabric, transformers_config):
    import transformers

    fabric.seed_everything(0)
    model = transformers.BartModel(transformers_config).encoder
    ran, drawn = [], []
    for number, layer in enumerate(model.layers):
        layer.fc1.register_forward_hook(lambda *_, number=number: ran.append(number))
        layer.fc2.register_forward_hook(lambda *_: drawn.append(torch.rand((), dtype=torch.float64).item()))
    model = fabric.setup(model)
    for _ in fabric.setup_dataloader(DataLoader(range(4 * fabric.world_size))):
        fabric.backward(model(torch.ones(1, 4, dtype=torch.long, device=fabric.device))[0].sum())
    return ran, drawn


@jobs(["fsdp2", "cuda-fsdp2"])
def test_the_layer_drop_of_transformers_skips_the_same_layers_on_all_ranks(job):
    transformers = pytest.importorskip("transformers")
    sizes = {"encoder_ffn_dim": 8, "d_model": 16, "vocab_size": 8, "decoder_layers": 0, "max_position_embeddings": 8}
    config = transformers.BartConfig(encoder_layers=4, encoder_layerdrop=0.5, **sizes)
    (ran, drawn), (ran_too, drawn_too) = job.run(_bart_with_layer_drop, config)
    assert ran == ran_too and 0 < len(ran) < 16
    assert len({*drawn, *drawn_too}) == 2 * len(ran)


class Skipping(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(2, 2)) for _ in range(16))

    def forward(self, x, draw):
        for block, number in zip(self.blocks, draw(16), strict=True):
            x = block(x) if number < 0.5 else x
        return x


def _skip_blocks(fabric):
    def draw(count):
        with fabric.shared_rng():
            return torch.rand(count)

    fabric.seed_everything(0)
    model, x = fabric.setup(Skipping()), torch.ones(2)
    fabric.backward(model(x, draw).sum())
    with pytest.raises(MismatchError, match="shared_rng"):
        model(x, torch.rand)


@pytest.mark.skipif(on_gpus(), reason="on GPUs the blocks are compared only after the forward")
def test_other_random_choices_of_blocks_need_shared_rng():
    JOBS["fsdp2"].run(_skip_blocks)
