"""The contract of a step. Each scenario is written once, and compared with plain PyTorch in one process."""

import copy
import math

import pytest
import torch
from torch import nn

from fabric.errors import NonFiniteError, UsageError
from tests_fabric.helpers.harness import (
    HOROVOD,
    REPLICATED,
    STRATEGIES,
    XLA,
    XLA_FSDP,
    assert_close,
    assert_same,
    lm_loss,
    on_ranks,
    seeded,
    share,
    tiny_lm,
    token_batches,
    weights,
    whole,
)

FEW = ["single", "ddp2", "ddp3-flat", "zero3", "fsdp3", "tp2", "cuda", "cuda-gloo2", *XLA, *XLA_FSDP, *HOROVOD]


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def reference(batches, make=sgd, max_norm=0.5, order=2.0):
    model = tiny_lm()
    optimizer, norms = make(model), []
    for batch in batches:
        optimizer.zero_grad()
        lm_loss(model, *batch).backward()
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), max_norm, order))
        optimizer.step()
    return weights(model), torch.stack(norms)


def set_up(fabric, make=sgd):
    model = tiny_lm(seed=fabric.global_rank)  # set-up must replace these with rank 0's
    return fabric.setup(model, make(model))


def gradients(model):
    return {name: whole(p.grad) for name, p in model.named_parameters() if p.grad is not None}


def ragged(batch, step):
    """Leave each row from no token to all of them."""
    tokens, targets = batch
    keep = (torch.arange(len(targets)) * (step + 1) % 7)[:, None] > torch.arange(5)
    keep[:2] = False
    return tokens, torch.where(keep, targets, -100)


def mean_loss(model, tokens, targets):
    count = (targets != -100).sum()
    logits = model(tokens).flatten(0, 1)
    return nn.functional.cross_entropy(logits, targets.flatten(), reduction="sum") / count.clamp(min=1), count


@on_ranks(STRATEGIES)
def test_ranks_equal_one_process(fabric):
    """With tied weights, a frozen layer, accumulation, clipping, and the optimizer built before set-up."""
    model, optimizer = set_up(fabric)
    batches, norms = token_batches(4, rows=24), []
    for batch in batches:
        optimizer.zero_grad()
        for number, micro in enumerate(zip(*(tensor.chunk(2) for tensor in batch), strict=True)):
            with fabric.no_backward_sync(model, enabled=number == 0):
                fabric.backward(lm_loss(model, *share(fabric, micro)) / 2)
        norms.append(fabric.clip_gradients(model, optimizer, max_norm=0.5))
        optimizer.step()
    assert type(norms[0]) is torch.Tensor
    assert model.head.weight is model.embed.weight
    assert_close((weights(model), torch.stack(norms)), reference(batches))


@on_ranks(STRATEGIES)
def test_optimizer_built_after_set_up(fabric):
    def adam(model):
        groups = [[p for p in model.parameters() if (p.dim() == 2) == matrix] for matrix in (True, False)]
        return torch.optim.AdamW([{"params": groups[0]}, {"params": groups[1], "weight_decay": 0}], lr=1e-2, eps=1e-3)

    model = fabric.setup_module(tiny_lm(seed=fabric.global_rank))
    with torch.no_grad():  # an evaluation must not leave temporary parameters behind for the optimizer
        lm_loss(model, *share(fabric, token_batches(1)[0]))
    optimizer = fabric.setup_optimizers(adam(model))
    batches, norms = token_batches(3), []
    for batch in batches:
        optimizer.zero_grad(set_to_none=False)
        fabric.backward(lm_loss(model, *share(fabric, batch)))
        norms.append(fabric.clip_gradients(model, optimizer, max_norm=0.5, norm_type=math.inf))
        optimizer.step()
    assert_close((weights(model), torch.stack(norms)), reference(batches, adam, order=math.inf))


