"""Which epoch a loader is in: passes, breaks, peeks and `set_epoch`."""

import copy
import itertools
import pickle
import random

import numpy as np
import pytest
import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, Sampler, Subset

from fabric import Fabric
from fabric.errors import CheckpointError, ConfigError
from tests_fabric.helpers.harness import JOBS, python
from tests_fabric.helpers.loading import Numbers, flat, joined, one_pass, rows, unpadded
from tests_fabric.helpers.stepping import trainer


def set_up(data=None, fabric=None, **options):
    torch.manual_seed(0)
    options = {"shuffle": "sampler" not in options, **options}
    return (fabric or Fabric(accelerator="cpu")).setup_dataloader(DataLoader(data or Numbers(24), 4, **options))


@pytest.fixture
def epochs():
    loader = set_up()
    return [one_pass(loader) for _ in range(5)]


def test_epoch_is_the_pass_under_way_and_then_the_next(epochs):
    loader = set_up()
    for epoch in range(2):
        assert [loader.epoch for _ in loader] == [epoch] * 6
        assert loader.epoch == epoch + 1
    assert len({tuple(flat(epoch)) for epoch in epochs}) == 5


def test_a_break_keeps_the_position_until_a_new_pass(epochs):
    loader = set_up()
    unpadded(loader, 2)
    assert (loader.epoch, loader.state_dict()["position"], len(loader)) == (0, 8, 6)
    assert one_pass(loader) == epochs[1]


def test_a_break_after_training_on_the_first_batch_is_no_peek(epochs):
    fabric = Fabric(accelerator="cpu")
    train = trainer(fabric)
    loader = set_up(fabric=fabric)
    for epoch in range(3):
        for batch in loader:
            assert rows(batch) == epochs[epoch][0]
            train()
            break
        assert loader.state_dict()["position"] == 4


def peek_with_next(loader):
    next(iter(loader))


def peek_and_hold_the_iterator(loader):
    next(held := iter(loader))
    return held


def peek_with_a_loop(loader):
    for _ in loader:
        break


@pytest.mark.parametrize("peek", [peek_with_next, peek_and_hold_the_iterator, peek_with_a_loop])
@pytest.mark.parametrize("set_epoch", [False, True])
def test_a_lone_peek_changes_nothing(epochs, peek, set_epoch):
    fabric = Fabric(accelerator="cpu")
    train = trainer(fabric)
    loader = set_up(fabric=fabric)
    loader.load_state_dict({**unpadded(set_up(), 2)[1]})
    held = []
    for epoch, expected in enumerate([epochs[0][2:], epochs[1], epochs[2]]):
        held.append(peek(loader))
        assert loader.epoch == epoch
        if set_epoch:
            loader.set_epoch(epoch)
        assert [train() or rows(batch) for batch in loader] == expected
        assert loader.state_dict()["position"] == 0


@pytest.mark.parametrize("steps", [2, None])
def test_a_peek_leaves_the_state_as_it_was(epochs, steps):
    loader = set_up()
    _, state = unpadded(loader, steps)
    assert rows(next(iter(loader))) == epochs[1][0]
    assert loader.state_dict() == state
    assert one_pass(loader) == epochs[1]


def test_peeks_in_a_row_get_new_epochs(epochs):
    loader = set_up()
    next(iter(loader))
    assert [rows(next(iter(loader))) for _ in range(5)] == [epoch[0] for epoch in epochs]


@pytest.mark.parametrize("workers", [{}, {"num_workers": 1, "persistent_workers": True}], ids=["none", "persistent"])
@pytest.mark.parametrize("look", [peek_with_next, one_pass])
def test_a_look_in_the_middle_of_a_loop_changes_nothing(epochs, look, workers):
    fabric = Fabric(accelerator="cpu")
    train = trainer(fabric)
    loader, seen = set_up(fabric=fabric, **workers), []
    for batch in loader:
        seen.append(rows(batch))
        train()
        state = loader.state_dict()
        look(loader)
        look(loader)
        assert loader.state_dict() == state
    assert [seen, one_pass(loader)] == epochs[:2]


def test_an_iterator_that_is_never_closed_does_not_hold_the_epoch_back(epochs):
    fabric = Fabric(accelerator="cpu")
    trainer(fabric)
    loader = set_up(fabric=fabric)
    held = iter(loader)
    assert [rows(batch) for batch in itertools.islice(held, 2)] == epochs[0][:2]
    assert [one_pass(loader), one_pass(loader)] == epochs[1:3]


@pytest.mark.slow
def test_an_iterator_that_is_held_at_exit_is_quiet():
    result = python(
        "-c",
        "import torch, fabric\n"
        "loader = fabric.Fabric(accelerator='cpu').setup_dataloader(torch.utils.data.DataLoader(range(9)))\n"
        "next(held := iter(loader))\n"
        "torch.held = held",
    )
    assert result.returncode == 0 and "Traceback" not in result.stderr


def test_a_peek_on_one_rank_does_not_put_it_ahead(epochs):
    def scenario(fabric):
        torch.manual_seed(0)
        loader = fabric.setup_dataloader(DataLoader(Numbers(24), 2, shuffle=True))
        if fabric.is_global_zero:
            next(iter(loader))
        return one_pass(loader) + one_pass(loader)

    assert joined(JOBS["ddp2"].run(scenario)) == epochs[0] + epochs[1]


