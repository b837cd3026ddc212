"""The set-up module and optimizer do not show, and one process takes exactly the raw loop's steps."""

import copy
import gc
import io
import pickle
import warnings
import weakref
from dataclasses import dataclass
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from fabric import Fabric
from fabric.errors import ConfigError, MismatchError, UsageError
from fabric.strategies import DDPStrategy
from tests_fabric.helpers.harness import (
    GLOO,
    JOBS,
    Job,
    assert_close,
    assert_same,
    lm_loss,
    on_ranks,
    share,
    tiny_lm,
    token_batches,
    weights,
)

WRAPPED = ["single", "ddp2", "cuda-nccl1"]


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
@on_ranks(["single", "cuda"])
def test_one_process_is_bit_identical_to_the_raw_loop(fabric, precision):
    def parts():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(6, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(0.2), nn.Linear(16, 3))
        return model.to(fabric.device), torch.optim.AdamW(model.parameters(), lr=1e-2)

    data = TensorDataset(torch.randn(40, 6), torch.randint(3, (40,)))
    loader, batches = fabric.setup_dataloader(DataLoader(data, batch_size=8, shuffle=True)), []
    model, optimizer = fabric.setup(*parts())
    for x, y in (batch for _ in range(2) for batch in loader):
        batches.append((x, y))
        optimizer.zero_grad()
        fabric.backward(nn.functional.cross_entropy(model(x), y))
        fabric.clip_gradients(model, optimizer, max_norm=0.3)
        optimizer.step()
    raw, optimizer = parts()
    for x, y in batches:
        optimizer.zero_grad()
        with torch.autocast(fabric.device.type, torch.bfloat16, enabled=precision != "32-true"):
            logits = raw(x)
        nn.functional.cross_entropy(logits.float(), y).backward()
        nn.utils.clip_grad_norm_(raw.parameters(), 0.3)
        optimizer.step()
    assert_same(weights(model), weights(raw))


class Custom(nn.Sequential):
    def train(self, mode=True):
        self.modes = [*getattr(self, "modes", []), mode]
        return super().train(mode)

    def first_weight(self):
        return self[0].weight

    @property
    def width(self):
        return self[0].out_features


@on_ranks(WRAPPED, precision="bf16-true")
def test_the_wrapper_does_not_show(fabric):
    original = Custom(nn.Linear(2, 3), nn.BatchNorm1d(3))
    keys, names = list(original.state_dict()), [name for name, _ in original.named_parameters()]
    model = fabric.setup(original)
    assert model.module is original and model.device == fabric.device
    assert (list(model.state_dict()), [name for name, _ in model.named_parameters()]) == (keys, names)
    assert list(nn.ModuleDict({"inner": model}).state_dict()) == [f"inner.{key}" for key in keys]
    assert (model.width, len(model), model[0], list(model), repr(model)) == (
        3,
        2,
        original[0],
        list(original),
        repr(original),
    )
    assert model.first_weight() is original[0].weight and "first_weight" in dir(model)
    assert model.eval() is model and original.modes == [False] and not model.training
    model.note, model.extra = "hello", nn.ReLU()
    assert (original.note, original.extra) == ("hello", model.extra)
    del model.note, model.extra
    with pytest.raises(AttributeError, match="'Custom' object has no attribute 'note'"):
        _ = model.note
    seen = []
    model.register_forward_hook(lambda module, inputs, output: seen.append((module, inputs[0].dtype)))
    assert model(torch.ones(4, 2, device=fabric.device)).dtype == torch.float32
    assert seen == [(original, torch.bfloat16)]
    model.load_state_dict(Custom(nn.Linear(2, 3), nn.BatchNorm1d(3)).state_dict())
    with pytest.raises(ConfigError, match="'nothing'"):
        model.mark_forward_method("nothing")