@on_ranks(STRATEGIES)
def test_weights_give_the_gradient_of_one_large_batch(fabric):
    """Token counts are very unequal, and some are 0. Each step syncs at other micro-batches."""
    model, optimizer = set_up(fabric)
    batches, norms = [ragged(batch, step) for step, batch in enumerate(token_batches(3, rows=36))], []
    for step, batch in enumerate(batches):
        optimizer.zero_grad()
        for number, micro in enumerate(zip(*(tensor.chunk(3) for tensor in batch), strict=True)):
            with fabric.no_backward_sync(model, enabled=number < 2 and number != step):
                loss, count = mean_loss(model, *share(fabric, micro))
                fabric.backward(loss, weight=count if step else int(count))
        norms.append(fabric.clip_gradients(model, optimizer, max_norm=0.5))
        optimizer.step()
    assert_close((weights(model), torch.stack(norms)), reference(batches))


@on_ranks([*FEW, "fsdp2-unsharded"])
def test_weights_start_again_however_gradients_are_cleared(fabric):
    model, optimizer = set_up(fabric)
    discarded, batch = token_batches(2)
    plain = tiny_lm()
    lm_loss(plain, *batch).backward()
    trained = [p for p in model.parameters() if p.requires_grad]
    ways = [
        optimizer.zero_grad,
        lambda: optimizer.zero_grad(set_to_none=False),
        model.zero_grad,
        lambda: model.zero_grad(set_to_none=False),
        lambda: [setattr(p, "grad", None) for p in trained],
    ]
    for clear in ways:
        with fabric.no_backward_sync(model):
            fabric.backward(lm_loss(model, *share(fabric, discarded)), weight=1000 + fabric.strategy.data_rank)
        clear()
        fabric.backward(lm_loss(model, *share(fabric, batch)), weight=3)
        fabric.clip_gradients(model, optimizer, max_norm=0)
        assert_close(gradients(model), gradients(plain))


@pytest.mark.parametrize("zero", [lambda grad: grad.zero_(), lambda grad: grad.data.zero_()])
@on_ranks(["single", "ddp3-flat", "cuda"])
def test_weighted_gradients_may_be_zeroed_by_hand_after_a_step_but_not_before(fabric, zero):
    model, optimizer = set_up(fabric)
    batches = token_batches(2)

    def backward(batch, weight):
        for parameter in model.parameters():
            if parameter.grad is not None:
                zero(parameter.grad)
        fabric.backward(lm_loss(model, *share(fabric, batch)), weight=weight)

    for batch, weight in zip(batches, (1000, 3), strict=True):
        backward(batch, weight)
        optimizer.step()
    assert_close(weights(model), reference(batches, max_norm=1e9)[0])
    backward(batches[0], 5)
    with pytest.raises(UsageError, match="zeroed by hand before any step.*zero_grad"):
        backward(batches[0], 5)
        fabric._engine.late_checks.check(wait=True)  # on a device the error comes later


@on_ranks(FEW)
def test_a_zero_gradient_still_counts_its_weight(fabric):
    model, optimizer = set_up(fabric)
    (batch,) = token_batches(1)
    plain = tiny_lm()
    (lm_loss(plain, *batch) / 4).backward()
    fabric.backward(lm_loss(model, *share(fabric, batch)) * 0, weight=3)
    fabric.backward(lm_loss(model, *share(fabric, batch)), weight=1)
    fabric.clip_gradients(model, optimizer, max_norm=0)
    assert_close(gradients(model), gradients(plain))


@pytest.mark.parametrize("order", [(None, 2), (2, None)])
@on_ranks(["single", "ddp2", "fsdp3"])
def test_mixing_weighted_and_unweighted_is_an_error(fabric, order):
    model, optimizer = set_up(fabric)
    batch = share(fabric, token_batches(1)[0])
    for weight in order:  # from one step to the next it is fine
        optimizer.zero_grad(set_to_none=False)
        fabric.backward(lm_loss(model, *batch), weight=weight)
        optimizer.step()
    optimizer.zero_grad()
    fabric.backward(lm_loss(model, *batch), weight=order[0])
    with pytest.raises(UsageError, match="with and without `weight`"):
        fabric.backward(lm_loss(model, *batch), weight=order[1])