def test_set_epoch_wins(epochs):
    loader = set_up()
    for epoch in (3, 3, np.int64(1)):
        loader.set_epoch(epoch)
        assert (loader.epoch, one_pass(loader)) == (epoch, epochs[epoch])
    seen = []
    for batch in loader:
        loader.set_epoch(0)
        seen.append(rows(batch))
    assert [seen, one_pass(loader)] == [epochs[2], epochs[0]]
    with pytest.raises(ConfigError, match="epoch=-1"):
        loader.set_epoch(-1)


@pytest.mark.parametrize("on", ["loader", "sampler"])
def test_set_epoch_keeps_a_loaded_position_only_in_its_epoch(on):
    def build():
        loader = set_up(sampler=DistributedSampler(Numbers(24), 1, 0))
        return loader, loader.set_epoch if on == "loader" else loader.sampler.set_epoch

    loader, _ = build()
    expected = [one_pass(loader) for _ in range(3)]
    loader.set_epoch(1)
    _, state = unpadded(loader, 2)
    for epoch, rest in [(1, expected[1][2:]), (2, expected[2]), (0, expected[0])]:
        loader, set_epoch = build()
        loader.load_state_dict(state)
        set_epoch(epoch)
        assert one_pass(loader) == rest


class Told(Numbers):
    """Sample i is i plus 100 times the epoch."""

    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, index):
        return index + 100 * self.epoch


def test_the_users_set_epoch_is_not_overwritten():
    sampler, plain = DistributedSampler(Numbers(24), 1, 0), DistributedSampler(Numbers(24), 1, 0)
    sampler.set_epoch(5)
    loader = set_up(Told(24), sampler=sampler)
    for epoch, told in [(5, False), (9, True), (9, True), (10, False)]:
        plain.set_epoch(epoch)
        if told:
            sampler.set_epoch(epoch)
        assert flat(one_pass(loader)) == [index + 100 * epoch for index in plain]
    for twin in (copy.deepcopy(sampler), pickle.loads(pickle.dumps(sampler))):
        twin.set_epoch(2)
        assert (twin.epoch, loader.epoch) == (2, 11)


@pytest.mark.parametrize(
    "workers", [{}, {"num_workers": 1}, {"num_workers": 1, "persistent_workers": True}], ids=["0", "1", "persistent"]
)
def test_every_layer_hears_the_epoch(workers):
    heard = []

    class Listens:
        def set_epoch(self, epoch):
            heard.append((type(self).__name__, epoch))

    class Inner(Listens, torch.utils.data.SequentialSampler): ...

    class Outer(Listens, BatchSampler): ...

    data = Subset(Told(8), range(4))
    loader = DataLoader(data, batch_sampler=Outer(Inner(data), 4, False), **workers)
    loader = Fabric(accelerator="cpu").setup_dataloader(loader)
    assert [one_pass(loader)[0][0] for _ in range(3)] == [0, 100, 200]
    assert sorted(heard) == [(name, epoch) for name in ("Inner", "Outer") for epoch in range(3)]
    data.dataset.set_epoch(7)
    assert (loader.epoch, one_pass(loader)[0][0]) == (7, 700)


def test_what_a_data_set_draws_in_set_epoch_is_the_same_in_every_worker():
    class Reshuffles(Numbers):
        def set_epoch(self, epoch):
            self.order = random.sample(range(self.size), self.size)

        def __getitem__(self, index):
            return self.order[index]

    before, seen = random.getstate(), []
    for workers in ({}, {"num_workers": 2, "persistent_workers": True}):
        loader = set_up(Reshuffles(24), shuffle=False, **workers)
        seen.append([one_pass(loader), one_pass(loader)])
    assert seen[0] == seen[1] and seen[0][0] != seen[0][1]
    assert random.getstate() == before


@pytest.mark.parametrize("size", [24, 5000])
@pytest.mark.parametrize("kind", [list, np.array])
def test_a_sampler_that_shuffles_in_place_depends_on_the_epoch_alone(kind, size):
    class InPlace(Sampler):
        def __init__(self):
            self.indices = kind(range(size))

        def __iter__(self):
            np.random.shuffle(self.indices)
            return iter(self.indices)

    loader, skipping = (set_up(Numbers(size), sampler=InPlace()) for _ in range(2))
    unpadded(loader, 2)
    skipping.set_epoch(1)
    assert unpadded(loader, 3) == unpadded(skipping, 3)


def test_a_position_in_another_order_is_refused():
    loader = set_up(Numbers(28))
    loader.load_state_dict(unpadded(set_up(), 2)[1])
    with pytest.raises(CheckpointError, match=r"data has changed.*set_epoch\(1\)"):
        one_pass(loader)
    loader.set_epoch(1)
    assert sorted(flat(one_pass(loader))) == list(range(28))


@pytest.mark.parametrize("bad", [{}, [1], {"epoch": 1}])
def test_a_state_that_is_not_a_loaders_changes_nothing(epochs, bad):
    loader = set_up()
    with pytest.raises(CheckpointError, match="not the state of a set-up loader"):
        loader.load_state_dict(bad)
    assert one_pass(loader) == epochs[0]
