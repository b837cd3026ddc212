"""Iterators that are alive together or made during a pass: fresh orders, an unmoved position and an exact resume."""

import itertools
import random

import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler, Sampler

from fabric import Fabric
from fabric.errors import MismatchError, UsageError
from tests_fabric.helpers.harness import on_ranks
from tests_fabric.helpers.loading import Numbers, Stream, flat, one_pass, rows
from tests_fabric.helpers.stepping import trainer

BUILDERS = {
    "shuffled": lambda: DataLoader(Numbers(48), 8, shuffle=True),
    "distributed": lambda: DataLoader(Numbers(48), 8, sampler=DistributedSampler(Numbers(48), 1, 0)),
    "stream": lambda: DataLoader(Stream(range(48), shuffle=True), 8),
}


def set_up(build=BUILDERS["shuffled"]):
    """A loader, and a function that takes a training step."""
    torch.manual_seed(0)
    fabric = Fabric(accelerator="cpu")
    return fabric.setup_dataloader(build()), trainer(fabric)


def epochs(count, build=BUILDERS["shuffled"]):
    loader, _ = set_up(build)
    return [one_pass(loader) for _ in range(count)]


def place(loader):
    state = loader.state_dict()
    return state["epoch"], state["position"]


def partner(loader, train):
    for batch in loader:
        with torch.no_grad():
            other = next(iter(loader))
        train()
        yield rows(batch), rows(other)


def held_look(loader, train):
    for batch in loader:
        train()
        other = next(_held := iter(loader))
        yield rows(batch), rows(other)


def evaluation_first(loader, train):
    for batch in loader:
        with torch.no_grad():
            seen = flat(one_pass(loader))
        train()
        yield rows(batch), seen


def evaluation(loader, train):
    for batch in loader:
        train()
        yield rows(batch), flat(one_pass(loader))


LOOPS = [partner, held_look, evaluation_first, evaluation]


@pytest.mark.parametrize("build", BUILDERS.values(), ids=BUILDERS)
@pytest.mark.parametrize("loop", LOOPS)
def test_side_passes_are_fresh_and_move_nothing(loop, build):
    loader, train = set_up(build)
    others = []
    for epoch, expected in enumerate(epochs(2, build)):
        for step, (batch, other) in enumerate(loop(loader, train)):
            assert batch == expected[step]
            assert place(loader) == (epoch, 8 * (step + 1))
            assert other[:8] != batch or (step == 0 and loop in (partner, evaluation_first))
            others.append(tuple(other))
    assert len(set(others)) == len(others) == 12


@pytest.mark.parametrize("build", BUILDERS.values(), ids=BUILDERS)
@pytest.mark.parametrize("loop", LOOPS)
def test_a_resumed_run_repeats_the_side_passes(loop, build):
    def run(loader, train):
        return [(pair, loader.state_dict()) for _ in range(loader.epoch, 2) for pair in loop(loader, train)]

    straight = run(*set_up(build))
    for stop in range(1, len(straight)):
        loader, train = set_up(build)
        loader.load_state_dict(straight[stop - 1][1])
        assert [pair for pair, _ in run(loader, train)] == [pair for pair, _ in straight[stop:]], stop


@pytest.mark.parametrize("trains", [False, True])
def test_iterators_that_are_read_in_turns_are_refused(trains):
    loader, train = set_up()
    with pytest.raises(UsageError, match=r"zip\(loader, loader\).*second loader"):
        for _ in zip(loader, loader, strict=False):
            if trains:
                train()


def test_a_loop_that_restarts_its_iterator_runs_through_the_epochs_and_resumes():
    def run(steps, state=None):
        loader, train = set_up()
        if state:
            loader.load_state_dict(state)
        batches, result = iter(loader), []
        for _ in range(steps):
            try:
                batch = next(batches)
            except StopIteration:
                batches = iter(loader)
                batch = next(batches)
            train()
            result.append((rows(batch), loader.state_dict()))
        return result

    straight = run(18)
    assert [batch for batch, _ in straight] == flat(epochs(3))
    for stop in (1, 6, 7):
        assert run(18 - stop, straight[stop - 1][1]) == straight[stop:]