@on_ranks(REPLICATED)
def test_a_step_reduces_what_backward_did_not(fabric):
    model, optimizer = set_up(fabric)
    batches = token_batches(2)
    for batch in batches:
        optimizer.zero_grad()
        with fabric.no_backward_sync(model):
            fabric.backward(lm_loss(model, *share(fabric, batch)))
        optimizer.step()
    assert_close(weights(model), reference(batches, max_norm=1e9)[0])


@on_ranks(STRATEGIES)
def test_bare_backward_is_right_where_it_is_allowed(fabric):
    model, optimizer = set_up(fabric)
    batches = token_batches(2)
    for batch in batches:
        optimizer.zero_grad()
        lm_loss(model, *share(fabric, batch)).backward()
        fabric.clip_gradients(model, optimizer, max_norm=0.5)
        optimizer.step()
    assert_close(weights(model), reference(batches)[0])


@on_ranks(FEW)
def test_clipping_by_value_and_by_zero(fabric):
    model, optimizer = set_up(fabric)
    (batch,) = token_batches(1)
    plain = tiny_lm()
    lm_loss(plain, *batch).backward()
    fabric.backward(lm_loss(model, *share(fabric, batch)))
    for limit in ({"max_norm": 0}, {"clip_val": 0}):
        norm = fabric.clip_gradients(model, optimizer, norm_type=1, **limit)
        assert_close(norm, nn.utils.clip_grad_norm_(plain.parameters(), 1e9, 1))
        assert_close(gradients(model), gradients(plain))
    fabric.clip_gradients(model, optimizer, clip_val=0.01)
    nn.utils.clip_grad_value_(plain.parameters(), 0.01)
    assert_close(gradients(model), gradients(plain))


@on_ranks(FEW)
def test_a_non_finite_norm_raises_on_every_rank(fabric):
    model, optimizer = set_up(fabric)
    poison = math.nan if fabric.strategy.data_rank == 0 else 1
    fabric.backward(lm_loss(model, *share(fabric, token_batches(1)[0])) * poison)
    assert fabric.clip_gradients(model, optimizer, max_norm=0, error_if_nonfinite=False).isnan()
    with pytest.raises(NonFiniteError, match="nan"):
        fabric.clip_gradients(model, optimizer, max_norm=1, error_if_nonfinite=True)
    with pytest.raises(NonFiniteError, match="nan"):
        for _ in range(1 if fabric.device.type == "cpu" else 4):
            norm = fabric.clip_gradients(model, optimizer, max_norm=1)
            optimizer.step()
            norm.item()


@pytest.mark.parametrize("precision", ["64-true", "bf16-mixed", "16-mixed", "bf16-true", "16-true"])
@on_ranks(FEW)
def test_every_precision_trains(fabric, precision):
    """Gradients are unscaled once, and before clipping, or the norms would be far off."""
    model, optimizer = set_up(fabric)
    dtype = {"64": torch.float64, "16": torch.float16, "bf16": torch.bfloat16}[precision.split("-")[0]]
    seen = []
    model.frozen.register_forward_hook(lambda _, inputs, output: seen.append(output.dtype))
    batches, norms = token_batches(3), []
    for batch in batches:
        for _ in range(12):  # the loss scale may have to come down first
            optimizer.zero_grad()
            loss = lm_loss(model, *share(fabric, batch))
            fabric.backward(loss)
            fabric.clip_gradients(model, optimizer, max_norm=0)
            norm = fabric.clip_gradients(model, optimizer, max_norm=0.5)
            optimizer.step()
            if not optimizer.step_was_skipped:
                break
        norms.append(norm.float())
    assert (set(seen), loss.dtype) == ({dtype}, torch.promote_types(dtype, torch.float32))
    assert model.embed.weight.dtype == (torch.float32 if "mixed" in precision else dtype)
    found = {name: tensor.float() for name, tensor in weights(model).items()}, torch.stack(norms)
    assert_close(found, reference(batches), {torch.float64: 1e-5, torch.float16: 5e-3, torch.bfloat16: 5e-2}[dtype])
    if precision == "16-true":
        assert {state["momentum_buffer"].dtype for state in optimizer.state.values()} == {torch.float32}


