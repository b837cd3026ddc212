"""Loops that keep, add to, hook or clip gradients themselves, or do so in an optimizer's hooks and methods."""

import contextlib
import gc

import pytest
import torch
from torch import nn

from fabric import Fabric
from fabric.errors import UsageError
from fabric.strategies import DDPStrategy
from tests_fabric.helpers.cases import cases
from tests_fabric.helpers.comparing import assert_as_plain, batches, fit, mlp, mse, set_up, sgd
from tests_fabric.helpers.harness import assert_same, jobs, on_ranks, seeded, weights


def kept_across_a_pass(fabric):
    model, optimizer = set_up(fabric, mlp())
    holders = [lambda grad: grad, torch.Tensor.detach, lambda grad: grad.view(-1)]
    for hold, (inputs, targets) in zip(holders, batches(fabric), strict=True):
        optimizer.zero_grad()
        fabric.backward(mse(model(inputs), targets))
        first = [hold(parameter.grad) for parameter in model.parameters()]
        optimizer.zero_grad()
        fabric.backward(mse(model(inputs), -targets))
        for parameter in model.parameters():
            parameter.grad.mul_(0.5).add_(first.pop(0).view_as(parameter))
        optimizer.step()
    return model


def named_as_inputs(fabric):
    model, optimizer = set_up(fabric, mlp())
    parameters = list(model.parameters())
    for inputs, targets in batches(fabric):
        optimizer.zero_grad()
        fabric.backward(mse(model(inputs), targets), inputs=parameters)
        optimizer.step()
    return model


def masked_by_hooks(fabric):
    model = mlp()
    model[0].weight.register_hook(lambda grad: grad * torch.arange(4, device=grad.device))
    model, optimizer = set_up(fabric, model)
    fit(fabric, model, optimizer)
    model[2].bias.register_hook(torch.zeros_like)
    return fit(fabric, model, optimizer)


def step_hooks(fabric):
    model, optimizer = set_up(fabric, mlp())
    average = fabric.setup_module(mlp())

    def clip(*_):
        nn.utils.clip_grad_norm_(model.parameters(), 0.01)

    @torch.no_grad()
    def update_average(*_):
        for slow, fast in zip(average.parameters(), model.parameters(), strict=True):
            slow.lerp_(fast, 0.5)

    optimizer.register_step_pre_hook(clip)
    optimizer.register_step_post_hook(update_average)
    return [fit(fabric, model, optimizer), average]


class Averaging(torch.optim.SGD):
    @torch.no_grad()
    def step(self):
        super().step()
        for parameter in self.param_groups[0]["params"]:
            if parameter.grad is not None:
                self.state[parameter].setdefault("average", parameter.clone()).lerp_(parameter, 0.3)

    @torch.no_grad()
    def _move(self, share):
        for parameter, state in self.state.items():
            parameter.lerp_(state["average"], share)

    @contextlib.contextmanager
    def averaged(self):
        self._move(0.5)
        yield
        self._move(-1.0)


def private_methods_and_contexts(fabric):
    model, optimizer = set_up(fabric, mlp(), lambda parameters: Averaging(parameters, lr=0.5))
    fit(fabric, model, optimizer)
    optimizer._move(0.25)
    with optimizer.averaged():
        fit(fabric, model, optimizer)
    return model


class Outer(torch.optim.Optimizer):
    def __init__(self, inner):
        super().__init__(inner.param_groups, {})
        self.inner = inner

    def step(self):
        self.inner.step()


def inner_and_outer_set_up(fabric):
    model, optimizer = set_up(fabric, mlp())
    return fit(fabric, model, fabric.setup_optimizers(Outer(optimizer)))


class ActorCritic(nn.Module):
    def __init__(self):
        super().__init__()
        with seeded(0):
            self.actor, self.critic = nn.Linear(4, 1), nn.Linear(4, 1)

    def forward(self, x):
        return self.actor(x), self.critic(x)


def a_pass_for_each_output(fabric):
    model, optimizer = set_up(fabric, ActorCritic())
    for inputs, targets in batches(fabric):
        optimizer.zero_grad()
        for output in model(inputs):
            fabric.backward(mse(output, targets))
        optimizer.step()
    return model


