"""Models that change, share parts or are differentiated in other ways, and what `forward` gets."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from fabric import Fabric
from fabric.errors import ConfigError, MismatchError, UsageError
from fabric.plugins import Precision
from tests_fabric.helpers.comparing import assert_as_plain, batches, fit, mlp, mse, set_up, sgd
from tests_fabric.helpers.harness import on_ranks, seeded

REPLICATED = ["single", "ddp2", "ddp3-flat", "zero3"]
FP16_TOO = pytest.mark.parametrize("precision", ["32-true", "16-mixed"])


@FP16_TOO
@on_ranks(REPLICATED)
def test_parameters_that_are_frozen_replaced_resized_and_added(fabric, precision):
    def loop(fabric):
        model, optimizer = set_up(fabric, mlp())
        fit(fabric, model, optimizer)
        model[0].requires_grad_(False)
        fit(fabric, model, optimizer)
        model[0].requires_grad_(True)
        model[4].weight = nn.Parameter(model[4].weight.detach() / 2)  # in the optimizer's list, with no call
        optimizer.param_groups[0]["params"][4] = model[4].weight
        fit(fabric, model, optimizer)
        with seeded(3):
            model.append(nn.Linear(1, 1).to(fabric.device))
        optimizer.add_param_group({"params": list(model[5].parameters())})
        fit(fabric, model, optimizer)
        optimizer.zero_grad()
        model[0].bias.data = model[0].bias.data.view(1, 5).clone()
        model[0].forward = lambda x: x @ model[0].weight.T + model[0].bias
        return fit(fabric, model, optimizer)

    assert_as_plain(fabric, loop)


@on_ranks(["single"], precision="16-mixed")
def test_lazy_layers_are_followed_from_their_first_forward(fabric):
    model, optimizer = set_up(fabric, nn.LazyLinear(1, bias=False))
    fabric.backward(model(torch.ones(1, device=fabric.device)).sum() / 4)
    assert fabric.clip_gradients(model, optimizer, max_norm=0) == 0.25


class ManyDtypes(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = mlp()
        self.phase = nn.Parameter(torch.tensor([0.5 + 0.5j, 1j]))
        self.gain = nn.Parameter(torch.ones(1, dtype=torch.float64))

    def forward(self, x):
        return self.net(x) * (self.phase * (1 + 2j)).real.sum() * self.gain.float()


@FP16_TOO
@on_ranks([*REPLICATED, "fsdp3"])
def test_complex_and_mixed_dtypes_train(fabric, precision):
    assert_as_plain(fabric, lambda fabric: fit(fabric, *set_up(fabric, ManyDtypes())))


def test_a_true_precision_goes_through_the_models_own_to_and_keeps_complex_tensors():
    class Tracked(ManyDtypes):
        def to(self, *args, **kwargs):
            self.requests = [*getattr(self, "requests", []), *args]
            return super().to(*args, **kwargs)

    model = Fabric(accelerator="cpu", precision="bf16-true").setup(Tracked())
    assert model.requests == [torch.bfloat16, torch.device("cpu")]
    assert (model.gain.dtype, model.phase.dtype) == (torch.bfloat16, torch.complex64)


def _actor_and_critic(fabric, trunk):
    with seeded(1):
        models = [nn.Sequential(trunk, nn.Linear(5, 1)) for _ in range(2)]
    (actor, actor_optimizer), (critic, critic_optimizer) = (set_up(fabric, model) for model in models)
    for inputs, targets in batches(fabric):
        action = actor(inputs)  # its backward pass comes only after the critic's
        critic_optimizer.zero_grad()
        fabric.backward(mse(critic(inputs), targets))
        actor[1].zero_grad()
        fabric.backward(mse(action, -targets))
        critic_optimizer.step(), actor_optimizer.step()
    return [actor, critic]


@FP16_TOO
@on_ranks([*REPLICATED, "fsdp3"])
def test_models_that_share_a_part(fabric, precision):
    assert_as_plain(fabric, lambda fabric: _actor_and_critic(fabric, fabric.setup_module(mlp()[:4])))
    if fabric.strategy.shards_model:
        with pytest.raises(ConfigError, match="'0.0.weight' is also part of another model.*setup_module"):
            _actor_and_critic(fabric, mlp()[:4])
    else:
        assert_as_plain(fabric, lambda fabric: _actor_and_critic(fabric, mlp()[:4]))


@on_ranks(["single", "ddp2", "ddp2-find-unused", "zero3"])
def test_other_ways_to_differentiate(fabric):
    def by_hand(fabric):
        model, optimizer = set_up(fabric, mlp())
        for inputs, targets in batches(fabric):

            def loss(parameters, inputs=inputs, targets=targets):
                return mse(torch.func.functional_call(model, parameters, (inputs,)), targets)

            for name, gradient in torch.func.grad(loss)(dict(model.named_parameters())).items():
                model.get_parameter(name).grad = gradient.detach()
            optimizer.step()
            gradients = torch.autograd.grad(mse(model(inputs), targets), list(model.parameters()))
            for parameter, gradient in zip(model.parameters(), gradients, strict=True):
                parameter.grad = gradient
            optimizer.step()
        return model

    def forward_mode(fabric):
        model, optimizer = set_up(fabric, mlp())
        return fit(fabric, model, optimizer, lambda x, y: mse(sum(torch.func.jvp(model, (x,), (x,))), y))

    assert_as_plain(fabric, by_hand)
    assert_as_plain(fabric, forward_mode)


@on_ranks(["ddp2-find-unused"])
def test_unused_parameters_are_found_from_the_loss(fabric):
    def loop(fabric):
        model, optimizer = set_up(fabric, mlp())

        def slope_alone(inputs, targets):  # which the last bias does not affect
            (slope,) = torch.autograd.grad(model(inputs.requires_grad_()).sum(), inputs, create_graph=True)
            return (slope - targets).square().mean()

        return fit(fabric, model, optimizer, slope_alone)

    assert_as_plain(fabric, loop)


class Reentrant(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = mlp()

    def forward(self, x):
        return checkpoint(self.net[1:], self.net[0](x), use_reentrant=True)


@on_ranks(["ddp2", "ddp3-flat", "fsdp3"])
def test_a_reentrant_checkpoint_under_two_forwards(fabric):
    def loop(fabric):
        model, optimizer = set_up(fabric, Reentrant())
        return fit(fabric, model, optimizer, lambda x, y: mse(model(x) - model(x.flip(1)), y))

    if getattr(fabric.strategy, "overlap", False):
        with pytest.raises(UsageError, match="use_reentrant=False"):
            loop(fabric)
    else:
        assert_as_plain(fabric, loop)


@pytest.mark.cpu_only(reason="on a device the check does not wait, so its error comes later")
@on_ranks(["ddp2", "fsdp2"])
def test_a_buffer_of_another_length_is_named(fabric):
    model = mlp()
    model.register_buffer("table", torch.zeros(1))
    model, optimizer = set_up(fabric, model)
    model.table = torch.zeros(2 + fabric.global_rank)
    with pytest.raises(MismatchError, match=r"(?s)the buffer 'table' .*persistent=False"):
        fit(fabric, model, optimizer)


class Graph:
    """Its own `.to` would cast the edges too."""

    def __init__(self, features, edges):
        self.features, self.edges = features, edges

    def to(self, *args):
        return Graph(self.features.to(*args), self.edges.to(*args))


class Writer(nn.Linear):
    def forward(self, graph, memory, cache):
        output = super().forward(graph.features)
        graph.dtypes = graph.features.dtype, graph.edges.dtype
        memory["log"].append(output)
        memory["last"] = output
        del memory["old"]
        cache[0] = 2
        return output


@pytest.mark.parametrize(("precision", "dtype"), [("bf16-true", torch.bfloat16), ("64-true", torch.float64)])
@on_ranks(["single", "ddp2", "fsdp2"])
def test_what_forward_writes_into_its_arguments_reaches_the_caller(fabric, precision, dtype):
    model, device = fabric.setup(Writer(2, 2)), fabric.device
    kept, cache = torch.ones(2, device=device, requires_grad=True), torch.full((2,), 1 + 2**-20, device=device)
    graph = Graph(torch.ones(2, device=device), torch.tensor([300], device=device))
    memory = {"old": kept, "kept": kept, "log": [kept]}
    model(graph, memory, cache=cache)
    assert graph.dtypes == (dtype, torch.int64) and graph.features.dtype == torch.float32
    assert list(memory) == ["kept", "log", "last"] and memory["kept"] is memory["log"][0] is kept
    assert memory["log"][1] is memory["last"] and cache.tolist() == [2, 1 + 2**-20]


def test_the_compiler_traces_casts_of_nested_arguments():
    class Nested(nn.Linear):
        def forward(self, pair, memory):
            memory["last"] = super().forward(pair[0]) + memory["last"]
            return {"both": (memory["last"], pair[1])}

    model = Fabric(accelerator="cpu", precision="bf16-mixed").setup(Nested(2, 2))
    memory = {"last": torch.zeros(2)}
    output = torch.compile(model, fullgraph=True, backend="eager")([torch.ones(2)] * 2, memory)
    assert output["both"][0].dtype == torch.float32 and torch.equal(output["both"][0], memory["last"].float())


def test_inputs_can_keep_their_bits():
    class Clock(nn.Linear):
        def forward(self, time):
            return time - 1000, super().forward(time).dtype

    for cast_inputs, expected in ((True, 0), (False, 1)):
        fabric = Fabric(accelerator="cpu", plugins=Precision("bf16-mixed", cast_inputs=cast_inputs))
        assert fabric.setup(Clock(1, 1))(torch.tensor([1001.0])) == (expected, torch.bfloat16)


def test_a_precision_subclass_is_used_or_refused():
    class Recording(Precision):
        def __init__(self):
            self.calls = []

        def convert_module(self, module):
            return nn.Sequential(module)

        def convert_input(self, data):
            self.calls.append("input")
            return data

        def forward_context(self):
            return torch.autocast("cpu", torch.bfloat16)

        def convert_output(self, data):
            self.calls.append(data.dtype)
            return data

    class Stepping(Precision):
        def optimizer_step(self, optimizer):
            pass

    precision, layer = Recording(), nn.Linear(1, 1)
    model, _ = Fabric(accelerator="cpu", plugins=precision).setup(layer, sgd(layer.parameters()))
    model(torch.ones(1))
    assert model[0] is layer and precision.calls == ["input", torch.bfloat16]
    with pytest.raises(ConfigError, match="Stepping.optimizer_step would never be called"):
        Fabric(accelerator="cpu", plugins=Stepping())
