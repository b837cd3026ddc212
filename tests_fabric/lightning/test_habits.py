"""What Lightning's programs do with a Fabric: copy it, set a model up again, and train on some ranks only."""

import copy
import pickle

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms import Join
from torch.utils.data import BatchSampler, DataLoader, RandomSampler, Sampler

from fabric import Fabric
from fabric.errors import ConfigError, UsageError
from fabric.loggers import CSVLogger
from fabric.plugins.collectives import TorchCollective
from fabric.strategies import DDPStrategy, ZeROStrategy
from fabric.strategies.strategy import COPY_FABRICS
from tests_fabric.helpers.harness import (
    assert_close,
    assert_same,
    command,
    lm_loss,
    on_ranks,
    share,
    tiny_lm,
    token_batches,
    weights,
)


def train(model, optimizer, batches, fabric=None):
    for batch in batches:
        optimizer.zero_grad()
        if fabric is None:
            lm_loss(model, *batch).backward()
        else:
            fabric.backward(lm_loss(model, *share(fabric, batch)))
        optimizer.step()


def sgd(model, lr=0.1):
    return torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=lr, momentum=0.9)


@on_ranks(["single", "ddp2", "tp2"])
def test_an_object_that_holds_a_fabric_is_copied_and_pickled(fabric, tmp_path):
    fabric._loggers = [CSVLogger(tmp_path)]
    net = nn.Linear(2, 2)
    net._fabric = None  # as a LightningModule has
    model, _ = fabric.setup(net, sgd(net))
    assert copy.deepcopy(model)._fabric is copy.deepcopy(net)._fabric is fabric
    assert copy.copy(fabric)._engine is fabric._engine
    assert copy.copy(fabric.strategy).comm is fabric.strategy.comm

    other = pickle.loads(pickle.dumps(pickle.loads(pickle.dumps(net))))._fabric
    for name in ("global_rank", "local_rank", "world_size", "data_rank", "data_world_size", "device"):
        assert getattr(other, name) == getattr(fabric, name)
    for call in (other.barrier, other.launch, lambda: other.all_reduce(1), lambda: other.setup(nn.Linear(1, 1))):
        with pytest.raises(UsageError, match="unpickled"):
            call()
    if fabric.is_global_zero:
        with pytest.raises(UsageError, match="left behind"):
            other.log("loss", 1)
    assert fabric.all_reduce(1, reduce_op="sum") == fabric.data_world_size


def test_a_fabric_that_has_not_started_is_copied_for_launching():
    fabric = Fabric(accelerator="cpu")
    for twin in (pickle.loads(pickle.dumps(fabric)), copy.deepcopy(fabric, {id(COPY_FABRICS): COPY_FABRICS})):
        assert twin.all_reduce(2) == 2 and twin._log_queue.strategy is twin.strategy
    assert not fabric.strategy.started


@pytest.mark.parametrize(
    "options",
    [{"shuffle": True}, {"batch_sampler": BatchSampler(RandomSampler(range(9)), 2, False)}],
)
def test_a_loaders_sampler_has_set_epoch(options):
    fabric = Fabric(accelerator="cpu")
    loader = fabric.setup_dataloader(DataLoader(range(9), **options))
    loader.sampler.set_epoch(3)
    assert loader.epoch == 3 and len(loader.sampler) == 9
    third = list(loader)
    loader.set_epoch(3)
    assert_same(list(loader), third)
    pickle.loads(pickle.dumps(loader.sampler)).set_epoch(7)
    assert loader.epoch == 4
    loader.batch_sampler.sampler.set_epoch(1)
    assert loader.epoch == 1


@pytest.mark.parametrize("batch_size", [None, 2])
@pytest.mark.parametrize("generator", [None, torch.Generator()])
def test_reading_the_sampler_does_not_change_the_order(batch_size, generator):
    def order(reads_sampler):
        torch.manual_seed(0)
        own = None if generator is None else generator.manual_seed(1)
        loader = DataLoader(torch.arange(20), batch_size, shuffle=True, generator=own)
        loader = Fabric(accelerator="cpu").setup_dataloader(loader)
        assert not reads_sampler or len(loader.sampler) == 20
        return list(loader)

    assert_same(order(reads_sampler=True), order(reads_sampler=False))


