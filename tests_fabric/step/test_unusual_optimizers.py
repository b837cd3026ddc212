"""Optimizers that are not textbook, and gradients that several of them share, against plain PyTorch."""

import warnings

import pytest
import torch
from torch import nn

from fabric import Fabric
from fabric.errors import UsageError
from tests_fabric.helpers.comparing import Plain, assert_as_plain, batches, fit, mlp, mse, set_up, sgd
from tests_fabric.helpers.harness import on_ranks, weights

ALL = ["single", "ddp2", "zero3", "fsdp3"]


class SAM(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.5})
        self.inner = torch.optim.SGD(self.param_groups, momentum=0.5)

    @torch.no_grad()
    def first_step(self):
        parameters = [p for p in self.param_groups[0]["params"] if p.grad is not None]
        norm = torch.stack([p.grad.norm() for p in parameters]).norm()
        self.moves = {p: 0.1 * p.grad / norm for p in parameters}
        for parameter, move in self.moves.items():
            parameter.add_(move)
        self.zero_grad()

    @torch.no_grad()
    def second_step(self):
        for parameter, move in self.moves.items():
            parameter.sub_(move)
        self.inner.step()

    def step(self, closure):
        self.first_step()
        closure()
        self.second_step()


def _train_sam(fabric, with_closure):
    model, optimizer = set_up(fabric, mlp(), SAM)
    options = {} if isinstance(fabric, Plain) else {"weight": 3}
    for inputs, targets in batches(fabric):

        def closure(inputs=inputs, targets=targets):
            with fabric.no_backward_sync(model):  # so that the optimizer's first read needs a reduction
                fabric.backward(mse(model(inputs), targets), **options)

        optimizer.zero_grad()
        closure()
        if with_closure:
            optimizer.step(closure)
        else:
            optimizer.first_step(), closure(), optimizer.second_step()
    return model


@on_ranks(ALL)
def test_sam_decides_when_its_closure_runs(fabric):
    for with_closure in (True, False):
        assert_as_plain(fabric, lambda fabric, with_closure=with_closure: _train_sam(fabric, with_closure))


@pytest.mark.parametrize("with_closure", [True, False])
@on_ranks(["single"], precision="16-mixed")
def test_sam_is_refused_under_a_loss_scale(fabric, with_closure):
    with pytest.raises(UsageError, match="SAM.*bf16-mixed"):
        _train_sam(fabric, with_closure)


@pytest.mark.parametrize("precision", ["16-mixed", "16-true"])
@on_ranks(["single", "zero2"])
def test_an_overflow_in_a_closure_skips_the_step(fabric, precision):
    model, optimizer = set_up(fabric, mlp(), torch.optim.AdamW)
    ((inputs, targets),) = batches(fabric, 1)
    for factor, skipped in ((1e9, True), (1, False)):

        def closure(factor=factor):
            optimizer.zero_grad()
            fabric.backward(loss := mse(model(inputs), targets) * factor)
            return loss

        before = weights(model)
        assert optimizer.step(closure) > 0 and optimizer.step_was_skipped == skipped
        assert torch.equal(weights(model)["0.weight"], before["0.weight"]) == skipped
    assert fabric.diverged_parameters(model) == []


class ScheduleFree(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.5})

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            if parameter.grad is not None:
                parameter.lerp_(self.state[parameter].setdefault("z", parameter.clone()).sub_(parameter.grad), 0.4)

    def eval(self):
        for parameter, state in self.state.items():
            parameter.data.lerp_(state["z"], -1.0)


@on_ranks(["zero3"])
def test_zero_follows_weights_that_move_outside_step(fabric):
    fabric.strategy.per_parameter = True

    def loop(own):
        model, optimizer = set_up(own, mlp(), ScheduleFree)
        fit(own, model, optimizer)
        optimizer.eval()
        return model

    assert_as_plain(fabric, loop)


class Stacked(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__([p for p in parameters if p.shape == (5,)], {"lr": 0.5})

    @torch.no_grad()
    def step(self):
        parameters = self.param_groups[0]["params"]
        stacked = torch.stack([parameter.grad for parameter in parameters])
        momentum = self.state[parameters[0]].setdefault("momentum", torch.zeros_like(stacked)).lerp_(stacked, 0.5)
        torch._foreach_sub_(parameters, list(momentum.unbind()))


class GlobalNorm(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})

    @torch.no_grad()
    def step(self):
        parameters = [p for p in self.param_groups[0]["params"] if p.grad is not None]
        norm = sum(parameter.grad.square().sum().item() for parameter in parameters) ** 0.5
        for parameter in parameters:
            parameter.sub_(parameter.grad, alpha=0.1 / norm)