def with_autograd_grad(fabric):
    model, optimizer = set_up(fabric, mlp())
    for number, (inputs, targets) in enumerate(batches(fabric, 4)):
        parameters, outputs = list(model.parameters()), model(inputs)
        local = torch.autograd.grad(mse(outputs, -targets), parameters, retain_graph=True)
        optimizer.zero_grad()
        fabric.backward(mse(outputs, targets))
        for parameter, gradient in zip(parameters, local, strict=True):
            parameter.grad = gradient if number % 2 else parameter.grad.add_(gradient)
        optimizer.step()
    return model


def torch_clips_a_temperature(fabric):
    model, outside = fabric.setup_module(mlp()), nn.ParameterList([torch.ones((), device=fabric.device)])
    parameters = [*model.parameters(), *outside]
    optimizer = fabric.setup_optimizers(sgd(parameters))
    for inputs, targets in batches(fabric):
        optimizer.zero_grad()
        fabric.backward(mse(model(inputs) * outside[0], targets))
        nn.utils.clip_grad_norm_(parameters, 0.01)
        optimizer.step()
    return [model, outside]


def a_temperature_with_an_optimizer_of_its_own(fabric):
    """Only the rows with a positive first input use it, so some ranks give it no gradient."""
    (model, optimizer), outside = set_up(fabric, mlp()), nn.ParameterList([torch.ones((), device=fabric.device)])
    own = fabric.setup_optimizers(sgd(outside))
    for inputs, targets in batches(fabric):
        optimizer.zero_grad(), own.zero_grad()
        outputs, uses_it = model(inputs), inputs[:, :1] > 1
        fabric.backward(mse(torch.where(uses_it, outputs * outside[0], outputs) if uses_it.any() else outputs, targets))
        nn.utils.clip_grad_norm_([*model.parameters(), *outside], 0.01)
        optimizer.step(), own.step()
    return [model, outside]


def replaced_after_a_forward_without_backward(fabric):
    model, optimizer = set_up(fabric, mlp())
    model(next(batches(fabric))[0])
    with seeded(1):
        model[4] = nn.Linear(5, 1).to(fabric.device)
    del model[3]
    return fit(fabric, model, optimizer)


EVERYWHERE = [named_as_inputs, masked_by_hooks, step_hooks, private_methods_and_contexts, inner_and_outer_set_up]
REPLICATED_ONLY = [
    kept_across_a_pass,
    a_pass_for_each_output,
    with_autograd_grad,
    torch_clips_a_temperature,
    a_temperature_with_an_optimizer_of_its_own,
    replaced_after_a_forward_without_backward,
]


@cases(EVERYWHERE + REPLICATED_ONLY)
@jobs(["ddp2", "ddp3-gloo", "zero3"])
def test_loops_match_plain_pytorch(job, case):
    case.run(job, assert_as_plain)


@cases(EVERYWHERE)
@jobs(["fsdp3"])
def test_loops_on_a_sharded_model_match_plain_pytorch(job, case):
    case.run(job, assert_as_plain)


@pytest.mark.parametrize("bare", [False, True])
@on_ranks(["ddp2", "ddp3-gloo", "ddp2-find-unused"])
def test_one_rank_may_run_a_forward_with_gradients_between_accumulated_steps(fabric, bare):
    def loop(own):
        model, optimizer = set_up(own, mlp())
        for number, (inputs, targets) in enumerate(batches(own, 6)):
            if number % 2 == 0 and fabric.is_global_zero:
                model(inputs)  # as when it logs a sample
            with own.no_backward_sync(model, enabled=number % 2 == 0):
                (torch.Tensor.backward if bare else own.backward)(mse(model(inputs), targets))
            if number % 2:
                optimizer.step()
                optimizer.zero_grad()
        return model

    assert_as_plain(fabric, loop)


@on_ranks(["ddp2-find-unused"])
def test_searching_for_unused_parameters_leaves_the_graphs_of_other_outputs(fabric):
    assert_as_plain(fabric, a_pass_for_each_output)


