"""A default device changes no order, and a sampler that draws on the device has a repeatable one."""

import contextlib

import pytest
import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    Sampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from fabric import Fabric
from tests_fabric.helpers.loading import Numbers, one_pass

pytestmark = [pytest.mark.cuda, pytest.mark.filterwarnings("ignore:This DataLoader will create")]


class Scored(Sampler):
    """Combines its draws with a tensor that it keeps on the default device, and yields tensors."""

    def __init__(self, generator):
        self.generator, self.scores = generator, torch.arange(24) / 48

    def __iter__(self):
        noise = torch.rand(24, generator=self.generator) + torch.empty(24).uniform_()
        return iter(torch.argsort(self.scores + noise)[torch.multinomial(self.scores + 1, 24)])


class Shuffled(Sampler):
    def __iter__(self):
        return iter(torch.randperm(24))


class Permutation(IterableDataset):
    def __iter__(self):
        return iter(torch.randperm(24).tolist())


class Subclass(DataLoader):
    def __iter__(self):
        yield from super().__iter__()


def loaders(device):
    def generator():
        return torch.Generator(device).manual_seed(5)

    data = Numbers(24)
    yield DataLoader(data, 4)
    yield DataLoader(data, 4, shuffle=True, generator=generator())
    yield DataLoader(data, 4, sampler=RandomSampler(data, replacement=True))
    yield DataLoader(data, 4, sampler=SubsetRandomSampler(torch.arange(12)), num_workers=1)
    yield DataLoader(data, 4, sampler=WeightedRandomSampler([1, 2, 3] * 8, 24, generator=generator()))
    yield DataLoader(data, 4, sampler=DistributedSampler(data, 1, 0))
    yield DataLoader(data, batch_sampler=BatchSampler(Shuffled(), 4, False), num_workers=1)
    yield DataLoader(data, 4, shuffle=True, num_workers=1, persistent_workers=True)
    for workers in (0, 1):
        yield DataLoader(Permutation(), 4, num_workers=workers)
        yield Subclass(data, 4, shuffle=True, num_workers=workers)


def orders(fabric, loaders):
    torch.manual_seed(0)
    return [[one_pass(loader), one_pass(loader)] for loader in map(fabric.setup_dataloader, loaders)]


@contextlib.contextmanager
def default_device(fabric):
    torch.set_default_device(fabric.device)
    try:
        yield
    finally:
        torch.set_default_device(None)


@pytest.mark.parametrize("context", [default_device, Fabric.init_tensor])
def test_a_default_device_changes_no_order(context):
    expected = orders(Fabric(accelerator="cpu"), loaders("cpu"))
    fabric = Fabric(accelerator="cuda", devices=1)
    with context(fabric):
        assert orders(fabric, loaders(fabric.device)) == expected
        assert torch.empty(0).device == fabric.device


def test_a_sampler_that_draws_on_the_device_has_private_random_state():
    def order(drawn_before):
        fabric = Fabric(accelerator="cuda", devices=1)
        with default_device(fabric):
            torch.manual_seed(0)
            torch.rand(drawn_before)
            sampler = BatchSampler(Scored(torch.Generator(fabric.device).manual_seed(5)), 4, False)
            loader = fabric.setup_dataloader(DataLoader(Numbers(24), batch_sampler=sampler, num_workers=1))
            state = torch.cuda.get_rng_state()
            passes = [one_pass(loader), one_pass(loader)]
            assert torch.cuda.get_rng_state().equal(state)
        return passes

    first, second = order(0)
    assert first != second and order(100) == [first, second]