@on_ranks(WRAPPED, precision="bf16-mixed")
def test_a_deep_copy_is_an_independent_model(fabric):
    model = tiny_lm()
    model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), lr=0.1))
    batch, before = share(fabric, token_batches(1)[0]), weights(model)
    twin, average = copy.deepcopy(model), torch.optim.swa_utils.AveragedModel(model)
    assert_same(twin(batch[0]), model(batch[0]))
    fabric.backward(lm_loss(model, *batch))
    optimizer.step()
    average.update_parameters(model)
    assert_same(weights(twin), before)
    assert_same(weights(average.module), weights(model))
    assert twin.head.weight is twin.embed.weight
    if fabric.is_global_zero:  # it takes no part in the job
        lm_loss(twin, *batch).backward()
    assert_same(weights(fabric.setup(twin)), before)
    assert type(pickle.loads(pickle.dumps(model))) is type(model.module)


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "bf16-true"])
@pytest.mark.parametrize("when", ["before", "after"])
@on_ranks(["single", "ddp2", "cuda"])
def test_compiling_sees_no_graph_break(fabric, when, precision):
    def train(compiled):
        model = tiny_lm()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        model, optimizer = fabric.setup(compiled(model) if when == "before" else model, optimizer)
        keys = list(model.state_dict())
        model = compiled(model) if when == "after" else model
        for batch in token_batches(3):
            optimizer.zero_grad()
            with fabric.no_backward_sync(model, enabled=False):
                fabric.backward(lm_loss(model, *share(fabric, batch)))
            fabric.clip_gradients(model, optimizer, max_norm=1)
            optimizer.step()
        return keys, [parameter.detach() for parameter in model.parameters()]

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    graphs = []
    torch.compiler.reset()
    found, expected = (
        train(lambda model: torch.compile(model, fullgraph=True, backend=backend)),
        train(lambda model: model),
    )
    assert (len(graphs), found[0]) == (1, expected[0])
    assert_close(found[1], expected[1])


@dataclass
class Output:
    value: torch.Tensor
    extras: dict


def test_nested_inputs_and_outputs_are_cast():
    class Echo(nn.Module):
        def forward(self, pair, *, ids):
            return Output(
                pair[0] + torch.zeros(1), {"dtypes": (pair[0].dtype, ids.dtype, torch.zeros(1).dtype), "ids": ids}
            )

    for precision, inside, returned in [
        ("bf16-mixed", torch.float32, torch.float32),
        ("bf16-true", torch.bfloat16, torch.float32),
        ("64-true", torch.float64, torch.float64),
    ]:
        output = Fabric(accelerator="cpu", precision=precision).setup(Echo())([torch.ones(1)], ids=torch.tensor(1))
        assert (type(output), output.value.dtype, output.extras["ids"].dtype) == (Output, returned, torch.int64)
        assert output.extras["dtypes"] == (inside, torch.int64, torch.float32)
    assert torch.get_default_dtype() == torch.float32


def test_a_method_that_only_stores_a_tensor_gets_all_its_bits():
    class Keeper(nn.Module):
        def keep(self, values):
            self.kept = values
            return values

    model, values = (
        Fabric(accelerator="cpu", precision="bf16-mixed").setup(Keeper()),
        torch.rand(3, dtype=torch.float64),
    )
    assert model.keep(values) is model.kept is values


def test_a_model_can_go_on_to_another_fabric():
    model = nn.Linear(1, 1)
    optimizer, kept = torch.optim.SGD(model.parameters()), []
    for precision in ("16-mixed", "32-true", "16-mixed"):
        fabric = Fabric(accelerator="cpu", precision=precision)
        kept.append((fabric, *fabric.setup(model, optimizer)))
        optimizer.zero_grad()
        fabric.backward(kept[-1][1](torch.ones(1)).sum() / 4)
        assert fabric.clip_gradients(*kept[-1][1:], max_norm=0, norm_type=1) == 0.5


def _gpt2():
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    options = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop", "bos_token_id", "eos_token_id"), 0)
    return transformers.GPT2LMHeadModel(
        transformers.GPT2Config(vocab_size=11, n_positions=16, n_embd=8, n_layer=2, n_head=2, **options)
    )


