"""No sample counts twice, in a step or in a score, however the last batch divides among the ranks."""

import copy
import itertools
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from fabric.errors import UsageError
from tests_fabric.helpers.cases import cases
from tests_fabric.helpers.harness import jobs, on_ranks
from tests_fabric.helpers.loading import flat

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


def data(count):
    return torch.randn(count, 3, generator=torch.Generator().manual_seed(count))


def models(fabric):
    """A set-up model with its optimizer, and a plain copy with its own."""
    model = nn.Sequential(nn.Linear(3, 6), nn.Tanh(), nn.Linear(6, 3))
    generator = torch.Generator().manual_seed(0)  # XLA's ranks are threads, which share the global one
    for parameter in model.parameters():
        nn.init.uniform_(parameter, -0.5, 0.5, generator=generator)
    plain = copy.deepcopy(model)
    model = fabric.setup_module(model)
    optimizer = fabric.setup_optimizers(torch.optim.SGD(model.parameters(), lr=0.5))
    return (model, optimizer), (plain, torch.optim.SGD(plain.parameters(), lr=0.5))


def train(model, optimizer, batches, backward=torch.Tensor.backward):
    for batch in batches:
        optimizer.zero_grad()
        backward(model(batch).square().mean())
        optimizer.step()


def assert_same(fabric, ours, plain):
    weights = fabric.broadcast(fabric.full_state_dict(ours[0]))
    torch.testing.assert_close(dict(weights), dict(plain[0].state_dict()), check_device=False)


def forever(loader):
    while True:
        yield from loader


def loader_of(fabric, count, size, workers=0, **options):
    return fabric.setup_dataloader(DataLoader(data(count), size, num_workers=workers), **options)


@pytest.mark.parametrize("bare", [False, True], ids=["fabric.backward", "loss.backward"])
@on_ranks(["ddp2", "ddp3", "fsdp3"])
def test_training_takes_the_steps_of_one_process(fabric, bare):
    ours, plain = models(fabric)
    ranks, backward = fabric.data_world_size, torch.Tensor.backward if bare else fabric.backward
    ours[0].eval()  # as `from_pretrained` leaves a model
    for count, size in [(7, 2), (11, 2), (7, 1), (1, 2), (19, 3)]:
        loader = loader_of(fabric, count, size)
        for _ in range(2):
            train(*ours, loader, backward)
            train(*plain, data(count).split(size * ranks))
        assert len(loader) == len(data(count).split(size * ranks))
        assert_same(fabric, ours, plain)
        ours[0].train()

    batches = [[0, 1, 2, 3], [4], [5, 6], [7], [8, 9, 10], [11, 12], [13]]
    train(*ours, fabric.setup_dataloader(DataLoader(data(14), batch_sampler=batches)), backward)
    train(*plain, [data(14)[flat(batches[start : start + ranks])] for start in range(0, 7, ranks)])
    assert_same(fabric, ours, plain)


@on_ranks(["ddp3", "fsdp3"])
def test_an_evaluation_sees_each_sample_once_or_is_refused(fabric):
    (model, optimizer), _ = models(fabric)
    train(model, optimizer, [data(2).to(fabric.device)], fabric.backward)

    def seen(count, size, gather_each=False, drop_padding=False, wrap=iter):
        loader, kept = fabric.setup_dataloader(DataLoader(range(count), size)), []
        for batch in wrap(loader):
            with torch.no_grad():
                model(data(count).to(fabric.device)[batch])
            own = batch.tolist()[: len(batch) - loader.padding] if drop_padding else batch.tolist()
            kept += fabric.gather(own) if gather_each else own
        return sorted(kept if gather_each else fabric.gather(kept))

    assert seen(13, 2, gather_each=True) == list(range(13))  # in training mode, which the first step shows to be none
    model.eval()
    for count, size in [(7, 2), (11, 2), (4, 8)]:
        assert seen(count, size, gather_each=True) == seen(count, size, wrap=fabric.in_step) == list(range(count))
    for count in (7, 2):
        assert seen(count, 1, drop_padding=True) == list(range(count))
        if fabric.strategy.shards_model:
            with pytest.raises(UsageError, match=r"only \d of 3 ranks.*loader.padding"):
                seen(count, 1)
        else:
            assert seen(count, 1) == list(range(count))
    assert seen(7, 1, gather_each=True, drop_padding=True) == list(range(7))
    for options in ({"gather_each": True}, {"wrap": fabric.in_step}):
        with pytest.raises(UsageError, match="loader.padding"):
            seen(7, 1, **options)
    with pytest.raises(UsageError, match="loader.padding"):
        seen(2, 1, wrap=fabric.in_step)


@on_ranks(["ddp3"])
def test_a_validation_in_a_step_with_repeats_gathers_all_its_samples(fabric):
    (model, optimizer), _ = models(fabric)
    held_out = fabric.setup_dataloader(DataLoader(range(5), 2))
    for batch in loader_of(fabric, 4, 1):
        trained_on = fabric.gather(batch)
        with torch.no_grad():
            seen = [(own, fabric.gather(own)) for own in held_out]
        assert seen[0][1].tolist() == fabric.gather(seen[0][0]).tolist() == list(range(5))
        train(model, optimizer, [batch], fabric.backward)
    assert len(trained_on) == 1


def _trains_as_plain(fabric, loop):
    ours, plain = models(fabric)
    loop(fabric, ours, plain)
    assert_same(fabric, ours, plain)