@pytest.mark.parametrize("precision", ["16-mixed", "16-true"])
@on_ranks([*FEW, "slowmo2"])
def test_an_overflow_on_one_rank_skips_the_step_on_all(fabric, precision):
    model, optimizer = set_up(fabric)
    batch, before = share(fabric, token_batches(1)[0]), weights(model)
    last = fabric.strategy.data_rank == fabric.strategy.data_world_size - 1
    fabric.backward(lm_loss(model, *batch) * (1e9 if last else 1e-3))
    optimizer.step()
    assert optimizer.step_was_skipped
    assert_same(weights(model), before)
    optimizer.zero_grad()
    fabric.backward(lm_loss(model, *batch) * 1e-2)
    optimizer.step()
    assert not optimizer.step_was_skipped
    assert not torch.equal(weights(model)["embed.weight"], before["embed.weight"])


@pytest.mark.parametrize("precision", ["16-mixed", "16-true"])
@on_ranks(FEW)
def test_a_large_weight_never_overflows(fabric, precision):
    model, optimizer = set_up(fabric)
    batches = token_batches(2)
    plain = tiny_lm()
    (lm_loss(plain, *batches[1]) * 0.01).backward()
    for batch, weight in zip(batches, (1, 10**9), strict=True):
        with fabric.no_backward_sync(model, enabled=weight == 1):
            fabric.backward(lm_loss(model, *share(fabric, batch)) * 0.01, weight=weight)
    optimizer.step()
    assert not optimizer.step_was_skipped
    assert_close({name: grad.float() for name, grad in gradients(model).items()}, gradients(plain), 1e-4)


@on_ranks(["single", "ddp2", "fsdp3", "cuda"], precision="16-mixed")
def test_bare_backward_under_a_loss_scale_is_an_error(fabric):
    model, _ = set_up(fabric)
    with pytest.raises(UsageError, match=r"fabric\.backward"):
        lm_loss(model, *share(fabric, token_batches(1)[0])).backward()


def _gan():
    with seeded(0):
        models = [nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, size)) for size in (3, 1)]
    return *models, *(torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5) for model in models)


def _train_gan(generator, critic, g_optimizer, c_optimizer, backward, cut):
    softplus = nn.functional.softplus
    for data in torch.randn(3, 2, 12, 3, generator=torch.Generator().manual_seed(0)):
        real, noise = cut(data)
        g_optimizer.zero_grad()
        c_optimizer.zero_grad()
        fake = generator(noise)
        backward((softplus(-critic(real)) + softplus(critic(fake.detach()))).mean())
        c_optimizer.step()
        backward(softplus(-critic(fake)).mean())
        g_optimizer.step()
    return weights(generator), weights(critic)


@pytest.mark.parametrize(("precision", "weight"), [("32-true", None), ("32-true", 5), ("16-mixed", None)])
@on_ranks(["single", "ddp2", "ddp3-flat", "zero3", "fsdp3", "cuda-gloo2", *XLA, *XLA_FSDP, *HOROVOD])
def test_a_gan_with_two_optimizers(fabric, precision, weight):
    generator, critic, g_optimizer, c_optimizer = _gan()
    generator, g_optimizer = fabric.setup(generator, g_optimizer)
    critic, c_optimizer = fabric.setup(critic, c_optimizer)
    parts = generator, critic, g_optimizer, c_optimizer
    found = _train_gan(*parts, lambda loss: fabric.backward(loss / 2, weight=weight), lambda data: share(fabric, data))
    expected = _train_gan(*_gan(), lambda loss: (loss / 2).backward(), tuple)
    assert_close(found, expected, 1e-5 if precision == "32-true" else 2e-3)