def _train_and_generate(fabric):
    plain, model = _gpt2(), _gpt2()
    model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), lr=0.1))
    ((tokens, _),) = token_batches(1)
    (own,) = share(fabric, [tokens])
    output = model(own, labels=own)
    assert type(output) is type(plain(tokens)) and output.logits is output["logits"] is output[1]
    assert output.logits.dtype == torch.float32
    fabric.backward(output.loss)
    norm = fabric.clip_gradients(model, optimizer, max_norm=0)
    plain(tokens, labels=tokens).loss.backward()
    assert_close(norm, nn.utils.clip_grad_norm_(plain.parameters(), 1e9), 2e-2)
    options = {"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False, "pad_token_id": 0}
    prompt = fabric.to_device(tokens[:2])
    with fabric.autocast():
        expected = plain.to(fabric.device).eval().generate(prompt, **options)
    assert_same(model.eval().generate(prompt, **options), expected)
    assert model.config.n_layer == 2


@pytest.mark.parametrize("name", ["single", "ddp2", "ddp2-find-unused", "fsdp2"])
def test_a_hugging_face_model_trains_and_generates(name):
    _gpt2()  # imported once, before the ranks are forked
    JOBS[name].run(_train_and_generate, precision="bf16-mixed")


@pytest.mark.parametrize("precision", ["32-true", "16-true"])
@on_ranks(["single", "zero2", "fsdp2"])
def test_the_optimizer_has_one_state(fabric, precision):
    model = tiny_lm()
    original = torch.optim.Adam(model.parameters(), lr=0.5)
    early = torch.optim.lr_scheduler.StepLR(original, 1, 0.1)
    model, optimizer, returned = fabric.setup(model, original, scheduler=early)
    late = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.1)
    assert isinstance(optimizer, torch.optim.Adam) and returned is early and optimizer.optimizer is original
    batch = share(fabric, token_batches(1)[0])
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for stepped, loss_factor in ((optimizer, 1e9 if precision == "16-true" else 1e-2), (original, 1e-2)):
            stepped.zero_grad()
            fabric.backward(lm_loss(model, *batch) * loss_factor)
            stepped.step()
            early.step()
            late.step()
    assert optimizer.param_groups[0]["lr"] == pytest.approx(0.5e-4)
    saved = copy.deepcopy(optimizer.state_dict())
    saved["param_groups"][0]["lr"] = 0.0
    optimizer.load_state_dict(saved)
    assert optimizer.state is original.state and optimizer.param_groups is original.param_groups
    assert {state["exp_avg"].dtype for state in original.state.values()} == {torch.float32}
    before = weights(model)
    optimizer.step()
    assert_same(weights(model), before)


def test_an_optimizer_pickles_as_the_users_own():
    model = nn.Linear(1, 1)
    _, optimizer = Fabric(accelerator="cpu").setup(model, torch.optim.Adam(model.parameters()))
    file = io.BytesIO()
    torch.save(optimizer, file)
    assert b"fabric" not in file.getvalue() and type(copy.deepcopy(optimizer)) is torch.optim.Adam


@pytest.mark.skipif(torch.__version__ < "2.13", reason="Adagrad itself fails on a group that is added later")
@on_ranks(["single", "ddp2", "zero3", "fsdp2"])
def test_a_group_added_later_and_state_made_by_the_constructor(fabric):
    def train(model, optimizer, backward, cut):
        for step, batch in enumerate(token_batches(3)):
            if step == 1:
                optimizer.add_param_group({"params": list(model.blocks[1].parameters())})
            model.zero_grad()
            backward(lm_loss(model, *cut(batch)))
            optimizer.step()
        return weights(model)

    def parts():
        model = tiny_lm()
        return model, torch.optim.Adagrad(model.blocks[0].parameters(), lr=0.1, initial_accumulator_value=0.1)

    expected = train(*parts(), torch.Tensor.backward, tuple)
    assert_close(train(*fabric.setup(*parts()), fabric.backward, lambda batch: share(fabric, batch)), expected)


@pytest.mark.parametrize("precision", ["32-true", "16-mixed"])
@on_ranks(["single", "cuda"])
def test_fused_adamw_can_be_clipped(fabric, precision):
    def train(fused):
        model = tiny_lm().to(fabric.device)
        model, optimizer = own.setup(model, torch.optim.AdamW(model.parameters(), eps=1e-2, fused=fused))
        for batch in token_batches(3):
            optimizer.zero_grad()
            own.backward(lm_loss(model, *share(fabric, batch)) / 100)
            own.clip_gradients(model, optimizer, max_norm=1e-3)
            optimizer.step()
        return weights(model)

    results = []
    for fused in (True, False):
        own = Fabric(accelerator=fabric.accelerator.name, devices=1, precision=precision)
        results.append(train(fused))
    assert_close(*results)
    assert not torch.equal(results[0]["embed.weight"], weights(tiny_lm())["embed.weight"])