def evaluations_inside_the_loop(fabric, ours, plain):
    held_out = loader_of(fabric, 4, 2)

    def with_evaluations(loader):
        for batch in loader:
            list(loader_of(fabric, 11, 2))
            with torch.no_grad():
                list(held_out)
            next(iter(held_out))
            yield batch

    next(held := iter(loader_of(fabric, 5, 2)))
    train(*ours, with_evaluations(loader_of(fabric, 10, 2)), fabric.backward)
    held.close()
    train(*plain, data(10).split(6))


def zipped_twins(fabric, ours, plain):
    twins = loader_of(fabric, 10, 2), loader_of(fabric, 10, 2)
    train(*ours, (torch.cat(pair) for pair in zip(*twins, strict=False)), fabric.backward)
    train(*plain, data(10).split(6))


def evaluation_on_the_training_data(fabric, ours, plain):
    loader = loader_of(fabric, 10, 2)
    for _ in range(2):
        train(*ours, loader, fabric.backward)
        train(*plain, data(10).split(6))
        list(loader)  # with `no_grad` inside its loop


def loop_left_at_an_uneven_batch(fabric, ours, plain):
    """Neither that nor a peek weights what comes after it."""
    loader = loader_of(fabric, 4, 2)
    with torch.no_grad():
        list(loader)
    train(*ours, itertools.islice(loader, 1), fabric.backward)
    next(iter(loader))
    train(*ours, [data(3)[fabric.global_rank :: 3].to(fabric.device)], fabric.backward)
    train(*plain, [data(4), data(3)])


@cases([evaluations_inside_the_loop, zipped_twins, evaluation_on_the_training_data, loop_left_at_an_uneven_batch])
@jobs(["ddp3"])
def test_a_share_belongs_to_its_batch_alone(job, case):
    case.run(job, _trains_as_plain)


@on_ranks(["ddp3"])
def test_a_validation_before_training_weights_no_later_batch(fabric):
    ours, plain = models(fabric)
    ours[0].eval()
    list(loader_of(fabric, 11, 2))
    ours[0].train()
    train(*ours, [data(3)[fabric.global_rank :: 3].to(fabric.device)], fabric.backward)
    train(*plain, [data(3)])
    assert_same(fabric, ours, plain)


@on_ranks(["ddp3"])
def test_no_rank_ends_the_training_iterator_early(fabric):
    ours, _ = models(fabric)
    batches = forever(loader_of(fabric, 7, 1))
    train(*ours, [next(batches)], fabric.backward)
    with torch.no_grad(), pytest.raises(UsageError, match="loader.padding"):
        next(batches), next(batches)


def windows(loader):
    batches = iter(loader)
    while window := list(itertools.islice(batches, 2)):
        yield window


def in_windows(loader):
    return itertools.chain.from_iterable(windows(loader))


def ahead(loader):
    batches = iter(loader)
    current = next(batches)
    for following in batches:
        yield current
        current = following
    yield current


def _uneven_batch_alone_in_its_window(fabric, ours, plain):
    train(*ours, in_windows(loader_of(fabric, 25, 2)), fabric.backward)
    train(*plain, data(25).split(6))


def _weighted_windows(fabric, ours, plain):
    model, optimizer = ours
    for window in windows(loader_of(fabric, 22, 2)):
        optimizer.zero_grad()
        for batch in window:
            fabric.backward(model(batch).square().mean(), weight=len(batch))
        optimizer.step()
    train(*plain, data(22).split(12))


def _refuse_batches(fabric, batches):
    ours, _ = models(fabric)
    with pytest.raises(UsageError, match="holds several batches.*weight=.*drop_last=True"):
        train(*ours, batches(lambda count: loader_of(fabric, count, 2)), fabric.backward)


def _refuse_a_weighted_repeat(fabric):
    (model, _), _ = models(fabric)
    with pytest.raises(UsageError, match="holds several batches"):
        for batch in in_windows(loader_of(fabric, 19, 2)):  # the last is a repeat
            fabric.backward(model(batch).mean(), weight=len(batch))


AMBIGUOUS_BATCHES = {
    "windows": lambda loader: in_windows(loader(22)),
    "one ahead": lambda loader: ahead(loader(22)),
    "one ahead across epochs": lambda loader: itertools.islice(ahead(forever(loader(22))), 6),
    "list": lambda loader: list(loader(22)),
    "zip of two lengths": lambda loader: map(torch.cat, zip(loader(16), loader(24), strict=False)),
}


HOLDING_LOOPS = {
    "right: uneven batch alone in its window": partial(_trains_as_plain, loop=_uneven_batch_alone_in_its_window),
    "right: weighted windows": partial(_trains_as_plain, loop=_weighted_windows),
    **{f"refused: {name}": partial(_refuse_batches, batches=batches) for name, batches in AMBIGUOUS_BATCHES.items()},
    "refused: weighted window with a repeat": _refuse_a_weighted_repeat,
}


@cases(HOLDING_LOOPS)
@jobs(["ddp3"])
def test_a_loop_that_holds_several_batches_is_right_or_refused(job, case):
    case.run(job)


@pytest.mark.parametrize("workers", [0, 1])
@on_ranks(["ddp3"])
def test_a_resumed_pass_is_cut_as_it_would_have_been(fabric, workers):
    (model, optimizer), _ = models(fabric)

    def run(state=None):
        loader, steps = loader_of(fabric, 13, 2, workers), []
        if state:
            loader.load_state_dict(state)
        for batch in loader:
            train(model, optimizer, [batch], fabric.backward)
            steps.append((batch.tolist(), loader.padding, loader.state_dict()))
        return steps

    model.eval()  # as `from_pretrained` leaves a model
    straight = run()
    for stop in (1, 2):
        assert run(straight[stop - 1][2]) == straight[stop:]
