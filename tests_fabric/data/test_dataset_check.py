"""Ranks that divide a data set's indices must have the same data set."""

import random

import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, Dataset, TensorDataset, random_split

from fabric.errors import MismatchError
from tests_fabric.helpers.harness import JOBS, on_ranks
from tests_fabric.helpers.loading import Noisy, Numbers


class Files(Dataset):
    def __init__(self, paths):
        self.paths, self.cache = paths, [None] * len(paths)

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        raise AssertionError("set-up must not fetch a sample")


class Wrapper(Dataset):
    def __init__(self, inner):
        self.inner = inner

    def __len__(self):
        return len(self.inner)


def assert_refused(fabric, dataset, rank):
    with pytest.raises(MismatchError, match=f"holds other samples on rank {rank} than on rank 0"):
        fabric.setup_dataloader(DataLoader(dataset, 2, shuffle=True))
    fabric.setup_dataloader(DataLoader(dataset, 2), use_distributed_sampler=False)


@on_ranks(["ddp3"])
def test_splits_and_shuffles_that_differ_by_rank_are_refused(fabric):
    fabric.seed_everything(fabric.global_rank // 2)
    train, _ = random_split(Numbers(40), [30, 10])
    names = [f"{n}.png" for n in range(5000)]
    for dataset in [
        train,
        Wrapper(ConcatDataset([Numbers(3), train])),
        Files(random.sample(names, 4000)),
        TensorDataset(torch.arange(80.0).view(40, 2)[torch.randperm(40)[:30]], torch.ones(30)),
        random.sample(names, 30),
    ]:
        assert_refused(fabric, dataset, 2)


@on_ranks(["ddp3"])
def test_data_sets_that_differ_in_harmless_ways_are_accepted(fabric):
    fabric.seed_everything(fabric.global_rank)
    local_files = Files([f"/scratch/{fabric.global_rank}/{n}.png" for n in range(9)])
    local_files.cache[fabric.global_rank] = "read"
    for dataset in [
        random_split(Noisy(40), [30, 10], torch.Generator().manual_seed(0))[0],
        local_files,
        TensorDataset(torch.randn(40, 2), torch.randint(2, (40,))),
        range(10**12),
    ]:
        assert len(fabric.setup_dataloader(DataLoader(dataset, 1))) == -(-len(dataset) // 3)


def test_hugging_face_datasets_and_data_frames():
    datasets, pandas = pytest.importorskip("datasets"), pytest.importorskip("pandas")
    from datasets.distributed import split_dataset_by_node

    table = datasets.Dataset.from_dict({"n": list(range(24)), "source": ["web"] * 24})

    def scenario(fabric):
        rank = fabric.global_rank
        for dataset in [
            table.shuffle(rank),
            table.train_test_split(0.25, seed=rank)["train"],
            split_dataset_by_node(table, rank, 2),
            Files(pandas.DataFrame(table.to_dict()).sample(frac=0.8, random_state=rank)),
        ]:
            assert_refused(fabric, dataset, 1)
        augmented = table.shuffle(0).map(lambda _: {"noise": rank}).with_transform(lambda _: 1 / 0)
        fabric.setup_dataloader(DataLoader(augmented, 2))

    JOBS["ddp2"].run(scenario)