def test_the_scale_changes_once_an_iteration():
    fabric = Fabric(accelerator="cpu", precision="16-mixed")
    models = [nn.Linear(1, 1, bias=False) for _ in range(3)]
    pairs = [fabric.setup(model, torch.optim.SGD(model.parameters(), lr=0)) for model in models]

    def iteration(factor):
        scaled = []
        for model, optimizer in pairs:
            optimizer.zero_grad()
            loss = model(torch.ones(1)).sum() * factor
            loss.register_hook(lambda scale: scaled.append(scale.item()))
            fabric.backward(loss)
            optimizer.step()
        return scaled

    assert iteration(2**-8) == [2**16] * 3
    iteration(2**20)
    assert all(optimizer.step_was_skipped for _, optimizer in pairs)
    assert iteration(2**-8) == [2**15] * 3


def test_16_true_steps_on_gradients_that_fp16_cannot_hold():
    fabric, model = Fabric(accelerator="cpu", precision="16-true"), nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)
    model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), lr=2**20))
    fabric.backward(model(torch.ones(1)).sum() * 2**-30)
    assert fabric.clip_gradients(model, optimizer, max_norm=1).item() == 2**-30
    optimizer.step()
    assert (model.weight.dtype, model.weight.item()) == (torch.float16, -(2**-10))


def _under_a_loss_scale():
    """A Fabric, a set-up model, and an LBFGS that is not set up."""
    fabric, model = Fabric(accelerator="cpu", precision="16-mixed"), nn.Linear(1, 1)
    optimizer = torch.optim.LBFGS(model.parameters())
    return fabric, fabric.setup(model), optimizer


def test_a_scaled_backward_needs_an_optimizer():
    fabric, model, _ = _under_a_loss_scale()
    with pytest.raises(UsageError, match="no optimizer has been set up"):
        fabric.backward(model(torch.ones(1)).sum())


def test_clipping_needs_an_optimizer_that_is_set_up():
    fabric, model, optimizer = _under_a_loss_scale()
    with pytest.raises(UsageError, match="fabric.setup"):
        fabric.clip_gradients(model, optimizer, max_norm=1)


def test_no_backward_sync_needs_the_model_that_set_up_returned():
    fabric, model, _ = _under_a_loss_scale()
    with pytest.raises(UsageError, match="fabric.setup"):
        fabric.no_backward_sync(model.module)


@pytest.mark.parametrize(
    "limits", [{}, {"max_norm": 1, "clip_val": 1}, {"max_norm": -1}], ids=["none", "both", "negative"]
)
def test_clipping_needs_one_valid_limit(limits):
    fabric, model, optimizer = _under_a_loss_scale()
    optimizer = fabric.setup_optimizers(optimizer)
    with pytest.raises(ConfigError, match="max_norm="):
        fabric.clip_gradients(model, optimizer, **limits)


@pytest.mark.parametrize("weight", [-1, float("nan"), "3", torch.ones(2)], ids=["negative", "nan", "string", "vector"])
def test_a_weight_that_is_no_count_is_refused(weight):
    fabric, model, optimizer = _under_a_loss_scale()
    optimizer = fabric.setup_optimizers(optimizer)
    with pytest.raises(ConfigError, match="weight="):
        fabric.backward(model(torch.ones(1)).sum(), weight=weight)


def test_lbfgs_is_refused_under_a_loss_scale():
    fabric, model, optimizer = _under_a_loss_scale()
    optimizer = fabric.setup_optimizers(optimizer)

    def closure():
        optimizer.zero_grad()
        loss = model(torch.ones(1)).square().sum() / 100
        fabric.backward(loss)
        return loss

    with pytest.raises(UsageError, match="LBFGS.*bf16-mixed"):
        optimizer.step(closure)


@on_ranks(["ddp2", "zero3"])
def test_gradients_set_by_hand_are_averaged(fabric):
    model = nn.Linear(1, 1, bias=False)
    model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), lr=1))
    before = model.weight.item()
    model.weight.grad = torch.full((1, 1), 2.0 * fabric.global_rank, device=fabric.device)
    optimizer.step()
    assert model.weight.item() == pytest.approx(before - (fabric.world_size - 1))


