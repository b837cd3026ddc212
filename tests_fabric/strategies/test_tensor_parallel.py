"""Tensor parallelism from a plan."""

import pytest
import torch
from torch import nn
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel

from fabric.errors import ConfigError, UsageError
from tests_fabric.helpers.constructors import as_if_built_empty
from tests_fabric.helpers.gpt import (
    PLAN,
    Attention,
    batches,
    gpt,
    llama,
    logits_of,
    mesh_job,
    trained,
    trained_plainly,
)
from tests_fabric.helpers.harness import assert_close, assert_same, seeded, weights

TIED = {"embed": "embedding_rowwise", "head": "colwise_gather_output"}


def with_lora(model, **options):
    peft = pytest.importorskip("peft")
    with seeded(1):
        config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False, **options)
        return peft.get_peft_model(model, config)


def _train_each(fabric, models):
    results = []
    for model in models:
        results.append(trained(fabric, model))
        layers = [p for name, p in model.named_parameters() if p.dim() == 2 and ("up" in name and "lora_A" not in name)]
        assert layers and all("tensor" in p.device_mesh.mesh_dim_names for p in layers)
    return results


def assert_as_one_process(job, build):
    expected = [trained_plainly(model) for model in build()]
    assert_close(job.run(_train_each, build())[0], expected, 2e-5)


@pytest.mark.parametrize("mesh", ["tensor=2", "shard=2,tensor=2"])
def test_plans_of_the_users(mesh):
    def build():
        by_strategy, styles = gpt(), {"*.up": ColwiseParallel(), "*.down": RowwiseParallel()}
        del by_strategy.tensor_plan
        by_strategy.blocks[0].up.requires_grad_(False)
        return by_strategy, gpt(PLAN | TIED), gpt(styles)

    assert_as_one_process(mesh_job(mesh, tensor_plan=PLAN), build)


@pytest.mark.parametrize("mesh", ["tensor=2", "shard=2,tensor=2"])
def test_plans_of_transformers(mesh):
    def build():
        untied = {"tie_word_embeddings": False}
        lora = with_lora(llama(**untied), modules_to_save=["lm_head"])
        return llama("Qwen3"), llama(vocab_size=25, pad_token_id=3, **untied), llama("Phi3", pad_token_id=0), lora

    assert_as_one_process(mesh_job(mesh), build)


def _generate(fabric, model):
    model, prompt = fabric.setup(model), torch.tensor([[3, 4, 5]], device=fabric.device)
    torch.manual_seed(0)
    sampled = model.generate(prompt, max_new_tokens=4, do_sample=True)
    return model.generate(prompt, max_new_tokens=4, do_sample=False).cpu(), sampled.cpu()


def test_generate_runs_as_usual():
    results = mesh_job("context=2,tensor=2").run(_generate, llama(eos_token_id=None))
    expected = llama(eos_token_id=None).generate(torch.tensor([[3, 4, 5]]), max_new_tokens=4, do_sample=False)
    assert_same(results, [(expected, results[0][1])] * 4)


class _CountsHeads(Attention):
    def heads(self, x):
        return x.view(*x.shape[:2], 12, -1).transpose(1, 2)


class _NormsHeads(Attention):
    def heads(self, x):
        return self.norm(super().heads(x))


class _Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Linear(24, 96)

    def forward(self, x):
        gate, values = self.up(x).chunk(2, -1)
        return gate * values


def _with_attention(kind, plan=PLAN):
    model = gpt(plan, kv_heads=12)
    for block in model.blocks:
        block.attention.__class__, block.attention.norm = kind, nn.RMSNorm(2)
    return model


class _Reshapes(nn.Module):
    """Has four heads of size 2, or a fused projection for them, and an MLP in the same module."""

    tensor_plan = {"project": "colwise", "up": "colwise", "out": "rowwise", "down": "rowwise"}

    def __init__(self, to_heads, parts=1, **attributes):
        super().__init__()
        vars(self).update(attributes, to_heads=to_heads)
        with seeded(0):
            self.project, self.out = nn.Linear(8, 8 * parts), nn.Linear(8, 8)
            self.up, self.down = nn.Linear(8, 32), nn.Linear(32, 8)

    def forward(self, x):
        heads = self.to_heads(self.project(x)).softmax(-1)
        return self.down(self.up(self.out(heads.reshape(3, 6, -1))).tanh())


