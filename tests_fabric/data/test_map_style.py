"""Map-style data on real ranks: one global order, dealt out, with each sample once."""

import functools
import gc
import itertools
import multiprocessing
import random

import numpy as np
import pytest
import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    RandomSampler,
    Sampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from fabric import Fabric
from fabric.errors import CheckpointError, ConfigError, MismatchError, UsageError
from tests_fabric.helpers.cases import cases
from tests_fabric.helpers.harness import JOBS, jobs, on_ranks
from tests_fabric.helpers.loading import Noisy, Numbers, Stream, flat, joined, one_pass, rows, unpadded

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


class OwnGenerators(Sampler):
    """Draws on every kind of generator, its own and the global ones, and has no length."""

    def __init__(self):
        self.python, self.numpy = random.Random(), np.random.default_rng()

    def __iter__(self):
        keys = [self.python.random() + self.numpy.random() + random.random() + np.random.rand() for _ in range(36)]
        yield from np.argsort(keys)


class Named(BatchSampler):
    def __init__(self, name, sampler, size):
        super().__init__(sampler, size, drop_last=False)
        self.name = name


class Negating(DataLoader):
    """Has a constructor and an `__iter__` of its own."""

    built = 0

    def __init__(self, size, factor):
        super().__init__(Numbers(36), size, shuffle=True)
        self.factor = factor
        Negating.built += 1

    def __iter__(self):
        for batch in super().__iter__():
            yield batch * self.factor


def weighted():
    return WeightedRandomSampler([0] * 14 + [1] * 36, 36, replacement=False)


ALL, SOME = list(range(36)), list(range(14, 50))
KINDS = {
    "sequential": (lambda size: DataLoader(Numbers(36), size), ALL),
    "shuffled": (lambda size: DataLoader(Numbers(36), size, shuffle=True), ALL),
    "weighted": (lambda size: DataLoader(Numbers(50), size, sampler=weighted()), SOME),
    "subset": (lambda size: DataLoader(Numbers(50), size, sampler=SubsetRandomSampler(SOME)), SOME),
    "list": (lambda size: DataLoader(Numbers(50), size, sampler=SOME[::-1]), SOME),
    "own generators": (lambda size: DataLoader(Numbers(36), size, sampler=OwnGenerators()), ALL),
    "batch sampler": (lambda size: DataLoader(Numbers(50), batch_sampler=BatchSampler(weighted(), size, False)), SOME),
    "its subclass": (lambda size: DataLoader(Numbers(50), batch_sampler=Named("a", weighted(), size)), SOME),
    "as sampler": (
        lambda size: DataLoader(torch.arange(50), None, sampler=BatchSampler(weighted(), size, False)),
        SOME,
    ),
    "loader subclass": (lambda size: Negating(size, -1), list(range(-35, 1))),
}


