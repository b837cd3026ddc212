"""What `launch(function)` returns is complete, and on the CPU."""

import copy
import sys
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.utils.checkpoint import checkpoint

from fabric import Fabric
from fabric.errors import OutOfStepError, UsageError
from fabric.strategies import DDPStrategy, FSDPStrategy, ModelParallelStrategy, ZeROStrategy
from tests_fabric.helpers.harness import python


def note_call(module, inputs, output):
    module.calls = getattr(module, "calls", 0) + 1


def doubled(layer, x):
    return 2 * nn.Linear.forward(layer, x)


def build():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 6))
    model[0].register_forward_hook(note_call)
    model[0].forward = partial(doubled, model[0])
    model.recompute = partial(checkpoint, use_reentrant=False)  # as transformers keeps it
    return model, torch.optim.Adam(model.parameters(), lr=0.1)


def step(model, optimizer, backward, device="cpu"):
    optimizer.zero_grad()
    loss = model(torch.arange(4.0, device=device)[None]).square().mean()
    backward(loss)
    optimizer.step()
    return loss


def train(fabric):
    model, optimizer = fabric.setup(*build())
    loss = step(model, optimizer, fabric.backward, fabric.device)
    model(torch.ones(1, 4, device=fabric.device))  # under FSDP this leaves parameters gathered
    return SimpleNamespace(model=model, optimizer=optimizer, loss=loss, weights=model.state_dict())


def split_columns(model, mesh):
    from torch.distributed.tensor import Replicate

    return parallelize_module(model, mesh["tensor_parallel"], {"1": ColwiseParallel(output_layouts=Replicate())})


STRATEGIES = {
    "zero": lambda: ZeROStrategy(start_method="fork"),
    "fsdp": lambda: FSDPStrategy(
        auto_wrap_policy={nn.Linear}, activation_checkpointing_policy={nn.Linear}, start_method="fork"
    ),
    "tensor parallel": lambda: ModelParallelStrategy(
        split_columns, data_parallel_size=1, tensor_parallel_size=3, start_method="fork"
    ),
}


def check_result(accelerator, strategy):
    result = Fabric(accelerator=accelerator, devices=3, strategy=strategy).launch(train)
    model, optimizer = build()
    loss = step(model, optimizer, torch.Tensor.backward) if accelerator == "cpu" else None
    assert [type(layer) for layer in result.model] == [nn.Linear] * 2
    assert all(type(p) is nn.Parameter and p.is_cpu for p in result.model.parameters()) and result.loss.is_cpu
    assert all(state["exp_avg"].is_cpu for state in result.optimizer.state.values())
    assert len(result.optimizer.state) == 4 and result.model.recompute.func is checkpoint
    assert not any(layer._forward_pre_hooks_with_kwargs for layer in result.model)
    torch.testing.assert_close(dict(result.weights), dict(result.model.state_dict()))
    if loss is not None:  # the returned pair goes on training as one that was never sharded does
        calls = result.model[0].calls
        step(model, optimizer, torch.Tensor.backward)
        step(result.model, result.optimizer, torch.Tensor.backward)
        torch.testing.assert_close(copy.deepcopy(result.model).state_dict(), model.state_dict())
        assert result.model[0].calls == calls + 1


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_sharded_models_and_optimizers_come_back_as_plain_ones(strategy):
    check_result("cpu", STRATEGIES[strategy]())


def test_only_sharded_results_need_every_rank():
    def from_rank_zero(fabric):
        result = train(fabric)
        return result if fabric.is_global_zero else lambda: "cannot be pickled"

    def launch(strategy):
        return Fabric(accelerator="cpu", devices=2, strategy=strategy(start_method="fork")).launch(from_rank_zero)

    assert launch(DDPStrategy).model[1].weight.shape == (6, 4)
    with pytest.raises(OutOfStepError, match=r"rank 0: return from launch\(\)\n.*\n.*every rank must return"):
        launch(FSDPStrategy)


@pytest.mark.parametrize("shared_memory", ["0", "1"])
@pytest.mark.parametrize("others", [lambda: None, sys.exit], ids=["return", "exit"])
def test_under_zero_one_ranks_optimizer_is_refused_but_kept(others, shared_memory, monkeypatch, tmp_path):
    def from_rank_zero(fabric):
        result = train(fabric)
        return result if fabric.is_global_zero else others()

    with monkeypatch.context() as patch:
        patch.setenv("FABRIC_SHARED_MEMORY", shared_memory)
        patch.chdir(tmp_path)
        with pytest.raises(UsageError, match="only rank 0's part.*from every rank") as caught:
            Fabric(accelerator="cpu", devices=3, strategy=STRATEGIES["zero"]()).launch(from_rank_zero)
    model, optimizer = build()
    step(model, optimizer, torch.Tensor.backward)
    (file,) = tmp_path.iterdir()
    for result in (caught.value.result, torch.load(file, weights_only=False)):
        torch.testing.assert_close(result.model.state_dict(), model.state_dict())


def test_weights_that_cannot_be_copied_back_are_kept(monkeypatch, tmp_path):
    def replace_the_head(fabric, model, result):
        model[1] = nn.Linear(2, 3)
        nn.init.ones_(model[0].weight)
        return result(model)

    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1))
    launch = partial(Fabric(accelerator="cpu", devices=2, strategy="ddp_fork").launch, replace_the_head, model)
    with monkeypatch.context() as patch:
        patch.chdir(tmp_path)
        assert launch(lambda model: {"model": model})["model"][0].weight.sum() == 4
        assert launch(lambda model: (0.5, model.state_dict()))[1]["0.weight"].sum() == 4
        assert launch(lambda model: nn.Sequential(model).state_dict())["0.0.weight"].sum() == 4
        with pytest.raises(UsageError, match="(?s)Sequential .* is unchanged.*return it.*fabric-rescued"):
            launch(lambda model: None)
        (file,) = tmp_path.iterdir()
        for part in (lambda model: {"weight": 0.5}, lambda model: nn.MSELoss(), lambda model: model[1].state_dict()):
            with pytest.raises(UsageError, match="is unchanged"):
                launch(part)
    assert torch.load(file)["0.weight"].sum() == 4 and torch.load(file)["1.weight"].shape == (3, 2)


def raise_a_tensor(fabric):
    raise ValueError("the loss", torch.ones(1, device=fabric.device))


LAUNCH_TWICE = """
import torch
from tests_fabric.test_results import STRATEGIES, Fabric, check_result, raise_a_tensor

try:
    Fabric(accelerator="cuda", devices=2, strategy="ddp_fork").launch(raise_a_tensor)
except ValueError as error:
    assert error.args[1].is_cpu and error.args[1].item() == 1
check_result("cuda", STRATEGIES["zero"]())
check_result("cuda", STRATEGIES["fsdp"]())
assert not torch.cuda.is_initialized()
"""


@pytest.mark.cuda
def test_a_notebook_can_launch_again():
    if torch.cuda.device_count() < 3:
        pytest.skip("needs three GPUs")
    done = python("-c", LAUNCH_TWICE, timeout=200)
    assert done.returncode == 0, done.stderr