@pytest.mark.parametrize("set_epoch", [False, True])
def test_a_loop_after_an_abandoned_training_iterator_needs_set_epoch(set_epoch):
    loader, train = set_up()
    for _ in itertools.islice(abandoned := iter(loader), 3):
        train()
    if set_epoch:
        loader.set_epoch(1)
        assert [train() or rows(batch) for batch in loader] == epochs(2)[1]
    else:
        with pytest.raises(UsageError, match="delete it, or call loader.set_epoch.*second loader"):
            [train() for _ in loader]
    abandoned.close()
    assert place(loader) == ((2, 0) if set_epoch else (0, 24))


def test_a_side_iterator_that_lasts_several_steps_is_refused():
    loader, train = set_up()
    other = None
    with pytest.raises(UsageError, match="second loader"):
        for _ in loader:
            train()
            next(other := other or iter(loader))


@pytest.mark.parametrize("batches", [1, 2])
def test_a_held_peek_gets_none_of_another_loaders_steps(batches):
    torch.manual_seed(0)
    fabric = Fabric(accelerator="cpu")
    validation, training = fabric.setup_dataloaders(BUILDERS["shuffled"](), DataLoader(Numbers(4), 2))
    train = trainer(fabric)
    list(itertools.islice(held := iter(validation), batches))
    for epoch in range(batches - 1, 3):  # a look at two batches is a pass that was cut short
        for _ in training:
            train()
        train()  # as for the rest of an accumulation
        assert (one_pass(validation), place(validation)) == (epochs(3)[epoch], (epoch + 1, 0))
    held.close()
    assert place(validation) == (3, 0)


def test_a_held_peek_that_is_read_again_moves_nothing():
    loader, train = set_up()
    next(held := iter(loader))
    for epoch, expected in enumerate(epochs(2)):
        for step, batch in enumerate(loader):
            train()
            assert (rows(batch), place(loader)) == (expected[step], (epoch, 8 * (step + 1)))
        next(held)
        assert place(loader) == (epoch + 1, 0)


@pytest.mark.parametrize("saves", [False, True])
def test_an_evaluation_before_the_first_step_moves_nothing_or_is_refused(saves):
    loader, train = set_up()
    batches = iter(loader)
    first = rows(next(batches))
    one_pass(loader)
    if saves:
        loader.state_dict()
    train()
    assert place(loader) == (0, 8)
    if saves:
        with pytest.raises(UsageError, match="last save.*second loader"):
            next(batches)
    else:
        assert ([first, rows(next(batches))], place(loader)) == (epochs(1)[0][:2], (0, 16))


def test_an_evaluation_between_the_first_micro_batches_moves_nothing():
    loader, train = set_up()
    list(itertools.islice(batches := iter(loader), 2))
    one_pass(loader)
    train()
    assert (place(loader), one_pass(batches), place(loader)) == ((0, 16), epochs(1)[0][2:], (1, 0))


def test_a_loop_that_loads_a_state_and_goes_on_keeps_its_place():
    loader, train = set_up()
    start = loader.state_dict()
    for step, _ in enumerate(loader, 1):
        train()
        assert place(loader) == (0, 8 * step)
        loader.load_state_dict(start)
    assert place(loader) == (1, 0)


def test_a_pass_that_was_cut_short_by_a_resume_is_refused():
    loader, train = set_up()
    for _ in itertools.islice(loader, 2):
        train()
    loader.load_state_dict(loader.state_dict())
    with pytest.raises(UsageError, match="mid-epoch.*second loader"):
        for _ in loader:
            one_pass(loader)
            train()


@pytest.mark.parametrize("peeks_again", [False, True])
def test_a_save_after_a_held_peek_skips_no_batch(peeks_again):
    loader, train = set_up()
    for epoch, expected in enumerate(epochs(2)):
        next(held := iter(loader))
        if peeks_again:
            next(iter(loader))
        assert place(loader) == (epoch, 0)
        assert [train() or rows(batch) for batch in loader] == expected
        held.close()