@on_ranks(["zero3"])
def test_zero_stays_right_if_parameters_are_coupled(fabric, tmp_path):
    def loop(own, kind):
        model, optimizer = set_up(own, mlp(), kind)
        fit(own, model, optimizer)
        if own is fabric:
            fabric.save(tmp_path / "a", {"model": model, "optimizer": optimizer})
            model, optimizer = set_up(own, mlp(), kind)
            fabric.load(tmp_path / "a", {"model": model, "optimizer": optimizer})
        return fit(own, model, optimizer)

    for kind in (Stacked, GlobalNorm):
        assert_as_plain(fabric, lambda own, kind=kind: loop(own, kind))


@on_ranks(["single", "ddp2", "ddp3-flat", "fsdp3"])
def test_steps_inside_gradient_hooks(fabric):
    def loop(fabric):
        model = fabric.setup_module(mlp())
        optimizers = {parameter: fabric.setup_optimizers(sgd([parameter])) for parameter in model.parameters()}

        def step(parameter):
            optimizers[parameter].step()
            optimizers[parameter].zero_grad()

        for parameter in optimizers:
            parameter.register_post_accumulate_grad_hook(step)
        for inputs, targets in batches(fabric):
            fabric.backward(mse(model(inputs), targets))
        return model

    assert_as_plain(fabric, loop)


def _hessian_step(fabric, **options):
    model, optimizer = set_up(fabric, mlp())
    warnings.filterwarnings("ignore", "Using backward.. with create_graph")
    for inputs, targets in batches(fabric, 2):
        fabric.backward(mse(model(inputs), targets) / (1 if options else 2), create_graph=True, **options)
    if not isinstance(fabric, Plain):
        fabric.clip_gradients(model, optimizer, max_norm=0)
    parameters = list(model.parameters())
    products = torch.autograd.grad(sum(parameter.grad.sum() for parameter in parameters), parameters)
    with torch.no_grad():
        torch._foreach_sub_(parameters, products)
    return model


@on_ranks(["single", "ddp2", "ddp3-flat"])
def test_a_hessian_through_create_graph_is_right_or_refused(fabric):
    if fabric.world_size == 1:
        assert_as_plain(fabric, lambda own: _hessian_step(own, **({"weight": 2} if own is fabric else {})))
    else:
        with pytest.raises(UsageError, match="one rank's alone"):
            _hessian_step(fabric)


@pytest.mark.parametrize("precision", ["32-true", "16-mixed"])
@on_ranks(ALL)
def test_any_optimizers_may_hold_one_parameter(fabric, precision):
    """One is finished with but alive, two step on the same gradients, and one of those was never set up."""

    def loop(own):
        model, finished = set_up(own, mlp())
        first, second = own.setup_optimizers(sgd(model.parameters())), sgd(model[2].parameters())
        for inputs, targets in batches(own):
            model.zero_grad()
            for rows in (slice(0, 1), slice(1, None)):
                if own is fabric:
                    own.backward(mse(model(inputs[rows]), targets[rows]), weight=len(inputs[rows]))
            if own is not fabric:
                own.backward(mse(model(inputs), targets))
            second.step(), first.step()
        assert finished.param_groups
        return model

    assert_as_plain(fabric, loop)


@pytest.mark.parametrize(("precision", "weight"), [("16-mixed", None), ("32-true", 3)])
def test_a_parameter_that_fabric_never_saw_is_not_trained_on_scaled_gradients(precision, weight):
    fabric = Fabric(accelerator="cpu", precision=precision)
    model, _ = set_up(fabric, mlp())
    temperature = nn.Parameter(torch.ones(()))

    def backward():
        fabric.backward(model(torch.ones(4)).sum() * temperature / 8, weight=weight)

    backward(), backward()  # as long as nothing trains it, its gradient does not matter
    sgd([temperature]).step()
    with pytest.raises(UsageError, match="in no set-up model or optimizer.*setup_optimizers"):
        backward()
