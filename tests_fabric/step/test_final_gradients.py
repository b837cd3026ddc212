"""When a synchronising backward returns, `.grad` is that of one process, so torch's own tools work on it."""

import math

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader

from fabric import Fabric
from fabric.errors import UsageError
from fabric.strategies import DDPStrategy
from tests_fabric.helpers.costs import collectives
from tests_fabric.helpers.harness import (
    XLA,
    assert_close,
    assert_same,
    lm_loss,
    on_ranks,
    share,
    tiny_lm,
    token_batches,
    weights,
)
from tests_fabric.step.test_step_contract import gradients, mean_loss, ragged, reference, set_up, sgd


@pytest.mark.parametrize("precision", ["32-true", "16-mixed"])
@on_ranks(["single", "ddp2", "zero3", "fsdp3", "cuda", *XLA])
def test_torchs_clipping_gives_the_step_of_one_process(fabric, precision):
    """The first step has no weights. The others have, and synchronise at the last micro-batch or at each."""
    model, optimizer = set_up(fabric)
    batches, norms = token_batches(3, rows=24), []
    batches[1:] = [ragged(batch, step) for step, batch in enumerate(batches[1:])]
    for step, batch in enumerate(batches):
        model.zero_grad()
        for number, micro in enumerate(zip(*(tensor.chunk(2) for tensor in batch), strict=True)):
            with fabric.no_backward_sync(model, enabled=number == 0 and step < 2):
                loss, count = mean_loss(model, *share(fabric, micro))
                fabric.backward(loss / 8 if step else loss / 16, weight=count if step else None)
        for parameter in model.parameters():  # the loss was made small so that fp16 does not overflow
            parameter.grad = None if parameter.grad is None else parameter.grad * 8
        norm = nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        norms.append(norm.full_tensor() if hasattr(norm, "full_tensor") else norm)
        optimizer.step()
    assert_close((weights(model), torch.stack(norms)), reference(batches), 1e-5 if precision == "32-true" else 5e-3)


@on_ranks(["single", "ddp2"], precision="16-mixed")
def test_a_pass_through_one_model_leaves_the_final_gradients_of_another(fabric):
    (first, _), (second, _) = set_up(fabric), set_up(fabric)
    batch = share(fabric, token_batches(1)[0])
    fabric.backward(lm_loss(first, *batch) / 8, weight=3)
    before = gradients(first)
    fabric.backward(lm_loss(second, *batch) / 8, weight=500)
    assert_close(gradients(first), before, 1e-6)
    assert_close(gradients(second), before, 1e-6)


@on_ranks(["single", "ddp2"], precision="16-mixed")
def test_an_optimizer_that_is_not_set_up_skips_an_overflow_too(fabric):
    model = fabric.setup(nn.Linear(2, 1))
    optimizers = [torch.optim.SGD([model.weight], lr=1), fabric.setup_optimizers(torch.optim.SGD([model.bias], lr=1))]
    for first_factor in (math.inf, 1):
        before = weights(model)
        model.zero_grad()
        for factor in (first_factor, 1):
            fabric.backward(model(torch.ones(2, device=fabric.device)).sum() * factor / 8)
        for optimizer in optimizers:
            optimizer.step()
        assert_close(weights(model), {name: value - 0.25 * (first_factor == 1) for name, value in before.items()})


@pytest.mark.parametrize("clears", ["optimizer", "model"])
def test_the_scale_comes_down_in_a_loop_that_skips_overflows_itself(clears):
    fabric, model = Fabric(accelerator="cpu", precision="16-mixed"), nn.Linear(1, 1, bias=False)
    model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters()))
    norms = []
    for _ in range(4):
        (optimizer if clears == "optimizer" else model).zero_grad()
        fabric.backward(model(torch.ones(1)).sum() * 3)
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), 1.0).item())
    assert norms == [math.inf, math.inf, 3, 3]


@on_ranks(["single", "ddp2"], precision="16-true")
def test_an_edit_of_fp16_gradients_is_refused_until_they_are_unscaled(fabric):
    edits = [lambda p: nn.utils.clip_grad_norm_([p], 0.01), lambda p: p.grad.data.clamp_(max=0.01)]
    for edit in edits:
        model = nn.Linear(1, 1, bias=False)
        nn.init.zeros_(model.weight)
        model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), lr=1))
        fabric.backward(model(torch.ones(1, device=fabric.device)).sum() / 8)
        edit(model.weight)
        with pytest.raises(UsageError, match="fp16 is too narrow.*max_norm=0"):
            optimizer.step()
            fabric._engine.late_checks.check(wait=True)  # on a device the error comes later

        nn.init.zeros_(model.weight)
        optimizer.zero_grad()
        fabric.backward(model(torch.ones(1, device=fabric.device)).sum() / 8)
        fabric.clip_gradients(model, optimizer, max_norm=0)
        edit(model.weight)
        optimizer.step()
        assert model.weight.item() == pytest.approx(-0.01, rel=1e-2)


@on_ranks(["ddp2"], precision="16-mixed")
def test_gradients_that_were_saved_final_may_be_clipped_after_the_load(fabric, tmp_path):
    results = []
    for call in (fabric.save, fabric.load):
        model, optimizer = set_up(fabric)
        if not results:
            fabric.backward(lm_loss(model, *share(fabric, token_batches(1)[0])) / 8, weight=1 + fabric.global_rank)
        call(tmp_path / "a", {"model": model, "optimizer": optimizer})
        nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        optimizer.step()
        results.append(weights(model))
    assert_same(*results)


@on_ranks(["ddp2", "ddp3-gloo"])
def test_noise_on_the_gradients_is_added_once_and_keeps_the_replicas_equal(fabric):
    fabric.seed_everything(0)
    model = nn.Linear(100, 100, bias=False)
    nn.init.zeros_(model.weight)
    model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), lr=1))
    for inputs in fabric.setup_dataloader(DataLoader(torch.zeros(4 * fabric.world_size, 100))):
        optimizer.zero_grad()
        fabric.backward(model(inputs).sum())
        model.weight.grad.data.add_(torch.randn_like(model.weight))
        optimizer.step()
    assert fabric.diverged_parameters(model) == []
    assert model.weight.var().item() == pytest.approx(4, rel=0.05)


class ElementsOfLists(TorchDispatchMode):
    """Counts the elements that operations on lists of tensors read, which is how fabric goes over gradients."""

    count = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if "foreach" in operator.name():
            self.count += sum(tensor.numel() for tensor in args[0])
        return operator(*args, **(kwargs or {}))


@pytest.mark.parametrize(("precision", "weight"), [("32-true", 5), ("16-mixed", None)])
@on_ranks(["ddp2-gloo"])
def test_accumulating_goes_over_the_gradients_once_and_sends_them_once(fabric, precision, weight):
    strategy = DDPStrategy(gradient_as_bucket_view=True)  # or they are also copied out of DDP's buckets
    fabric = Fabric(accelerator=fabric.accelerator.name, strategy=strategy, precision=precision)
    model = tiny_lm(width=64)
    model, _ = fabric.setup(model, sgd(model))
    size = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
    batch = share(fabric, token_batches(1)[0])
    with ElementsOfLists() as elements:
        with collectives() as calls, fabric.no_backward_sync(model):
            for _ in range(7):
                fabric.backward(lm_loss(model, *batch) / 64, weight=weight)
        assert calls == []
        fabric.backward(lm_loss(model, *batch) / 64, weight=weight)
    assert size <= elements.count < 1.1 * size
