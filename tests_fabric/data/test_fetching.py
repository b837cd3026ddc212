"""Without workers, a set-up loader fetches batches as torch's iterator does, and at no greater cost."""

import cProfile

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

from fabric import Fabric
from tests_fabric.helpers.loading import Numbers


def set_up(loader):
    return Fabric(accelerator="cpu").setup_dataloader(loader)


def test_a_data_set_may_fetch_a_batch_at_once():
    class Batched(Numbers):
        def __getitems__(self, indices):
            return {"indices": indices}

    loader = DataLoader(Batched(10), 4, collate_fn=str)
    assert list(set_up(loader)) == list(loader)


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("length", [0, 8, 10])
def test_a_stream_that_rewinds_is_cut_as_torch_cuts_it(length, drop_last):
    class Rewinding:
        position = 0

        def __next__(self):
            self.position = (self.position + 1) % (length + 1)
            if not self.position:
                raise StopIteration
            return self.position

    class Stream(IterableDataset):
        def __iter__(self):
            return Rewinding()

    loader = DataLoader(Stream(), 4, drop_last=drop_last, collate_fn=str)
    assert list(set_up(loader)) == list(loader)


def test_the_profiler_sees_each_batch():
    def labels(loader):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            list(loader)
        return sum(event.name.startswith("enumerate(DataLoader)") for event in profile.events())

    loader = DataLoader(Numbers(12), 4)
    assert labels(set_up(loader)) == labels(loader) > 0


def test_a_pass_makes_fewer_calls_than_torchs():
    def calls(loader):
        with cProfile.Profile() as profile:
            list(loader)
        return sum(entry.callcount for entry in profile.getstats())

    loader = DataLoader(Numbers(1024), 8, shuffle=True)
    assert calls(set_up(loader)) < calls(loader)