def read_every_kind(fabric):
    """Two epochs and a resumed third. Ranks are seeded apart, and draw between the batches."""
    result = {}
    for name, (build, _) in KINDS.items():
        fabric.seed_everything(fabric.global_rank)
        loader = fabric.setup_dataloader(build(6 // fabric.world_size))
        result[name] = [rows(batch) for _ in range(2) for batch in loader if torch.rand(fabric.global_rank + 1).numel()]
        begun, state = unpadded(loader, 2)
        fabric.seed_everything(99)
        loader = fabric.setup_dataloader(build(6 // fabric.world_size))
        loader.load_state_dict(state)
        result[name] += begun + one_pass(loader)
    return result


@jobs(["ddp2", "ddp3"])
def test_ranks_see_the_batches_of_one_process(job):
    (alone,), ranks = JOBS["single"].run(read_every_kind), job.run(read_every_kind)
    for name, (_, samples) in KINDS.items():
        assert joined(own[name] for own in ranks) == alone[name], name
        assert {len(batch) for own in ranks for batch in own[name]} == {6 // job.ranks}, name
        epochs = [flat(alone[name][start : start + 6]) for start in (0, 6, 12)]
        assert [sorted(epoch) for epoch in epochs] == [samples] * 3, name
        assert (epochs[0] == epochs[1]) == (name in ("sequential", "list")), name


def test_the_order_comes_from_the_seed_the_loaders_place_and_the_epoch():
    def orders(seed, generator=None, draws=0):
        torch.manual_seed(seed)
        torch.rand(draws)
        generator = generator and torch.Generator().manual_seed(generator)
        loaders = [DataLoader(Numbers(30), 30, shuffle=True, generator=generator) for _ in range(2)]
        loaders = Fabric(accelerator="cpu").setup_dataloaders(*loaders)
        torch.manual_seed(draws)
        return [tuple(flat(one_pass(loader))) for loader in loaders for _ in range(2)]

    assert orders(1) == orders(1, draws=5)
    assert orders(1, generator=7) == orders(2, generator=7)
    assert len({*orders(1), *orders(2), *orders(1, generator=7)}) == 12


@pytest.mark.parametrize("workers", [0, 1])
def test_the_order_draws_nothing_from_the_loops_random_state(workers):
    def draws():
        return torch.rand(1).item(), np.random.randn(), random.random()

    def after(action):
        Fabric.seed_everything(0)
        draws()
        action()
        return draws()

    loader = DataLoader(Numbers(36), 9, sampler=OwnGenerators(), num_workers=workers)
    assert after(lambda: one_pass(Fabric(accelerator="cpu").setup_dataloader(loader))) == after(lambda: None)


def test_the_users_loader_is_neither_rebuilt_nor_changed():
    users = Negating(4, 2)
    built, fields = Negating.built, dict(vars(users))
    loader = Fabric(accelerator="cpu").setup_dataloader(users)
    loader.factor = 3
    assert max(flat(one_pass(loader))) == 105
    assert Negating.built == built and vars(users) == fields
    assert (loader.batch_size, loader.dataset, loader.sampler) == (4, users.dataset, users.sampler)


def property_cases():
    draw = random.Random(0)
    known = [(101, 8), (7, 2), (7, 1), (1, 4), (0, 2), (13, 4)]
    for count, size in known + [(draw.randint(1, 40), draw.randint(1, 5)) for _ in range(15)]:
        for drop_last, exact in itertools.product([False, True], [None, False, True]):
            yield count, size, drop_last, exact, draw.randint(1, max(1, count // (3 * size))), draw.randint(1, 5)


def stop_each_case(fabric):
    torch.manual_seed(0)
    for count, size, drop_last, exact, stop, _ in property_cases():
        loader = DataLoader(Numbers(count), size, shuffle=count > 0, drop_last=drop_last)
        loader = fabric.setup_dataloader(loader, exact=exact)
        yield len(loader), unpadded(loader)[0], *unpadded(loader, stop)


def resume_each_case(fabric, states):
    for (count, _, _, exact, _, size), state in zip(property_cases(), states, strict=True):
        loader = fabric.setup_dataloader(DataLoader(Numbers(count), size, shuffle=count > 0), exact=exact)
        loader.load_state_dict(state)
        yield unpadded(loader)[0]


@pytest.mark.parametrize(("first", "then"), [("single", "ddp3"), ("ddp2", "single"), ("ddp3", "ddp2")])
def test_each_sample_once_and_again_after_a_resume_on_other_ranks_and_batch_size(first, then):
    ranks = JOBS[first].ranks
    stopped = JOBS[first].run(lambda fabric: list(stop_each_case(fabric)))
    resumed = JOBS[then].run(lambda fabric: list(resume_each_case(fabric, [case[-1] for case in stopped[0]])))
    for number, (count, size, drop_last, exact, _, _) in enumerate(property_cases()):
        lengths, whole, begun, _ = zip(*(own[number] for own in stopped), strict=True)
        seen = flat(joined(whole))
        assert len(set(seen)) == len(seen) == count - drop_last * (count % (ranks * size))
        assert list(lengths) == [len(own) for own in whole] or (exact is None and count < ranks)
        assert len(set(lengths)) == 1 or (exact and (size == 1 or count < ranks))
        assert sorted(flat(joined(begun) + joined(own[number] for own in resumed))) == list(range(count))


@on_ranks(["ddp3"])
def test_exact_false_pads_with_the_fewest_repeats(fabric):
    loader = fabric.setup_dataloader(DataLoader(Numbers(13), 3), exact=False)
    last = [(rows(batch), loader.padding) for batch in loader][-1]
    assert last == [([9, 10], 0), ([11, 12], 0), ([0, 1], 2)][fabric.global_rank]


class Buckets:
    """A batch sampler that is no BatchSampler, has batches of unequal sizes, and refills one list."""

    def __init__(self, sizes):
        self.sizes = sizes

    def __len__(self):
        return len(self.sizes)

    def __iter__(self):
        order, batch = iter(torch.randperm(sum(self.sizes)).tolist()), []
        for size in self.sizes:
            batch[:] = itertools.islice(order, size)
            yield batch


@pytest.mark.parametrize("exact", [None, False, True])
@jobs(["ddp2", "ddp3"])
def test_a_custom_batch_sampler_gives_every_nth_batch(job, exact):
    def scenario(fabric):
        torch.manual_seed(0)
        loader = DataLoader(Numbers(25), batch_sampler=Buckets([5, 1, 4, 2, 6, 3, 4]))
        loader = fabric.setup_dataloader(loader, exact=exact)
        return len(loader), unpadded(loader)[0]

    ((_, alone),), ranks = JOBS["single"].run(scenario), job.run(scenario)
    assert sorted(flat(alone)) == list(range(25))
    assert flat(joined(own for _, own in ranks)) == flat(alone)
    for rank, (length, own) in enumerate(ranks):
        assert length == len(own) == -(-7 // job.ranks)
        assert all(own) if exact is not False else list(filter(None, own)) == alone[rank :: job.ranks]


@on_ranks(["ddp3"])
def test_samples_that_are_batches_already(fabric):
    for workers in (0, 1):
        loader = fabric.setup_dataloader(DataLoader(torch.arange(14).view(7, 2), None, num_workers=workers), exact=True)
        assert one_pass(loader) == torch.arange(14).view(7, 2)[fabric.global_rank :: 3].tolist()


@on_ranks(["ddp2", "ddp3"])
def test_a_distributed_sampler_is_not_split_twice(fabric):
    for count, drop_last in itertools.product([24, 23], [False, True]):
        data = Numbers(count)
        plain, users = (DistributedSampler(data, seed=3, drop_last=drop_last) for _ in range(2))
        loader = fabric.setup_dataloader(DataLoader(data, 5, sampler=users), exact=False)
        for epoch in range(2):
            plain.set_epoch(epoch)
            assert one_pass(loader) == one_pass(DataLoader(data, 5, sampler=plain))
    loader = fabric.setup_dataloader(DataLoader(data, 5, sampler=DistributedSampler(data)))
    assert sorted(fabric.gather(flat(one_pass(loader)))) == list(range(23))


class OwnSplit(Sampler):
    def __init__(self, rank, world_size):
        self.rank, self.world_size = rank, world_size

    def __iter__(self):
        return iter(range(self.rank, 24, self.world_size))


def own_split(fabric):
    return fabric.setup_dataloader(DataLoader(Numbers(24), 2, sampler=OwnSplit(fabric.global_rank, fabric.world_size)))


def left_whole(fabric):
    loader = DataLoader(range(fabric.global_rank, 24, fabric.world_size), 2)
    return fabric.setup_dataloader(loader, use_distributed_sampler=False)


@pytest.mark.parametrize("build", [own_split, left_whole])
def test_data_that_is_split_already_resumes_on_as_many_ranks_only(build, tmp_path):
    def stop(fabric):
        loader = build(fabric)
        begun, _ = unpadded(loader, 2)
        fabric.save(tmp_path / "within", {"loader": loader})
        again = build(fabric)
        fabric.load(tmp_path / "within", {"loader": again})
        assert flat(begun + one_pass(again)) == list(range(fabric.global_rank, 24, 2))
        fabric.save(tmp_path / "after", {"loader": again})

    def go_on(fabric):
        loader = build(fabric)
        with pytest.raises(CheckpointError, match="same number of ranks"):
            fabric.load(tmp_path / "within", {"loader": loader})
        fabric.load(tmp_path / "after", {"loader": loader})
        assert (loader.epoch, len(one_pass(loader))) == (1, 4)

    JOBS["ddp2"].run(stop)
    JOBS["ddp3"].run(go_on)


def lengths_differ(fabric):
    with pytest.raises(MismatchError, match="has 9 items"):
        fabric.setup_dataloader(DataLoader(Numbers(8 + fabric.global_rank), 2))


def batch_sizes_differ(fabric):
    with pytest.raises(MismatchError, match="batch_size=3"):
        fabric.setup_dataloader(DataLoader(Numbers(8), 2 + fabric.global_rank))


def orders_differ(fabric):
    with pytest.raises(MismatchError, match=r"begins \[1, 2, 3, 4\]"):
        fabric.setup_dataloader(DataLoader(Numbers(8), 2, sampler=[fabric.global_rank, 2, 3, 4]))


def exact_with_a_split_of_its_own(fabric):
    with pytest.raises(ConfigError, match="exact=True.*OwnSplit"):
        fabric.setup_dataloader(DataLoader(Numbers(24), sampler=OwnSplit(fabric.global_rank, 2)), exact=True)


def out_of_order(fabric):
    with pytest.raises(ConfigError, match="in_order=False"):
        fabric.setup_dataloader(DataLoader(Numbers(8), num_workers=1, in_order=False))


def ignores_its_sampler(fabric):
    class IgnoresItsSampler(DataLoader):
        def __iter__(self):
            return iter(torch.arange(8).view(4, 2))

    with pytest.raises(UsageError, match="IgnoresItsSampler.*use_distributed_sampler=False"):
        one_pass(fabric.setup_dataloader(IgnoresItsSampler(Numbers(8))))
    loader = fabric.setup_dataloader(IgnoresItsSampler(Numbers(8)), use_distributed_sampler=False)
    loader.load_state_dict(unpadded(loader)[1])
    assert flat(one_pass(loader)) == list(range(8))


@cases(
    [
        lengths_differ,
        batch_sizes_differ,
        orders_differ,
        exact_with_a_split_of_its_own,
        out_of_order,
        ignores_its_sampler,
    ]
)
@jobs(["ddp2"])
def test_loaders_that_cannot_be_split_are_refused(job, case):
    case.run(job)


def test_what_is_not_a_fresh_loader_is_refused():
    fabric = Fabric(accelerator="cpu")
    with pytest.raises(ConfigError, match="got a Numbers"):
        fabric.setup_dataloader(Numbers(4))
    with pytest.raises(ConfigError, match="set up already"):
        fabric.setup_dataloader(fabric.setup_dataloader(DataLoader(Numbers(4))))


@on_ranks(["fsdp3", "tp2x2"])
def test_a_forward_that_communicates_refuses_uneven_steps(fabric):
    for loader in (DataLoader(Numbers(7), 1), DataLoader(Numbers(1), 4), DataLoader(Stream(range(7)), 2)):
        with pytest.raises(ConfigError, match="loader.padding"):
            fabric.setup_dataloader(loader, exact=True, split_stream=True)
    loader = fabric.setup_dataloader(DataLoader(Numbers(13), 2), exact=True)
    assert len(set(fabric.gather([len(one_pass(loader))]))) == 1


def test_a_tensor_parallel_group_gets_the_same_batches():
    def scenario(fabric):
        torch.manual_seed(fabric.global_rank)
        with pytest.raises(ConfigError, match="tensor-parallel"):
            fabric.setup_dataloader(DataLoader(Numbers(12), sampler=DistributedSampler(Numbers(12))))
        noisy = fabric.setup_dataloader(DataLoader(Noisy(12), 3, shuffle=True, num_workers=1))
        whole = fabric.setup_dataloader(DataLoader(Numbers(12), 3, shuffle=True), use_distributed_sampler=False)
        stream = fabric.setup_dataloader(DataLoader(Stream(range(12), shuffle=True), 3), split_stream=True)
        return [flat(one_pass(loader)) for loader in (noisy, whole, stream)]

    ranks = JOBS["tp2x2"].run(scenario)
    assert ranks[0] == ranks[1] and ranks[2] == ranks[3]
    assert sorted(row[0] for row in ranks[0][0] + ranks[2][0]) == sorted(ranks[0][2] + ranks[2][2]) == list(range(12))


def noise(fabric, **options):
    """Two epochs, the second stopped and resumed. The workers' read-ahead must not count as consumed."""
    fabric.seed_everything(0)
    build = functools.partial(DataLoader, Noisy(16), 2, **options)
    loader = fabric.setup_dataloader(build())
    first = one_pass(loader)
    begun, state = unpadded(loader, 1)
    if not options.get("persistent_workers"):
        loader = fabric.setup_dataloader(build())
    loader.load_state_dict(state)
    return first + begun + one_pass(loader)


def test_noise_in_workers_differs_by_rank_and_epoch_but_not_by_worker():
    ranks = JOBS["ddp2"].run(noise, num_workers=1)
    draws = [value for own in ranks for row in flat(own) for value in row[1:]]
    assert len(set(draws)) == len(draws) == 2 * 16 * 3
    assert JOBS["ddp2"].run(noise, num_workers=2, persistent_workers=True) == ranks


def test_spawned_workers_draw_what_forked_ones_do():
    options = {"num_workers": 1, "persistent_workers": True, "sampler": DistributedSampler(Noisy(16), 1, 0)}
    spawned = JOBS["single"].run(noise, multiprocessing_context="spawn", **options)
    options["sampler"].set_epoch(0)
    assert spawned == JOBS["single"].run(noise, **options)


def test_persistent_workers_end_with_their_loader_and_not_in_the_garbage_collector():
    before = set(multiprocessing.active_children())
    gc.disable()
    try:
        loader = Fabric(accelerator="cpu").setup_dataloader(
            DataLoader(range(9), num_workers=1, persistent_workers=True)
        )
        unpadded(loader, 2)
        (worker,) = set(multiprocessing.active_children()) - before
        del loader
        worker.join(30)
        assert not worker.is_alive()
    finally:
        gc.enable()


def test_without_workers_noise_is_the_loops():
    loader = Fabric(accelerator="cpu").setup_dataloader(DataLoader(Noisy(4), 4))
    Fabric.seed_everything(3)
    expected = [Noisy(4)[index].tolist() for index in range(4)]
    Fabric.seed_everything(3)
    assert one_pass(loader) == [expected]


def test_the_users_worker_init_fn_and_errors_get_through():
    class Fails(Numbers):
        def __getitem__(self, index):
            raise LookupError(self.mark)

    def start(worker):
        torch.utils.data.get_worker_info().dataset.mark = "started"

    loader = Fabric(accelerator="cpu").setup_dataloader(DataLoader(Fails(4), num_workers=1, worker_init_fn=start))
    with pytest.raises(LookupError, match="started"):
        one_pass(loader)
    assert loader.worker_init_fn is start


def test_an_endless_sampler_goes_on_far_in_and_reads_no_skipped_sample():
    class Endless(Sampler):
        def __iter__(self):
            while True:
                yield from RandomSampler(range(1000))

    loader, again = (
        Fabric(accelerator="cpu").setup_dataloader(DataLoader(Numbers(1000), 500, sampler=Endless())) for _ in range(2)
    )
    expected, _ = unpadded(again, 20)
    again.set_epoch(0)
    loader.load_state_dict(unpadded(again, 18)[1])
    assert unpadded(loader, 2)[0] == expected[18:]
    assert loader.dataset.read == flat(expected[18:])
