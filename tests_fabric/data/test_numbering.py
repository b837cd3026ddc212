"""Loaders that are set up after a resume get the orders that they would have had without it."""

import json

import pytest
import torch
from torch.utils.data import DataLoader

from fabric import Fabric
from tests_fabric.helpers.harness import on_ranks
from tests_fabric.helpers.loading import Numbers, one_pass, rows


def save(fabric):
    return json.loads(json.dumps(fabric._loader_setup.state_dict()))


def start(fabric=None):
    """A Fabric that has set up no loader yet."""
    torch.manual_seed(0)
    if fabric is None:
        return Fabric(accelerator="cpu")
    vars(fabric).pop("_loader_setup", None)
    return fabric


def shuffled(fabric, size=24, **options):
    return fabric.setup_dataloader(DataLoader(Numbers(size), 4, shuffle=True), **options)


@on_ranks(["single", "ddp3"])
def test_a_loader_built_in_each_epoch_resumes_between_epochs(fabric):
    def run(validation, first_epoch=0, saved=None):
        start(fabric)
        if validation == "before the load":
            held_out = fabric.setup_dataloader(DataLoader(Numbers(12), 4))
        if saved:
            fabric._loader_setup.load_state_dict(saved)
        if validation == "after the load":
            held_out = fabric.setup_dataloader(DataLoader(Numbers(12), 4))
        result = []
        for _ in range(first_epoch, 4):
            loader = shuffled(fabric)
            seen = one_pass(loader)
            if fabric.global_rank == fabric.world_size - 1:
                seen += one_pass(shuffled(fabric, 8, use_distributed_sampler=False))
            if validation:
                one_pass(held_out)
            result.append((seen, save(fabric)))
        return result

    for validation, stops in [(None, [1, 2, 3]), ("before the load", [1, 2, 3]), ("after the load", [1, 2, 3])]:
        straight = run(validation)
        assert len({str(seen) for seen, _ in straight}) == 4
        for stop in stops:
            resumed = run(validation, stop, straight[stop - 1][1])
            assert [seen for seen, _ in resumed] == [seen for seen, _ in straight[stop:]], (validation, stop)


@pytest.mark.parametrize("steps", [0, 1, 2])
@pytest.mark.parametrize("set_up_first", [False, True])
@pytest.mark.parametrize("stop", [0, 1, 2])
def test_a_loader_built_in_each_epoch_resumes_within_one(stop, set_up_first, steps):
    fabric, straight = start(), []
    for epoch in range(4):
        loader = shuffled(fabric)
        if (epoch, 0) == (stop, steps):
            position, saved = loader.state_dict(), save(fabric)
        for step, batch in enumerate(loader, 1):
            straight.append(rows(batch))
            if (epoch, step) == (stop, steps):
                position, saved = loader.state_dict(), save(fabric)

    fabric = start()
    if not set_up_first:
        fabric._loader_setup.load_state_dict(saved)
    loader = shuffled(fabric)
    loader.load_state_dict(position)
    if set_up_first:
        fabric._loader_setup.load_state_dict(saved)
    resumed = one_pass(loader)
    for _ in range(stop + 1, 4):
        resumed += one_pass(shuffled(fabric))
    assert resumed == straight[6 * stop + steps :]


@pytest.mark.parametrize("stop", [1, 2])
def test_a_loader_that_is_built_and_given_its_epoch_in_each_epoch_resumes(stop):
    def run(first_epoch=0, saved=None):
        fabric, kept, result = start(), [], []
        if saved:
            fabric._loader_setup.load_state_dict(saved)
        for epoch in range(first_epoch, 4):
            kept.append(shuffled(fabric))
            kept[-1].set_epoch(epoch)
            result.append((one_pass(kept[-1]), save(fabric)))
        return result

    straight = run()
    assert len({str(seen) for seen, _ in straight}) == 4
    assert [seen for seen, _ in run(stop, straight[stop - 1][1])] == [seen for seen, _ in straight[stop:]]


def test_an_older_checkpoint_gives_the_numbers_that_its_run_would_have():
    lasting = {"description": "Numbers, length 24, RandomSampler", "index": 0, "epoch": 2}
    rebuilt = {"description": "Numbers, length 8, RandomSampler", "index": 2, "epoch": 1}
    fabric = start()
    fabric._loader_setup.load_state_dict(
        {"count": 3, "loaders": [lasting, rebuilt], "dropped": [rebuilt["description"]]}
    )
    loader = shuffled(fabric)
    loader.set_epoch(2)
    assert [each.state_dict()["index"] for each in (loader, shuffled(fabric, 8), shuffled(fabric, 8))] == [0, 3, 4]


@pytest.mark.parametrize("stop", [0, 1, 2])
def test_a_lasting_loader_that_is_set_up_after_the_load_keeps_its_orders(stop):
    def run(first_epoch=0, saved=None):
        fabric = start()
        if saved:
            fabric._loader_setup.load_state_dict(saved)
        loaders, result = [shuffled(fabric), shuffled(fabric)], []
        for epoch in range(first_epoch, 3):
            saved = save(fabric)
            for loader in loaders:
                loader.set_epoch(epoch)
            result.append(([one_pass(loader) for loader in loaders], saved))
        return result

    straight = run()
    assert [seen for seen, _ in run(stop, straight[stop][1])] == [seen for seen, _ in straight[stop:]]