@cases([*EVERYWHERE, a_pass_for_each_output])
@jobs(["zero2"])
def test_loops_under_a_loss_scale_match_plain_pytorch(job, case):
    case.run(job, assert_as_plain, precision="16-mixed")


@pytest.mark.parametrize("loop", [step_hooks, private_methods_and_contexts])
@on_ranks(["single"], precision="16-true")
def test_hooks_and_methods_see_fp16_parameters_as_they_are(fabric, loop):
    assert_as_plain(fabric, loop)


def clipping_before_gradients_are_final(fabric):
    model, optimizer = set_up(fabric, mlp(), torch.optim.Adam)
    ((inputs, targets),) = batches(fabric, 1)
    with fabric.no_backward_sync(model):
        fabric.backward(mse(model(inputs), targets))
    nn.utils.clip_grad_norm_(model.parameters(), 0.01)
    with pytest.raises(UsageError, match="before they were final.*max_norm=0"):
        optimizer.step()
    fit(fabric, model, optimizer)


def optimizer_that_is_not_set_up(fabric):
    model = fabric.setup_module(mlp())
    with fabric.no_backward_sync(model), pytest.raises(UsageError, match="not set up has stepped.*setup_optimizers"):
        fit(fabric, model, sgd(model.parameters()))


@cases([clipping_before_gradients_are_final, optimizer_that_is_not_set_up])
@jobs(["zero2"])
def test_what_would_be_wrong_is_refused(job, case):
    case.run(job)


@on_ranks(["ddp2"])
def test_gradients_stay_in_the_buckets_if_that_is_asked_for(fabric):
    fabric = Fabric(accelerator=fabric.accelerator.name, strategy=DDPStrategy(gradient_as_bucket_view=True))
    model, optimizer = set_up(fabric, mlp())
    addresses = []
    optimizer.register_step_pre_hook(lambda *_: addresses.append([p.grad.data_ptr() for p in model.parameters()]))
    fit(fabric, model, optimizer)
    assert addresses[0] == addresses[1] == addresses[2]


@on_ranks(["cuda-nccl1"])
def test_between_passes_ddp_holds_the_gradients_once(fabric):
    model = fabric.setup(nn.Linear(512, 512, bias=False))
    for _ in range(2):
        model.zero_grad()
        fabric.backward(model(torch.ones(512, device=fabric.device)).sum())
        assert (model.weight.grad == 1).all()
    with_all = torch.accelerator.memory_allocated()
    size = model.weight.nbytes
    del model
    gc.collect()
    assert with_all - torch.accelerator.memory_allocated() < 2.1 * size  # the weight and its gradient


def test_an_argument_that_occurs_twice_or_is_returned_stays_one_object():
    class Fills(nn.Linear):
        def forward(self, batch, same_batch, query, key):
            assert batch is same_batch and query is key
            batch["out"] = super().forward(batch.pop("x"))
            return batch, query

    model, x = Fabric(accelerator="cpu", precision="bf16-true").setup(Fills(1, 1)), torch.ones(1)
    batch = {"x": x}
    returned, _ = model(batch, batch, x, key=x)
    assert returned is batch and list(batch) == ["out"] and batch["out"].dtype == torch.float32


@on_ranks(["single", "ddp2", "fsdp2"], precision="16-true")
def test_fp16_gradients_that_are_zeroed_through_data_after_clipping_stay_zero(fabric):
    layer = nn.Linear(4, 2)
    model, optimizer = fabric.setup(layer, torch.optim.SGD(layer.parameters(), lr=1.0))
    before = weights(model)
    for next_pass in (False, True):
        fabric.backward(model(torch.ones(1, 4, device=fabric.device)).sum() / 64)
        assert 0 < fabric.clip_gradients(model, optimizer, max_norm=1.0) < 1
        for parameter in model.parameters():
            parameter.grad.data.zero_()
        if next_pass:
            fabric.backward(model(torch.ones(1, 4, device=fabric.device)).sum() * 0)
        optimizer.step()
        assert_same(weights(model), before)
