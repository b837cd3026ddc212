"""Optimizers and split layers that work on local shards: their results, and that DTensor's dispatch stays out."""

import copy
from contextlib import contextmanager
from functools import partial
from unittest import mock

import pytest
import torch
from torch import nn, optim
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils._python_dispatch import TorchDispatchMode

from fabric._comm.group_collectives import GroupCollectives
from tests_fabric.helpers.gpt import PLAN, batches, gpt, logits_of, loss_of, mesh_job, trained, trained_plainly
from tests_fabric.helpers.harness import assert_close, on_gpus, on_ranks, seeded, weights


class Preset(optim.AdamW):
    def __init__(self, parameters):
        super().__init__(parameters, lr=0.01, amsgrad=True)


class Normalized(optim.SGD):
    """Is not element-wise, though its base class is."""

    def step(self):
        for parameter in self.param_groups[0]["params"]:
            if parameter.grad is not None:
                parameter.grad /= parameter.grad.square().sum().sqrt()
        super().step()


ELEMENT_WISE = [
    *(optim.ASGD, optim.Adadelta, optim.Adagrad, optim.Adamax, optim.RAdam, optim.Rprop, Preset),
    partial(optim.NAdam, foreach=True),
    partial(optim.RMSprop, centered=True, momentum=0.5),
    partial(optim.SGD, lr=0.1, momentum=0.9, foreach=True),
    partial(optim.Adam, fused=True),
]


@contextmanager
def operators_on_dtensors():
    found = set()

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if DTensor in types:
                found.add(func)
            return func(*args, **(kwargs or {}))

    with Watch():
        yield found


class Uneven(nn.Module):
    """On three ranks, it has uneven and empty shards, a plain parameter, and one that is used only later."""

    def __init__(self):
        super().__init__()
        with seeded(0):
            self.first, self.last, self.late = nn.Linear(4, 5), nn.Linear(5, 2), nn.Parameter(torch.ones(2))
        self.scale = nn.Parameter(torch.tensor(1.5))

    def forward(self, x, step):
        output = self.last(self.first(x).tanh()) * self.scale
        return (output * self.late if step else output).square().mean()


@on_ranks(["fsdp3"])
def test_optimizers_step_local_shards_and_keep_dtensors_as_their_state(fabric):
    x = torch.arange(12.0).view(3, 4).sin()
    for make in (*ELEMENT_WISE, partial(Normalized, lr=0.1)):
        plain, model = Uneven(), fabric.setup(Uneven())
        reference, optimizer = make(plain.parameters()), fabric.setup_optimizers(make(model.parameters()))
        for step in range(3):
            plain(x, step).backward()
            fabric.backward(model(fabric.to_device(x), step))
            reference.step()
            version = model.first.weight._version
            with operators_on_dtensors() as operators:
                optimizer.step()
            if make in ELEMENT_WISE:
                assert not operators
                assert model.first.weight._version > version
            else:
                assert operators
            reference.zero_grad()
            optimizer.zero_grad()
        assert_close(weights(model), weights(plain), 1e-5)
        for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
            for key, value in optimizer.state[ours].items():
                assert isinstance(value, DTensor) == (value.dim() > 0)
                whole = value.full_tensor() if value.dim() > 0 else value
                assert_close(whole.cpu(), reference.state[theirs][key], 1e-5)


@on_ranks(["fsdp2"])
def test_a_global_step_hook_sees_the_parameters_themselves(fabric):
    model = fabric.setup(Uneven())
    optimizer, seen = fabric.setup_optimizers(optim.SGD(model.parameters(), lr=0.1)), []
    fabric.backward(model(fabric.to_device(torch.ones(3, 4)), 1))
    for register in (register_optimizer_step_pre_hook, register_optimizer_step_post_hook):
        with register(lambda stepped, *_: seen.append(list(map(id, stepped.param_groups[0]["params"])))):
            optimizer.step()
    assert seen == [list(map(id, model.parameters()))] * 2


def _split_layers(fabric):
    plan = PLAN | {"embed": "embedding_rowwise", "head": "colwise_gather_output"}
    plain, model = gpt(plan), gpt(plan)
    for each in (plain, model):
        each.embed.padding_idx = 13
    model = fabric.setup(model)
    tokens, positions, labels = next(batches())
    batch = fabric.to_device((tokens, positions, labels))
    counted = mock.patch.object(GroupCollectives, "all_reduce", autospec=True, side_effect=GroupCollectives.all_reduce)
    fabric.backward(loss_of(logits_of(model, *batch[:2]), batch[2]))  # the first pass has checks of its own
    model.zero_grad()

    with counted as all_reduce, operators_on_dtensors() as operators:
        loss = loss_of(logits_of(model, *batch[:2]), batch[2])
        assert (all_reduce.call_count, operators) == (1 + 2 * len(plain.blocks), set())
        fabric.backward(loss)
        assert all_reduce.call_count == 2 + 4 * len(plain.blocks)  # query, key and value share one
    loss_of(logits_of(plain, tokens, positions), labels).backward()
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        assert_close((ours.grad.full_tensor() if isinstance(ours, DTensor) else ours.grad).cpu(), theirs.grad, 1e-5)

    expected = logits_of(plain, tokens, positions)
    with torch.inference_mode():
        assert_close(logits_of(model, *batch[:2]).cpu(), expected, 1e-5)
    other = copy.deepcopy(model.module)
    with torch.no_grad():
        model.blocks[0].up.weight.zero_()
        assert_close(logits_of(other, *batch[:2]).cpu(), expected, 1e-5)
    if not on_gpus():
        with pytest.raises(IndexError):
            model.embed(torch.tensor([model.embed.num_embeddings]))


def test_split_layers_compute_on_local_tensors():
    mesh_job("tensor=3").run(_split_layers)


def _compiled(fabric, plan):
    torch.compiler.reset()
    return trained(fabric, torch.compile(gpt(plan, layers=1), backend="aot_eager", fullgraph=True))


def test_compiled_split_layers_are_one_graph():
    plan = PLAN | {"embed": "embedding_rowwise", "head": "colwise_gather_output"}
    assert_close(mesh_job("tensor=2").run(_compiled, plan)[0], trained_plainly(gpt(layers=1)), 2e-5)