def _ways_to_make_heads(fabric):
    x = torch.arange(144.0).view(3, 6, 8).sin()
    for model in (
        _Reshapes(lambda x: x.view(3, 6, -1, 2), n_head=4),
        _Reshapes(lambda x: x.float()[:, :6].unflatten(dim=-1, sizes=(-1, 2))),
        _Reshapes(lambda x: x.view(3, 6, -1, 6)[..., :2], parts=3, head_dim=2),
        _Reshapes(lambda x: x[..., ::2].view(3, 6, -1, 2), parts=2),
    ):
        expected = model(x)
        assert_close(fabric.setup(model)(fabric.to_device(x)), expected)
    for message, model in (
        ("has 4 of its features", _Reshapes(lambda x: x.view(3, 6, 4, -1))),
        ("has 4 of its features", _Reshapes(lambda x: x.float().reshape((3, 6, 4, -1)))),
        (r"to \[3, 3, 4, 2\]", _Reshapes(lambda x: x.view(3, -1, 4, 2), head_dim=2)),
        (r"to \[3, 6, 4, 2\].*leave their number open", _Reshapes(lambda x: x.view(3, 6, 4, 2))),
        ("fused projection", _Reshapes(lambda x: x.view(3, 6, 3, -1, 2)[:, :, 0], parts=3)),
        ("into parts", _Reshapes(lambda x: x[..., : x.shape[-1] // 3], parts=3)),
        ("into parts", _Reshapes(lambda x: x.split([8, 8, 8], -1)[0], parts=3)),
    ):
        with pytest.raises(ConfigError, match=message):
            fabric.setup(model)(fabric.to_device(x))


def _refusals(fabric):
    _ways_to_make_heads(fabric)

    def refused(message, model, error=ConfigError):
        with pytest.raises(error, match=message):
            trained(fabric, model)

    no_plan, gated, untied = gpt(), gpt({"*.up.up": "colwise", "*.down": "rowwise"}), gpt({"head": "colwise"})
    del no_plan.tensor_plan
    gated.blocks[0].up, untied.head = _Gated(), nn.Linear(24, 24)
    refused("GPT has no plan", no_plan)
    refused(
        r"'layers.\*.up' of tensor_plan matches no module.*blocks.0.attention.query", gpt({"layers.*.up": "colwise"})
    )
    refused("does not divide the 3 head.s. of 'blocks.0.attention.key'", gpt(kv_heads=3))
    refused("does not divide the 9 features", gpt(width=9, heads=3, kv_heads=3))
    refused("'blocks.0.norm' is a LayerNorm", gpt({"*.norm": "colwise"}))
    refused("'embed.weight' and 'head.weight' are tied", gpt({"head": "colwise_gather_output"}))
    refused("returns the output of 'head'", untied)
    refused("cuts the output of 'blocks.0.up.up' into parts", gated)
    refused("a rank has 6 head.s. of size 2", _with_attention(_CountsHeads))
    refused("attention.norm.weight.*replicated_with_grad_allreduce", _with_attention(_NormsHeads), UsageError)

    plan = PLAN | {"*.attention.norm": "replicated_with_grad_allreduce"}
    expected = trained_plainly(_with_attention(_NormsHeads))
    assert_close(trained(fabric, _with_attention(_NormsHeads, plan)), expected, 1e-4)
    whole = fabric.setup(gpt({}))
    assert logits_of(whole, *fabric.to_device(next(batches())[:2])).shape[-1] == 24


def test_a_plan_that_would_change_the_model_is_refused():
    mesh_job("tensor=2").run(_refusals)


def _refusals_of_transformers(fabric, models, path):
    for message, model in models.items():
        with pytest.raises(ConfigError, match=message):
            fabric.setup(model)
    if fabric.device.type == "cpu":
        with pytest.raises(ConfigError, match="is a DTensor.*without tp_plan.*tensor=2"):
            fabric.setup(type(model).from_pretrained(path, tp_plan="auto"))


def test_transformers_models_that_cannot_be_split_are_refused(tmp_path):
    transformers = pytest.importorskip("transformers")
    gpt2 = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=8, n_embd=4, n_layer=1, n_head=2))
    models = {"has no plan": gpt2, "not plain LoRA": with_lora(llama(), use_dora=True)}
    models["does not divide the 3 head"] = llama(num_key_value_heads=3)
    llama().save_pretrained(tmp_path)
    mesh_job("tensor=2").run(_refusals_of_transformers, models, tmp_path)


def _empty_load_and_export(fabric, folder):
    with fabric.init_module(empty_init=True):
        fresh, loaded = gpt(), with_lora(llama())
    fresh, loaded = fabric.setup(fresh), fabric.setup(loaded)
    fabric.load_raw(folder / "base", loaded)
    fabric.save_pretrained(folder / "adapter", loaded)
    with fabric.init_module(empty_init=True):
        base = llama()
    fabric.load_raw(folder / "base", base)
    fabric.save_pretrained(folder / "exported", fabric.setup(base))
    with torch.no_grad():
        return weights(fresh), logits_of(loaded, *fabric.to_device(next(batches())[:2])).cpu()


def test_empty_models_load_raw_and_save_pretrained(tmp_path):
    peft, pretrained = pytest.importorskip("peft"), llama(initializer_range=0.1)
    pretrained.save_pretrained(tmp_path / "base")
    fresh, logits = mesh_job("shard=2,tensor=2").run(_empty_load_and_export, tmp_path)[0]
    assert_same(fresh, weights(as_if_built_empty(gpt)))
    exported = type(pretrained).from_pretrained(tmp_path / "exported")
    assert_same(weights(exported), weights(pretrained))
    assert_close(
        logits, logits_of(peft.PeftModel.from_pretrained(exported, tmp_path / "adapter"), *next(batches())[:2])
    )
