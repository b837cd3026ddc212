"""`fabric.full_parameters`: under every strategy, the block sees the model that one process would."""

import copy
import weakref
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from fabric.errors import ConfigError, UsageError
from tests_fabric.helpers.cases import cases
from tests_fabric.helpers.comparing import Plain, assert_as_plain
from tests_fabric.helpers.costs import collectives
from tests_fabric.helpers.gpt import llama, mesh_job
from tests_fabric.helpers.harness import (
    JOBS,
    XLA,
    XLA_FSDP,
    assert_close,
    assert_same,
    jobs,
    lm_loss,
    on_ranks,
    seeded,
    share,
    tiny_lm,
    token_batches,
    weights,
)

EVERY_KIND = ["single", "ddp2", "zero3", "slowmo2-joined", "fsdp3", "hybrid2x2", "tp2", "tp2x2-fsdp", *XLA, *XLA_FSDP]


def _set_up(fabric):
    model = fabric.setup_module(tiny_lm())
    return model, fabric.setup_optimizers(torch.optim.SGD(model.parameters(), lr=0.1, weight_decay=0.1))


def _train(fabric, model, optimizer, loss=lm_loss):
    for batch in token_batches(2):
        optimizer.zero_grad()
        fabric.backward(loss(model, *(batch if isinstance(fabric, Plain) else share(fabric, batch))))
        optimizer.step()
    return model


def edits(fabric):
    model, optimizer = _set_up(fabric)
    _train(fabric, model, optimizer)
    with fabric.full_parameters(model), torch.no_grad():
        assert all(type(parameter) is nn.Parameter for parameter in model.parameters())
        assert model.head.weight is model.embed.weight
        model.embed.weight[9:] = model.embed.weight[:9].mean(0)
        model.blocks[0].up.weight.data = model.blocks[0].up.weight.data.flip(0)
        model.blocks[1].down.bias.requires_grad_(False)
        with fabric.full_parameters(model.blocks[1]):
            model.blocks[1].up.weight.data[7].zero_()
    for part in (model.head, model.blocks[0], model.blocks[1].down):
        with pytest.raises(KeyError), fabric.full_parameters(part):
            next(part.parameters()).data[1] = 0.5
            raise KeyError
    return _train(fabric, model, optimizer)


def weight_penalty(fabric):
    def loss(model, *batch):
        task = lm_loss(model, *batch)
        with fabric.full_parameters(model):
            return task + sum(parameter.square().sum() for parameter in model.parameters()) / 50

    return _train(fabric, *_set_up(fabric), loss)


def gradient_penalty(fabric):
    def loss(model, tokens, targets):
        with fabric.full_parameters(model):
            inputs = model.embed(tokens)
            (slope,) = torch.autograd.grad(model.blocks[0](inputs).sum(), inputs, create_graph=True)
            return lm_loss(model, tokens, targets) + slope.square().mean()

    return _train(fabric, *_set_up(fabric), loss)


@cases([edits, weight_penalty, gradient_penalty])
@jobs(EVERY_KIND)
def test_a_loop_with_the_block_trains_as_in_one_process(job, case):
    case.run(job, assert_as_plain)


@on_ranks(["fsdp3", "tp2x2"], precision="16-mixed")
def test_a_penalty_counts_once_whatever_the_ranks_weights_and_the_loss_scale(fabric):
    model, optimizer = _set_up(fabric)
    with fabric.full_parameters(model.blocks):
        penalty = model.blocks[0].up.weight.square().sum() / 2
    expected = weights(model)
    fabric.backward(penalty, weight=fabric.data_rank)
    optimizer.step()
    expected["blocks.0.up.weight"] *= 1 - 0.1 * 1.1
    assert_close(weights(model), expected)


@on_ranks(["ddp3", "fsdp3", "tp2x2"])
def test_all_ranks_take_rank_zeros_edits(fabric):
    model, _ = _set_up(fabric)
    with fabric.full_parameters(model):
        for parameter in model.parameters():
            parameter.data.fill_(fabric.global_rank + 1)
    assert all((value == 1).all() for value in weights(model).values())


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
@on_ranks(["fsdp3", "tp2x2-fsdp"])
def test_a_forward_sends_nothing_and_the_block_keeps_nothing(fabric, precision, tmp_path):
    (model, optimizer), tokens = _set_up(fabric), token_batches(1)[0][0]
    with torch.autocast("cpu", enabled=precision == "bf16-mixed"):
        expected = tiny_lm()(tokens).float()
    with torch.inference_mode(), fabric.full_parameters(model):
        whole = weakref.ref(model.embed.weight)
        if fabric.is_global_zero:
            with collectives() as calls:
                assert_close(model(fabric.to_device(tokens)), expected, 1e-5 if precision == "32-true" else 0.1)
            assert not calls
    assert whole() is None

    before = weights(_train(fabric, model, optimizer))
    with fabric.full_parameters(model):
        whole = weakref.ref(model.embed.weight)
        fabric.save(tmp_path / "saved", {"model": model, "optimizer": optimizer})
        model.to(fabric.device).load_state_dict(tiny_lm(seed=1).state_dict())
    assert whole() is None
    assert_same(weights(model), weights(tiny_lm(seed=1)))
    fabric.load(tmp_path / "saved", {"model": model, "optimizer": optimizer})
    assert_same(weights(model), before)


