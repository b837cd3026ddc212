"""Iterators that are alive together or made during a pass: fresh orders, an unmoved position and an exact resume."""

import gc
import itertools
import random

import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler, Sampler

from fabric import Fabric
from tests_fabric.helpers.harness import on_ranks
from tests_fabric.helpers.loading import Numbers, Stream, flat, one_pass, rows

pytestmark = pytest.mark.filterwarnings(
    "ignore:A second iterator", "ignore:The saved position is that of", "ignore:An earlier iterator"
)

BUILDERS = {
    "shuffled": lambda: DataLoader(Numbers(48), 8, shuffle=True),
    "distributed": lambda: DataLoader(Numbers(48), 8, sampler=DistributedSampler(Numbers(48), 1, 0)),
    "stream": lambda: DataLoader(Stream(range(48), shuffle=True), 8),
}


def set_up(build=BUILDERS["shuffled"]):
    """A loader, and a function that runs a backward."""
    torch.manual_seed(0)
    fabric = Fabric(accelerator="cpu")
    return fabric.setup_dataloader(build()), lambda: fabric.backward(torch.ones((), requires_grad=True))


def epochs(count, build=BUILDERS["shuffled"]):
    loader, _ = set_up(build)
    return [one_pass(loader) for _ in range(count)]


def place(loader):
    state = loader.state_dict()
    return state["epoch"], state["position"]


def zipped(loader, train):
    for batch, other in zip(loader, loader, strict=False):
        train()
        yield rows(batch), rows(other)


def partner(loader, train):
    for batch in loader:
        other = next(iter(loader))
        train()
        yield rows(batch), rows(other)


def held_partner(loader, train):
    for batch in loader:
        iterator = iter(loader)
        other = next(iterator)
        train()
        yield rows(batch), rows(other)


def evaluation(loader, train):
    for batch in loader:
        train()
        yield rows(batch), flat(one_pass(loader))


LOOPS = [zipped, partner, held_partner, evaluation]


@pytest.mark.parametrize("build", BUILDERS.values(), ids=BUILDERS)
@pytest.mark.parametrize("loop", LOOPS)
def test_side_passes_are_fresh_and_move_nothing(loop, build):
    loader, train = set_up(build)
    others = []
    for epoch, expected in enumerate(epochs(2, build)):
        for step, (batch, other) in enumerate(loop(loader, train)):
            assert batch == expected[step]
            assert place(loader) == (epoch, 8 * (step + 1))
            assert other[:8] != batch or (epoch == step == 0 and loop is not zipped)
            others.append(tuple(other))
    assert len(set(others)) == len(others) == 12


@pytest.mark.parametrize("build", BUILDERS.values(), ids=BUILDERS)
@pytest.mark.parametrize("loop", LOOPS)
def test_a_resumed_run_repeats_the_side_passes(loop, build):
    def run(loader, train):
        return [(pair, loader.state_dict()) for _ in range(loader.epoch, 2) for pair in loop(loader, train)]

    straight = run(*set_up(build))
    for stop in range(1 if loop is zipped else 2, len(straight)):
        loader, train = set_up(build)
        loader.load_state_dict(straight[stop - 1][1])
        assert [pair for pair, _ in run(loader, train)] == [pair for pair, _ in straight[stop:]], stop


def test_an_iterator_made_at_the_first_step_warns_and_leaves_the_loops_order():
    def lazily(loader):
        yield from loader

    loader, _ = set_up()
    with pytest.warns(UserWarning, match="same samples as the first"):
        first, second = zip(*zip(lazily(loader), lazily(loader), strict=False), strict=True)
    first, second = [rows(batch) for batch in first], [rows(batch) for batch in second]
    assert [first, one_pass(loader)] == epochs(2)
    assert sorted(flat(second)) == list(range(48))
    assert all(one != other for one, other in zip(first[1:], second[1:], strict=True))


@pytest.mark.filterwarnings("ignore:This iterator looked like a peek")
def test_training_on_a_side_pass_does_not_move_the_position():
    loader, train = set_up()
    seen, places = [], []
    for batch in loader:
        for _ in itertools.islice(loader, 3):
            train()
        seen.append(rows(batch))
        places.append(place(loader))
    assert [seen, one_pass(loader)] == epochs(2)
    assert places[1:] == [(0, position) for position in range(16, 49, 8)]


@pytest.mark.parametrize("set_epoch", [False, True])
def test_an_abandoned_training_iterator_does_not_hold_the_epochs_back(set_epoch):
    loader, train = set_up()
    abandoned = iter(loader)
    for _ in range(3):
        next(abandoned)
        train()
    if set_epoch:
        loader.set_epoch(1)
    seen = []
    for batch in loader:
        train()
        seen.append(rows(batch))
        if len(seen) == 3:
            state = loader.state_dict()
    assert (loader.epoch, one_pass(loader)) == (2, epochs(3)[2])
    assert sorted(flat(seen)) == list(range(48))
    assert (seen == epochs(2)[1]) == set_epoch

    resumed, _ = set_up()
    resumed.load_state_dict(state)
    assert (resumed.epoch, one_pass(resumed), resumed.epoch) == (1, seen[3:], 2)