def test_a_first_micro_batch_is_consumed():
    fabric = Fabric(accelerator="cpu")
    model = torch.nn.Linear(1, 1)
    model, _optimizer = fabric.setup(model, torch.optim.SGD(model.parameters()))
    loader = fabric.setup_dataloader(BUILDERS["shuffled"]())
    next(_batches := iter(loader))
    model(torch.ones(1)).sum().backward()
    assert place(loader) == (0, 8)


def test_zipped_loaders_are_both_saved_at_their_first_step():
    fabric = Fabric(accelerator="cpu")
    train, loaders = trainer(fabric), fabric.setup_dataloaders(BUILDERS["shuffled"](), BUILDERS["shuffled"]())
    for step, _ in enumerate(zip(*loaders, strict=True), 1):
        train()
        if step > 1:
            one_pass(loaders[0])
        assert list(map(place, loaders)) == [(0, 8 * step)] * 2


def test_older_states_resume_at_their_position():
    loader, train = set_up()
    straight = [(train() or rows(batch), loader.state_dict()) for batch in loader]
    older_keys = {"history": {"has_side_passes": True}, "companions": [{"epoch": 0, "position": 24, "order": [0, 5]}]}
    loader.load_state_dict(straight[2][1] | older_keys)
    assert one_pass(loader) == [batch for batch, _ in straight[3:]]

    # A side pass that was trained on used to become the next epoch, in an order of its own.
    loader.load_state_dict({**straight[0][1], "epoch": 1, "position": 0, "order": [0, 5]})
    straight = [(train() or rows(batch), loader.state_dict()) for batch in loader]
    assert [batch for batch, _ in straight] not in epochs(2)
    loader.load_state_dict(straight[2][1])
    assert (one_pass(loader), loader.epoch) == ([batch for batch, _ in straight[3:]], 2)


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
    assert [[batch for batch, _ in held_look(loader, train)] for _ in range(2)] == epochs(2, build)


@on_ranks(["ddp3"])
def test_a_side_pass_on_one_rank_does_not_disturb_the_others(fabric):
    torch.manual_seed(fabric.global_rank)
    loader, train = fabric.setup_dataloader(DataLoader(Numbers(36), 2, shuffle=True)), trainer(fabric)
    for _ in range(2):
        seen = []
        for step, batch in enumerate(fabric.in_step(loader)):
            train()
            seen += rows(batch)
            if step in (0, 2) and fabric.is_global_zero:
                one_pass(loader)
            if step == 4:
                assert sorted(fabric.gather(flat(one_pass(fabric.in_step(loader))))) == list(range(36))
        assert sorted(fabric.gather(seen)) == list(range(36))


@on_ranks(["ddp3"])
def test_peeks_that_one_rank_keeps_do_not_change_its_shards(fabric):
    train = trainer(fabric)
    loaders = fabric.setup_dataloaders(*(DataLoader(Numbers(18), 2, shuffle=True) for _ in range(2)))
    held = list(map(iter, loaders)) if fabric.is_global_zero else []
    list(map(next, held))

    def evaluate(loader):
        with torch.no_grad():
            assert sorted(fabric.gather(flat(one_pass(loader)))) == list(range(18))

    evaluate(loaders[0])
    for epoch in range(2):
        seen = []
        for batch in loaders[0]:
            train()
            seen += rows(batch)
            evaluate(loaders[1])
        assert sorted(fabric.gather(seen)) == list(range(18))
        assert list(map(place, loaders)) == [(epoch + 2, 0), (3 * epoch + 3, 0)]


@on_ranks(["ddp2"])
def test_ranks_that_train_on_different_epochs_are_refused(fabric):
    train = trainer(fabric)

    def is_refused(look, shuffle=True, set_epoch=False):
        loader, refused = fabric.setup_dataloader(DataLoader(Numbers(24), 2, shuffle=shuffle)), False
        if fabric.is_global_zero:
            look(loader)
        if set_epoch:
            loader.set_epoch(0)
        next(batches := iter(loader))
        train()
        try:
            next(batches)
        except MismatchError as error:
            refused = "set_epoch" in str(error)
        return any(fabric.gather([refused]))

    for look in (one_pass, lambda loader: (next(iter(loader)), next(iter(loader)))):
        assert is_refused(look)
        assert not is_refused(look, set_epoch=True) and not is_refused(look, shuffle=False)