# The message, what the block is given, and what happens inside it.
REFUSED_INSIDE = {
    "backward of an earlier loss": ("A backward pass cannot", "model", lambda run: run.fabric.backward(run.loss)),
    "backward of a weight": (
        "A backward pass cannot",
        "model",
        lambda run: run.fabric.backward(run.layer.weight.sum()),
    ),
    "step": (r"optimizer.step\(\) cannot", "model", lambda run: run.optimizer.step()),
    "zero_grad": (r"zero_grad\(\) cannot", "model", lambda run: run.model.zero_grad()),
    "forward of more than the part": ("only that part can run", "layer", lambda run: lm_loss(run.model, *run.batch)),
    "replaced parameter": (
        "'blocks.0.up.bias' was replaced",
        "layer",
        lambda run: setattr(run.layer, "bias", nn.Parameter(run.layer.bias + 1)),
    ),
    "resized parameter": ("resized", "layer", lambda run: setattr(run.layer.weight, "data", run.layer.weight.data[:2])),
    "edit of an earlier variable": ("a variable from before the block", "model", lambda run: run.shard.data.mul_(2)),
    "not a module": ("but got a SGD", "optimizer", None),
}
ONE_OF_EACH_AXIS = pytest.mark.parametrize("job", ["fsdp2", pytest.param("tp2", marks=pytest.mark.slow)])


def _refuse_and_train(fabric, message, given, action, expected):
    (model, optimizer), batch = _set_up(fabric), share(fabric, token_batches(1)[0])
    run = SimpleNamespace(fabric=fabric, model=model, optimizer=optimizer, batch=batch, layer=model.blocks[0].up)
    run.loss = lm_loss(model, *batch)
    run.shard = run.layer.weight
    with pytest.raises(UsageError, match=message), fabric.full_parameters(getattr(run, given)):
        action(run)
    assert_close(weights(_train(fabric, model, optimizer)), expected)


@cases(REFUSED_INSIDE)
@ONE_OF_EACH_AXIS
def test_what_the_block_cannot_do_is_refused_and_harms_nothing(job, case):
    case.run(JOBS[job], _refuse_and_train, weights(_train(Plain(), *_set_up(Plain()))))


def optimizer_of_the_copies(fabric):
    model, _ = _set_up(fabric)
    with fabric.full_parameters(model):
        temporary = list(model.parameters())
    with pytest.raises(ConfigError, match="temporary copies"):
        fabric.setup_optimizers(torch.optim.SGD(temporary))


def recomputed_forward(fabric):
    (model, _), (tokens, _) = _set_up(fabric), share(fabric, token_batches(1)[0])
    with fabric.full_parameters(model):
        loss = checkpoint(model.blocks[0].up.forward, model.embed(tokens), use_reentrant=False).sum()
    with pytest.raises(UsageError, match="cannot use activation checkpointing"):
        fabric.backward(loss)


@cases([optimizer_of_the_copies, recomputed_forward])
@ONE_OF_EACH_AXIS
def test_what_needs_the_whole_parameters_after_the_block_is_refused(job, case):
    case.run(JOBS[job])


@on_ranks(["tp2"])
def test_a_tensor_parallel_model_can_be_copied(fabric):
    model, tokens = fabric.setup(tiny_lm(dropout=0.1)).eval(), fabric.to_device(token_batches(1)[0][0])
    sharded = copy.deepcopy(model.to(fabric.device))
    with fabric.full_parameters(model):
        plain = copy.deepcopy(model)
    assert_close(sharded(tokens), model(tokens))
    assert_close(plain(tokens), model(tokens))


def _merge_and_generate(fabric, model, prompt):
    model, prompt = fabric.setup(model), fabric.to_device(prompt)
    if fabric.strategy.sizes["tensor"] > 1:
        with pytest.raises(UsageError, match="merging an adapter.*full_parameters"):
            model.merge_adapter()
    with fabric.full_parameters(model):
        model.merge_adapter()
        with collectives() as calls:
            tokens = model.generate(prompt, max_new_tokens=2 + fabric.global_rank, do_sample=False)
    assert not calls
    with torch.no_grad():
        return tokens.cpu(), model(prompt).logits.cpu()


@pytest.mark.parametrize("mesh", ["shard=3", "shard=2,tensor=2"])
def test_merging_an_adapter_and_generating(mesh):
    peft, prompt = pytest.importorskip("peft"), torch.tensor([[3, 4, 5]])
    with seeded(1):
        config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM")
        model = peft.get_peft_model(llama(eos_token_id=None), config)
    for rank, (tokens, logits) in enumerate(mesh_job(mesh).run(_merge_and_generate, model, prompt)):
        assert_same(tokens, model.generate(prompt, max_new_tokens=2 + rank, do_sample=False))
        assert_close(logits, model(prompt).logits, 1e-4)


def _run_quantized(fabric):
    from tests_fabric.quantization import models

    for form in models.FORMATS:
        model, plain = fabric.setup(models.quantized_model(form)), models.quantized_model(form).to("cpu")
        with fabric.full_parameters(model), collectives() as calls:
            assert_close(models.output(model), models.output(plain))
            assert not calls
        assert_close(models.output(model), models.output(plain))


@pytest.mark.cpu_only("bitsandbytes has kernels of its own for GPUs")
def test_quantized_shards_run_whole():
    pytest.importorskip("tests_fabric.quantization.models")
    JOBS["fsdp3"].run(_run_quantized)