@pytest.mark.parametrize("weighted", [False, True])
@on_ranks(["single", "ddp2", "ddp3-flat", "cuda-gloo2", *HOROVOD], precision="64-true")
def test_lbfgs_sees_one_loss_on_all_ranks(fabric, weighted):
    def train(model, optimizer, backward, batch):
        calls = []

        def closure():
            optimizer.zero_grad()
            loss, count = mean_loss(model, *batch)
            backward(loss, count)
            calls.append(None)
            return loss

        return [float(optimizer.step(closure).detach()) for _ in range(2)], len(calls), weights(model)

    def lbfgs(model):
        return torch.optim.LBFGS(
            [p for p in model.parameters() if p.requires_grad], max_iter=3, line_search_fn="strong_wolfe"
        )

    (batch,) = token_batches(1)
    batch, plain = ragged(batch, 0) if weighted else batch, tiny_lm().double()
    expected = train(plain, lbfgs(plain), lambda loss, _: loss.backward(), batch)
    found = train(
        *set_up(fabric, lbfgs),
        lambda loss, n: fabric.backward(loss, weight=n if weighted else None),
        share(fabric, batch),
    )
    assert found[1] == expected[1]
    assert_close(found, expected, 1e-4)


@on_ranks([*REPLICATED, "fsdp3", "tp2x2"])
def test_a_parameter_outside_the_model_is_trained_like_the_rest(fabric):
    def train(model, temperature, optimizer, backward, cut):
        for tokens, targets in map(cut, token_batches(3)):
            optimizer.zero_grad()
            backward(nn.functional.cross_entropy(model(tokens).flatten(0, 1) * temperature, targets.flatten()))
            optimizer.step()
        return weights(model), whole(temperature)

    def parts(device, start):
        model, temperature = tiny_lm(), nn.Parameter(torch.tensor(start, device=device))
        return model, temperature, torch.optim.SGD([*model.parameters(), temperature], lr=0.05)

    model, temperature, optimizer = parts(fabric.device, 1.0 + fabric.global_rank)
    model, optimizer = fabric.setup(model, optimizer)
    found = train(model, temperature, optimizer, fabric.backward, lambda batch: share(fabric, batch))
    assert_close(found, train(*parts("cpu", 1.0), torch.Tensor.backward, tuple))


class Methods(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 2)

    def forward(self, x):
        return self.layer(x)

    def training_step(self, x):
        return self.layer(x).square().mean()

    def objective(self, x):
        return self.layer(x).square().mean()

    def generate(self, x):
        return self.layer(x).dtype, self.layer(x).argmax(1)


@on_ranks(FEW)
def test_methods_that_train(fabric):
    with seeded(0):
        plain, data = Methods(), torch.randn(12, 4)
    model = copy.deepcopy(plain)
    model, optimizer = fabric.setup(model, sgd(model))
    plain.objective(data).backward()
    (own,) = share(fabric, [data])
    for name in ("training_step", "objective"):
        if name == "objective":
            model.mark_forward_method(model.objective)
        optimizer.zero_grad()
        fabric.backward(getattr(model, name)(own))
        fabric.clip_gradients(model, optimizer, max_norm=0)
        assert_close(gradients(model), gradients(plain))


@on_ranks(["ddp2", "ddp3-flat", "zero3", "fsdp3", "cuda-gloo2", *XLA[1:], *HOROVOD])
def test_an_unmarked_method_that_trains_is_an_error(fabric):
    model = fabric.setup(Methods())
    with pytest.raises(UsageError, match=r"mark_forward_method\('objective'\)"):
        fabric.backward(model.objective(torch.ones(1, 4, device=fabric.device)))