class StatefulSampler(Sampler):
    def __init__(self):
        self.start = 0

    def __iter__(self):
        return iter(range(self.start, 4))

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


@pytest.mark.parametrize("sampler", [[3, 1, 2], np.array([3, 1, 2]), torch.tensor([3, 1, 2]), StatefulSampler()])
def test_set_epoch_stays_out_of_a_sampler_that_may_be_saved(sampler):
    loader = Fabric(accelerator="cpu").setup_dataloader(DataLoader(range(4), sampler=sampler))
    assert loader.sampler is sampler and not hasattr(sampler, "set_epoch")
    assert torch.cat(list(loader)).tolist() == list(sampler)


@on_ranks(["single", "ddp3", "ddp2-gloo", "zero2", "fsdp2", "tp2"])
def test_the_original_is_set_up_again_for_a_second_stage(fabric):
    def stages(net, fabric):
        batches, first = token_batches(6), None
        for stage in range(3):
            if stage == 1 and not shards:
                net.frozen.requires_grad_(True)
                net.blocks.append(copy.deepcopy(tiny_lm(1).blocks[0]))
            model, optimizer = net, sgd(net, 0.1 / (stage + 1))
            if fabric is not None:
                model, optimizer = fabric.setup(net, optimizer)
            first = first or model
            train(first if stage == 2 else model, optimizer, batches[2 * stage : 2 * stage + 2], fabric)
        assert fabric is None or len(list(fabric._engine.registry.grad_syncs)) == 1
        return weights(model)

    shards, net = fabric.strategy.shards_model, tiny_lm()
    assert_close(stages(net, fabric), stages(tiny_lm(), None))
    if shards:
        net.extra = nn.Linear(1, 1)
        with pytest.raises(ConfigError, match="sharded already.*extra"):
            fabric.setup(net)


def test_scaled_gradients_do_not_survive_a_second_set_up():
    fabric, net = Fabric(accelerator="cpu", precision="16-mixed"), nn.Linear(2, 1)
    model, _optimizer = fabric.setup(net, sgd(net))
    with fabric.no_backward_sync(model):
        fabric.backward(model(torch.ones(2)).sum())
    with pytest.raises(UsageError, match="zero_grad"):
        fabric.setup(net)
    net.zero_grad()
    assert fabric.setup(net).module is net


@on_ranks(["ddp3", "ddp3-gloo"])
@pytest.mark.parametrize("kind", [DDPStrategy, ZeROStrategy])
def test_learners_train_beside_an_actor(fabric, kind, tmp_path):
    world = TorchCollective().setup()
    group = world.new_group(ranks=[1, 2])
    batches, expected = token_batches(4), tiny_lm(1)
    train(expected, sgd(expected), batches)
    if world.rank == 0:
        own = Fabric(accelerator="cpu", loggers=CSVLogger(tmp_path))
        own.launch()
        own.log("reward", 1.0)
    else:
        own = Fabric(accelerator="cpu", strategy=kind(process_group=group))
        own.launch()
        assert (own.global_rank, own.world_size) == (world.rank, 3)
        assert (own.data_rank, own.data_world_size) == (world.rank - 1, 2)
        assert torch.cat(list(own.setup_dataloader(DataLoader(range(4))))).tolist() == [world.rank - 1, world.rank + 1]
        for seed, part in ((world.rank, batches[:2]), (9, batches[2:])):
            net = tiny_lm(seed)
            state = dict(zip(("model", "optimizer"), own.setup(net, sgd(net)), strict=True))
            own.resume(tmp_path / "run", state)
            train(*state.values(), part, own)
            own.checkpoint(tmp_path / "run", state, step=1)
        assert_close(weights(net), weights(expected))
        assert own.all_reduce(1, group, "sum") == 2
    own.save(tmp_path / "plain.ckpt", {"writer": world.rank})
    assert own.load(tmp_path / "plain.ckpt") == {"writer": world.rank}


