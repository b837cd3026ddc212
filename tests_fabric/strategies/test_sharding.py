"""What is particular to ZeRO, FSDP, tensor parallelism and SlowMo. The step's contract has a suite of its own."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import CPUOffload, FSDPModule, ShardingStrategy
from torch.distributed.fsdp.wrap import ModuleWrapPolicy, size_based_auto_wrap_policy
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from fabric._parallel.placement import is_deferred
from fabric.errors import ConfigError, UsageError
from fabric.strategies import FSDPStrategy, ModelParallelStrategy, SlowMoStrategy
from tests_fabric.helpers.harness import (
    JOBS,
    Block,
    Job,
    TinyLM,
    assert_close,
    assert_same,
    lm_loss,
    on_ranks,
    share,
    tiny_lm,
    token_batches,
    weights,
)


def train(fabric, make=lambda parameters: torch.optim.SGD(parameters, lr=0.1, momentum=0.9), model=None):
    model = model or tiny_lm()
    model, optimizer = fabric.setup(model, make([p for p in model.parameters() if p.requires_grad]))
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.8)
    for batch in token_batches(3):
        optimizer.zero_grad()
        fabric.backward(lm_loss(model, *share(fabric, batch)))
        fabric.clip_gradients(model, optimizer, max_norm=0.5)
        optimizer.step()
        scheduler.step()
    return model, optimizer


def trained(fabric, *args):
    return weights(train(fabric, *args)[0])


def held(tensors):
    return sum((tensor.to_local() if hasattr(tensor, "to_local") else tensor).numel() for tensor in tensors)


OPTIMIZERS = {
    name: getattr(torch.optim, name) for name in ("AdamW", "Adafactor", "RMSprop", "NAdam", "Adagrad", "ASGD")
}


def test_zero_takes_any_optimizer():
    def each(fabric):
        found = {name: trained(fabric, partial(kind, lr=1e-3)) for name, kind in OPTIMIZERS.items()}
        return found | {
            "Muon": trained(fabric, lambda parameters: torch.optim.Muon([p for p in parameters if p.dim() == 2], 1e-4))
        }

    assert_close(JOBS["zero3"].run(each)[2], JOBS["single"].run(each)[0])


@pytest.mark.parametrize("name", ["zero2", "fsdp2"])
def test_state_is_really_divided(name):
    def sizes(fabric):
        model, optimizer = train(fabric, torch.optim.Adam)
        parameters = list(model.parameters())
        gradients = [p.grad for p in parameters if p.grad is not None]
        return held(state["exp_avg"] for state in optimizer.state.values()), held(parameters), held(gradients)

    (whole,), ranks = JOBS["single"].run(sizes), JOBS[name].run(sizes)
    for kind in range(1 if name == "zero2" else 3):
        assert sum(rank[kind] for rank in ranks) == whole[kind]
        assert max(rank[kind] for rank in ranks) <= 0.55 * whole[kind]


@on_ranks(["zero2", "fsdp2", "tp2"])
def test_an_optimizer_that_cannot_be_sharded_is_refused_with_the_reason(fabric):
    model = fabric.setup(tiny_lm())
    for kind in [torch.optim.LBFGS] + [torch.optim.Adafactor] * fabric.strategy.shards_model:
        with pytest.raises(ConfigError, match=f"{kind.__name__} .*'ddp'"):
            fabric.setup_optimizers(kind(model.parameters()))


BLOCKS, LINEARS = ["blocks.0", "blocks.1"], [f"blocks.{n}.{layer}" for n in "01" for layer in ("up", "down")]


@pytest.mark.parametrize(
    ("options", "units"),
    [
        ({"limit_all_gathers": True}, BLOCKS),
        ({"auto_wrap_policy": {nn.Linear, nn.Embedding}}, ["frozen", *LINEARS]),  # but not the tied ones
        ({"auto_wrap_policy": lambda module: isinstance(module, Block | nn.ModuleList)}, BLOCKS),
        ({"auto_wrap_policy": ModuleWrapPolicy({Block}), "activation_checkpointing_policy": {Block}}, BLOCKS),
        ({"auto_wrap_policy": partial(size_based_auto_wrap_policy, min_num_params=100)}, LINEARS),
        ({"sharding_strategy": ShardingStrategy.SHARD_GRAD_OP}, BLOCKS),
        ({"sharding_strategy": "no_shard"}, BLOCKS),
        ({"sharding_strategy": "HYBRID_SHARD"}, BLOCKS),
        ({"cpu_offload": CPUOffload(offload_params=True)}, BLOCKS),
    ],
)
def test_fsdp_arguments(options, units):
    def scenario(fabric):
        model, calls = tiny_lm(), []
        model.blocks[0].up.register_forward_hook(lambda *_: calls.append(None))
        model, _ = train(fabric, model=model)
        sharded = [name for name, module in model.named_modules() if name and isinstance(module, FSDPModule)]
        return weights(model), sharded, len(calls), held(model.parameters())

    (expected,), (found, _) = JOBS["single"].run(scenario), Job(partial(FSDPStrategy, **options), 2).run(scenario)
    assert_close(found[0], expected[0])
    assert found[1:3] == (units, 6 if "activation_checkpointing_policy" in options else 3)
    assert (found[3] == expected[3]) == (options.get("sharding_strategy") == "no_shard")


@pytest.mark.cuda
def test_cpu_offload_on_a_gpu():
    (found,) = Job(partial(FSDPStrategy, cpu_offload=True), 1, "cuda").run(_offloaded)
    assert_close(found, JOBS["single"].run(trained)[0])


def _offloaded(fabric):
    model, _ = train(fabric)
    assert all(parameter.to_local().is_cpu for parameter in model.parameters())
    return {name: tensor.to_local() for name, tensor in model.state_dict().items()}


@pytest.mark.parametrize(
    "make", [partial(FSDPStrategy, device_mesh=(2, 2)), partial(ModelParallelStrategy, print, 2, 2)]
)
def test_a_mesh_that_does_not_fit(make):
    with pytest.raises(ConfigError, match="2 ranks"):
        Job(make, 2).run(print)


@on_ranks(["fsdp2", "fsdp2-unsharded"])
def test_no_backward_sync_keeps_gradients_sharded_unless_asked(fabric):
    model = tiny_lm()
    model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters()))
    with fabric.no_backward_sync(model):
        fabric.backward(lm_loss(model, *share(fabric, token_batches(1)[0])))
    reduced = bool(model.blocks[0].up.weight.grad.to_local().any())
    assert reduced != fabric.strategy.accumulate_unsharded
    if not reduced:
        with pytest.raises(UsageError, match="last micro-batch"):
            optimizer.step()


@on_ranks(["fsdp3"])
def test_scalars_batch_norm_and_in_place_activations(fabric):
    class Model(nn.Sequential):
        def __init__(self):
            super().__init__(nn.Linear(4, 4), nn.ReLU(inplace=True), nn.Linear(4, 4), nn.ReLU(inplace=True))
            self.gain = nn.Parameter(torch.tensor(2.0))

        def forward(self, x):
            return super().forward(x) * self.gain

    torch.manual_seed(0)
    plain, data = Model(), torch.randn(6, 2, 4)
    model = copy.deepcopy(plain)
    model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), lr=1))
    fabric.backward(model(*share(fabric, [data])).mean())
    optimizer.step()
    plain(data).mean().backward()
    torch.optim.SGD(plain.parameters(), lr=1).step()
    assert_close(weights(model), weights(plain))
    normed = fabric.setup(nn.BatchNorm1d(2))
    fabric.backward(normed(*share(fabric, [data])).mean())
    assert len(fabric.all_gather(normed.running_mean).unique(dim=0)) == 1


@on_ranks(["fsdp2", "tp2", "zero2"])
def test_evaluation_with_no_optimizer(fabric):
    model, ((tokens, _),) = fabric.setup_module(tiny_lm(seed=fabric.global_rank)).eval(), token_batches(1)
    with torch.no_grad():
        assert_close(model(fabric.to_device(tokens)), tiny_lm()(tokens))


@on_ranks(["fsdp2"])
def test_deepcopy_names_the_alternative_which_works(fabric):
    model = tiny_lm()
    average = fabric.setup_module(copy.deepcopy(model))
    model, _ = train(fabric, model=model)
    with pytest.raises(UsageError, match="before set-up"):
        copy.deepcopy(model)
    with torch.no_grad():
        for slow, fast in zip(average.parameters(), model.parameters(), strict=True):
            slow.lerp_(fast, 1.0)
        tokens = token_batches(1)[0][0]
        assert_close(average(tokens), model(tokens))


class WithTables(TinyLM):
    def __init__(self):
        super().__init__()
        self.padded = nn.Embedding(5, 3, padding_idx=4)
        self.register_buffer("angles", torch.arange(4.0), persistent=False)


def _built_empty(fabric):
    torch.manual_seed(fabric.global_rank)
    with fabric.init_module(empty_init=True):
        model = WithTables()
    assert all(map(is_deferred, model.parameters()))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    model, optimizer = fabric.setup(model, optimizer)
    start = weights(model)
    assert model.head.weight is model.embed.weight and not model.frozen.weight.requires_grad
    assert model.angles.tolist() == [0, 1, 2, 3] and not start["padded.weight"][4].any()
    fabric.backward(lm_loss(model, *share(fabric, token_batches(1)[0])))
    optimizer.step()
    return start, weights(model)


def test_a_model_built_empty_is_the_same_on_any_ranks():
    (start, stepped), *others = (JOBS[name].run(_built_empty)[-1] for name in ("fsdp1", "fsdp3", "tp2x2-fsdp"))
    assert not torch.equal(start["embed.weight"], stepped["embed.weight"])
    assert 0 < start["blocks.0.up.weight"].abs().max() <= 8**-0.5  # the bound of nn.Linear, from the whole shape
    for other in others:
        assert_same(other[0], start)
        assert_close(other[1], stepped)


@on_ranks(["single", "ddp2", "fsdp3", "tp2"])
def test_a_tensor_that_was_neither_initialised_nor_loaded_is_named(fabric, tmp_path):
    def build():
        model = WithTables()
        model.gain = nn.Parameter(torch.ones(6))
        return model

    torch.manual_seed(0)
    plain = build()
    fabric.save(tmp_path / "unused", {})
    if fabric.is_global_zero:
        torch.save(plain.state_dict(), tmp_path / "weights.pt")
    with torch.device("meta"):
        model = build()
    model, tokens = fabric.setup(model), fabric.to_device(token_batches(1)[0][0])
    assert model.head.weight is model.embed.weight
    with pytest.raises(UsageError, match="'gain', 'angles' .*neither initialised nor loaded"):
        model(tokens)
    fabric.load_raw(tmp_path / "weights.pt", model)
    with pytest.raises(UsageError, match="^'angles' "):
        model(tokens)
    model.angles.copy_(plain.angles)
    assert_close(model(tokens), plain(tokens.cpu()))


def _split_embedding(model, mesh, head):
    plan = {"embed": RowwiseParallel(input_layouts=torch.distributed.tensor.Replicate())}
    plan |= {"head": ColwiseParallel(output_layouts=torch.distributed.tensor.Replicate())} if head else {}
    return parallelize_module(model, mesh["tensor_parallel"], plan)


def test_tensor_parallelism_keeps_weights_tied_or_says_so():
    found = Job(partial(ModelParallelStrategy, partial(_split_embedding, head=True)), 2).run(trained)
    assert_close(found[0], JOBS["single"].run(trained)[0])
    with pytest.raises(ConfigError, match="untied Linear.weight"):
        Job(partial(ModelParallelStrategy, partial(_split_embedding, head=False)), 2).run(trained)


@on_ranks(["tp2x2"])
def test_a_tensor_parallel_group_drops_the_same_activations(fabric):
    model = fabric.setup(tiny_lm(seed=fabric.global_rank, dropout=0.5))
    outputs = fabric.all_gather(model(fabric.to_device(token_batches(1)[0][0])))
    assert_same(outputs[0::2], outputs[1::2])
    assert not torch.equal(outputs[0], outputs[2])


@pytest.mark.parametrize(
    ("ranks", "group", "momentum", "slow_lr"), [(3, 1, 0.6, 0.8), (2, 1, 0.0, 1.0), (4, 2, 0.5, 1.0)]
)
def test_slowmo_follows_its_update_rule(ranks, group, momentum, slow_lr):
    batches, period = token_batches(7), 2

    def sgd(model):
        return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5)

    def scenario(fabric):
        model = tiny_lm(seed=fabric.global_rank)
        model, optimizer = fabric.setup(model, sgd(model))
        for step, batch in enumerate(batches):
            optimizer.param_groups[0]["lr"] = 0.1 / (1 + step)
            optimizer.zero_grad()
            fabric.backward(lm_loss(model, *share(fabric, batch)))
            optimizer.step()
        return weights(model)

    models = [tiny_lm() for _ in range(ranks // group)]
    optimizers, vector = [sgd(model) for model in models], nn.utils.parameters_to_vector
    x, u = vector(models[0].parameters()).detach(), 0
    for step, batch in enumerate(batches):
        lr = 0.1 / (1 + step)
        for model, optimizer, *rows in zip(models, optimizers, *(t.chunk(len(models)) for t in batch), strict=True):
            optimizer.param_groups[0]["lr"] = lr
            optimizer.zero_grad()
            lm_loss(model, *rows).backward()
            optimizer.step()
        if (step + 1) % period == 0:
            u = momentum * u + (x - torch.stack([vector(model.parameters()).detach() for model in models]).mean(0)) / lr
            x = x - slow_lr * lr * u
            for model in models:
                nn.utils.vector_to_parameters(x.clone(), model.parameters())
    found = Job(partial(SlowMoStrategy, period, momentum, slow_lr, group), ranks).run(scenario)
    assert_close(found, [weights(models[rank // group]) for rank in range(ranks)])