@on_ranks(["ddp2", "fsdp2"])
def test_ranks_with_different_models_are_named(fabric):
    with pytest.raises(MismatchError, match=r"rank 1 .*weight is torch.float32 of shape \[1, 3\]"):
        fabric.setup(nn.Linear(2 + fabric.global_rank, 1))


@on_ranks(["single", "ddp2"], precision="16-mixed")
def test_a_dropped_model_is_freed(fabric):
    model = nn.Linear(1, 1)
    model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters()))
    fabric.backward(model(torch.ones(1, device=fabric.device)).sum())
    optimizer.step()
    weight = weakref.ref(model.weight)
    del model, optimizer
    gc.collect()
    gc.collect()
    assert weight() is None


@on_ranks(["single", "cuda"], precision="bf16-true")
def test_contexts_and_to_device(fabric):
    for context in (fabric.init_tensor, fabric.init_module, lambda: fabric.init_module(empty_init=True)):
        with context():
            weight = nn.Linear(2, 2).weight
        assert (weight.dtype, weight.device) == (torch.bfloat16, fabric.device)
    with fabric.autocast():
        assert torch.zeros(1).dtype == torch.float32
    moved = fabric.to_device({"output": Output(torch.ones(1), {"name": "x"}), "model": nn.Linear(1, 1)})
    assert moved["output"].value.device == moved["model"].weight.device == fabric.device
    assert (moved["output"].extras, torch.zeros(1).dtype) == ({"name": "x"}, torch.float32)


@pytest.mark.parametrize(
    "options", [{"bucket_cap_mb": 1e-4}, {"static_graph": True}, {"gradient_as_bucket_view": True}]
)
def test_ddps_own_arguments(options):
    def train(fabric):
        model = tiny_lm()
        model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), lr=0.1))
        for batch in token_batches(3):
            optimizer.zero_grad()
            fabric.backward(lm_loss(model, *share(fabric, batch)))
            optimizer.step()
        return weights(model)

    for env in ({}, GLOO):
        assert_close(Job(partial(DDPStrategy, **options), 3, env=env).run(train)[2], Job().run(train)[0])


@pytest.mark.parametrize("change", ["new layer", "dtype"])
@on_ranks(["ddp2", "ddp3-flat", "zero2"])
def test_a_model_changed_after_set_up_stays_synchronised(fabric, change):
    torch.manual_seed(fabric.global_rank)
    model = fabric.setup(nn.Sequential(nn.Linear(2, 2)))
    if change == "new layer":
        model.append(nn.Linear(2, 2, device=fabric.device))
    else:
        model.double()
    optimizer = fabric.setup_optimizers(torch.optim.SGD(model.parameters(), lr=0.1))
    fabric.backward(model(torch.randn(3, 2, dtype=model[0].weight.dtype, device=fabric.device)).square().mean())
    optimizer.step()
    assert_same(weights(model), fabric.broadcast(weights(model)))


@pytest.mark.parametrize("precision", ["32-true", "16-true"])
@on_ranks(["single", "zero2"])
def test_the_callback_after_a_step_sees_its_result(fabric, precision):
    class Recorder:
        def on_after_optimizer_step(self):
            self.seen = weights(model)

    recorder, model = Recorder(), tiny_lm()
    own = Fabric(
        accelerator="cpu", strategy="zero" if fabric.world_size > 1 else "auto", precision=precision, callbacks=recorder
    )
    model, optimizer = own.setup(model, torch.optim.SGD(model.parameters(), lr=1))
    own.backward(lm_loss(model, *token_batches(1)[0]) / 100)
    optimizer.step()
    assert not optimizer.step_was_skipped
    assert_same(recorder.seen, weights(model))


def test_gradients_of_a_bare_backward_are_saved_until_they_are_stepped(tmp_path):
    def parts():
        fabric, model = Fabric(accelerator="cpu"), nn.Linear(1, 1)
        return fabric, dict(zip("mo", fabric.setup(model, torch.optim.SGD(model.parameters())), strict=True))

    def saved_gradient():
        fabric.save(tmp_path / "a", state)
        other, fresh = parts()
        other.load(tmp_path / "a", fresh)
        return fresh["m"].bias.grad

    fabric, state = parts()
    for _ in range(2):
        state["o"].zero_grad()
        state["m"](torch.ones(1)).sum().backward()
        assert saved_gradient() == 1
        state["o"].step()
        assert saved_gradient() is None