@on_ranks(FEW, precision="bf16-mixed")
def test_generate_works_unmarked_in_the_chosen_precision(fabric):
    model = fabric.setup(Methods())
    dtype, choices = model.generate(torch.ones(3, 4, device=fabric.device))
    assert (dtype, choices.shape) == (torch.bfloat16, (3,))


@on_ranks(["ddp2", "ddp3-gloo", "ddp3-flat", "zero3", "cuda-gloo2", *XLA[1:], *HOROVOD])
def test_batch_norm_is_equal_after_backward_and_one_rank_may_evaluate_alone(fabric):
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))
    model, optimizer = fabric.setup(model, sgd(model))
    for step in range(2):
        data = torch.arange(12.0, device=fabric.device).view(4, 3) * (fabric.global_rank + step + 1)
        fabric.backward(model.train()(data).square().mean())
        optimizer.step()
        if fabric.is_global_zero:
            with torch.no_grad():
                model.eval()(data)
        means = fabric.all_gather(model[1].running_mean)
        assert means.any() and (means == means[0]).all()


@on_ranks(["ddp3", "ddp3-flat", "ddp2-find-unused", "cuda-gloo2", *XLA[1:], *HOROVOD])
def test_parameters_that_some_ranks_do_not_use(fabric):
    class Heads(nn.ModuleList):
        def forward(self, x, head):
            return self[head](x)

    model = Heads(nn.Linear(1, 1, bias=False) for _ in range(4))
    model, _ = fabric.setup(model, sgd(model))
    fabric.backward(model(torch.tensor([6.0], device=fabric.device), fabric.global_rank).sum())
    found = [None if head.weight.grad is None else head.weight.grad.item() for head in model]
    assert found == [6 / fabric.world_size] * fabric.world_size + [None] * (4 - fabric.world_size)


@on_ranks(["single", "ddp2", "ddp3-flat", "zero3", "fsdp3", *XLA, *HOROVOD])
def test_a_layer_unfrozen_after_set_up_is_synchronised(fabric):
    (batch,), plain = token_batches(1), tiny_lm().requires_grad_(True)
    model, optimizer = set_up(fabric)
    model.requires_grad_(True)
    lm_loss(plain, *batch).backward()
    fabric.backward(lm_loss(model, *share(fabric, batch)))
    fabric.clip_gradients(model, optimizer, max_norm=0)
    assert_close(gradients(model), gradients(plain))


@pytest.mark.cpu_only("NCCL and the simulator lack sparse tensors")
@on_ranks(["single", "ddp2", "ddp2-gloo", "ddp3-flat", "zero3", *HOROVOD])
def test_sparse_gradients(fabric):
    def train(model, optimizer, backward, cut):
        for tokens, _ in map(cut, token_batches(2)):
            optimizer.zero_grad()
            backward(model(tokens).square().mean())
            optimizer.step()
        return weights(model)

    def parts():
        torch.manual_seed(0)
        model = nn.Embedding(11, 3, sparse=True)
        return model, torch.optim.SparseAdam(model.parameters(), lr=0.1)

    found = train(*fabric.setup(*parts()), fabric.backward, lambda batch: share(fabric, batch))
    assert_close(found, train(*parts(), torch.Tensor.backward, tuple))


@pytest.mark.parametrize("bare", [False, True])
@on_ranks(["ddp2", "ddp3-flat"])
def test_reentrant_activation_checkpointing(fabric, bare):
    (batch,), plain, model = token_batches(1), tiny_lm(), tiny_lm()
    for block in model.blocks:
        block.forward = lambda x, inner=block.forward: torch.utils.checkpoint.checkpoint(inner, x, use_reentrant=True)
    model, _ = fabric.setup(model, sgd(model))
    lm_loss(plain, *batch).backward()
    (torch.Tensor.backward if bare else fabric.backward)(lm_loss(model, *share(fabric, batch)))
    assert_close(gradients(model), gradients(plain))