@on_ranks(["ddp2", "ddp2-gloo"])
def test_ranks_take_unequal_steps_in_join(fabric):
    def run(net, stock):
        optimizer = torch.optim.SGD(fabric.to_device(net).parameters(), lr=0.1)
        model = nn.parallel.DistributedDataParallel(net) if stock else fabric.setup(net)
        optimizer = optimizer if stock else fabric.setup_optimizers(optimizer)
        for counts in ((1, 3), (2, 0)):
            with Join([model if stock else model._forward_module]):
                for batch in token_batches(counts[fabric.global_rank], seed=fabric.global_rank):
                    optimizer.zero_grad()
                    loss = lm_loss(model, *fabric.to_device(batch))
                    loss.backward() if stock else fabric.backward(loss)
                    optimizer.step()
        assert stock or model._forward_module.module is net
        return weights(net)

    assert_close(run(tiny_lm(), stock=False), run(tiny_lm(), stock=True))


@on_ranks(["ddp2", "zero2", "slowmo2"])
def test_join_refuses_what_a_finished_rank_would_not_answer(fabric):
    def step(weight=None, **options):
        with model._forward_module.join(**options):
            fabric.backward(model(fabric.to_device(torch.ones(2))).sum(), weight=weight)
            optimizer.step()

    net = nn.Linear(2, 1)
    model, optimizer = fabric.setup(net, sgd(net))
    step(weight=1, enable=False)
    with pytest.raises(UsageError, match=r"Join does not work with backward\(weight=.*in_step"):
        step(weight=1)
    if fabric.strategy.name != "ddp":
        with pytest.raises(UsageError, match=f"Join does not work with strategy='{fabric.strategy.name}'"):
            step()
        return
    step()
    fabric.backward(model(fabric.to_device(torch.ones(2))).sum(), weight=1)  # the Join has ended
    temperature = nn.Parameter(fabric.to_device(torch.ones(())))
    optimizer = fabric.setup_optimizers(torch.optim.SGD([*net.parameters(), temperature]))
    with pytest.raises(UsageError, match="outside the set-up model"):
        step()


@on_ranks(["ddp3"])
def test_torch_collective_runs_on_its_own_group(fabric):
    pair, rank = TorchCollective().create_group(ranks=[1, 2]), fabric.global_rank
    with pytest.raises(UsageError, match="has a group"):
        pair.create_group()
    pair.barrier()
    if rank == 0:
        return
    own = torch.tensor([float(rank)])
    assert (pair.rank, pair.world_size) == (rank - 1, 2)
    assert (pair.all_reduce(own.clone()), pair.all_reduce(own.clone(), "MAX"), pair.broadcast(own + 0, 2)) == (3, 2, 2)
    assert pair.all_gather([own + 0, own + 0], own) == pair.all_gather_object([0, 0], rank) == [1, 2]
    assert pair.scatter_object_list([None], ["a", "b"] if rank == 1 else None, src=1) == ["ab"[rank - 1]]
    assert pair.broadcast_object_list([rank], src=2) == [2]
    assert pair.gather_object(rank, [0, 0] if rank == 2 else None, dst=2) == ([1, 2] if rank == 2 else None)
    assert pair.send(own, dst=2) is None if rank == 1 else pair.recv(own, src=1) == 1
    with pytest.raises(ConfigError, match="op='total'"):
        pair.all_reduce(own, "total")
    pair.monitored_barrier()
    assert pair.teardown().group is dist.group.WORLD


DECOUPLED = """
import os

import torch

from fabric import Fabric
from fabric.loggers import CSVLogger
from fabric.plugins.collectives import TorchCollective
from fabric.strategies import DDPStrategy

assert os.environ["LT_DEVICES"] == "3"
world = TorchCollective().setup(backend="gloo")
learners = world.new_group(ranks=[1, 2])
if world.rank == 0:
    fabric = Fabric(loggers=CSVLogger("logs"))
    world.broadcast_object_list([fabric.logger.log_dir], src=0)
    print(world.broadcast(torch.zeros(1, 1), src=1).item())
else:
    world.broadcast_object_list([None], src=0)
    fabric = Fabric(strategy=DDPStrategy(process_group=learners))
    model = fabric.setup(torch.nn.Linear(1, 1))
    fabric.backward(model(torch.tensor([float(world.rank)])).sum())
    world.broadcast(model.weight.grad, src=1)
world.barrier()
"""


@pytest.mark.slow
def test_ranks_with_roles_construct_their_fabrics_at_different_times(tmp_path):
    (tmp_path / "decoupled.py").write_text(DECOUPLED)
    done = command("run", "--accelerator", "cpu", "--devices", 3, "decoupled.py", cwd=tmp_path)
    assert (done.returncode, done.stdout) == (0, "1.5\n"), done.stderr