def test_a_held_peek_at_a_validation_loader_warns_once_and_lets_go():
    loader, train = set_up()
    next(held := iter(loader))
    train()
    seen = [one_pass(loader)]
    with pytest.warns(UserWarning, match="took one batch and is still open"):
        loader.state_dict()
    train()
    seen.append(one_pass(loader))
    assert (seen, place(loader)) == (epochs(2), (2, 0))
    held.close()
    assert place(loader) == (2, 0)


def two_loaders():
    """Two loaders of one Fabric, and a function that trains for an epoch of the second."""
    torch.manual_seed(0)
    fabric = Fabric(accelerator="cpu")
    first, second = fabric.setup_dataloaders(BUILDERS["shuffled"](), DataLoader(Numbers(4), 2))

    def train_on_second():
        for _ in second:
            fabric.backward(torch.ones((), requires_grad=True))

    return first, train_on_second


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("batches", [1, 2])
def test_a_held_peek_does_not_keep_the_position_while_another_loader_trains(batches):
    validation, train_on_second = two_loaders()
    held = iter(validation)
    for _ in range(batches):
        next(held)
    first_epoch = batches - 1  # a look at two batches is a pass that was cut short
    for epoch in range(first_epoch, 3):
        train_on_second()
        assert one_pass(validation) == epochs(3)[epoch]
        assert place(validation) == (epoch + 1, 0)


def test_an_outer_loop_that_was_taken_for_a_peek_warns_and_keeps_its_position_from_then_on():
    outer, train_on_second = two_loaders()
    places = []
    with pytest.warns(UserWarning, match="the last save has the position of a later pass"):
        for _ in range(2):
            for _ in outer:
                train_on_second()
                one_pass(outer)
                places.append(place(outer))
    assert places[1:] == [(epoch, position) for epoch in range(2) for position in range(8, 49, 8)][1:]


@pytest.mark.parametrize("peek", ["before the load", "after the load", "in each epoch"])
def test_a_program_with_a_held_peek_and_side_passes_resumes_exactly(peek):
    def run(state=None):
        loader, train = set_up()
        held = iter(loader)
        if peek == "before the load":
            next(held)
        if state:
            loader.load_state_dict(state)
        if peek == "after the load":
            next(held)
        result = []
        for _ in range(loader.epoch, 3):
            if peek == "in each epoch":
                next(held := iter(loader))
            result += [(pair, loader.state_dict()) for pair in partner(loader, train)]
        return result

    straight = run()
    assert [batch for (batch, _), _ in straight] == flat(epochs(3))
    for stop in (2, 3, 7, 9):
        assert [pair for pair, _ in run(straight[stop - 1][1])] == [pair for pair, _ in straight[stop:]], stop


@pytest.mark.parametrize("build", BUILDERS.values(), ids=BUILDERS)
def test_a_held_peek_that_is_taken_for_a_loop_costs_one_batch(build):
    loader, train = set_up(build)
    list(partner(loader, train))
    next(held := iter(loader))
    with pytest.warns(UserWarning, match="its first batch came from another shuffle"):
        seen = [batch for batch, _ in partner(loader, train)]
    assert (seen[1:], place(loader)) == (epochs(2, build)[1][1:], (2, 0))
    held.close()
    assert one_pass(loader) == epochs(3, build)[2]


def test_a_loop_that_follows_an_abandoned_training_iterator_warns():
    loader, train = set_up()
    abandoned = iter(loader)
    for _ in itertools.islice(abandoned, 2):
        train()
    with pytest.warns(UserWarning, match="An earlier iterator over this loader was still open"):
        for _ in loader:
            train()


def test_an_iterator_that_waits_for_the_garbage_collector_changes_no_order():
    loader, train = set_up()
    gc.disable()
    try:
        for expected in epochs(2):
            cycle = {"iterator": iter(loader)}
            cycle["itself"] = cycle
            for batch in expected[:3]:
                assert rows(next(cycle["iterator"])) == batch
                train()
    finally:
        gc.enable()


def test_a_side_pass_leaves_a_sampler_that_shuffles_in_place_as_it_was():
    class InPlace(Sampler):
        def __init__(self):
            self.indices = list(range(5000))

        def __iter__(self):
            random.shuffle(self.indices)
            return (self.indices[place] for place in range(5000))

    def build():
        return DataLoader(range(5000), 500, sampler=InPlace())

    loader, train = set_up(build)
    assert [[batch for batch, _ in held_partner(loader, train)] for _ in range(2)] == epochs(2, build)


@on_ranks(["ddp3"])
def test_a_side_pass_on_one_rank_does_not_disturb_the_others(fabric):
    torch.manual_seed(fabric.global_rank)
    loader = fabric.setup_dataloader(DataLoader(Numbers(36), 2, shuffle=True))
    for _ in range(2):
        seen = []
        for step, batch in enumerate(fabric.in_step(loader)):
            fabric.backward(torch.ones((), requires_grad=True))
            seen += rows(batch)
            if step in (0, 2) and fabric.is_global_zero:
                one_pass(loader)
            if step == 4:
                assert sorted(fabric.gather(flat(one_pass(fabric.in_step(loader))))) == list(range(36))
        assert sorted(fabric.gather(seen)) == list(range(36))
