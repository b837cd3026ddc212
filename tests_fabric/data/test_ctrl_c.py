"""In one process, a save after Ctrl-C skips no batch and repeats none."""

import itertools
import signal

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from fabric import Fabric
from tests_fabric.helpers.loading import StatefulStream

PLACES = ["fetch", "before validation", "forward", "after step"]


@pytest.fixture(autouse=True)
def usual_handler():
    """A shell starts a background command with SIGINT ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def train(folder, is_stream, micro_batches, interrupt_at=None):
    """Ctrl-C comes at `interrupt_at`, a place in the loop and the number of a batch."""

    def reach(place, number):
        if (place, number) == interrupt_at:
            signal.raise_signal(signal.SIGINT)

    def collate(samples):
        reach("fetch", samples[0])
        return torch.tensor(samples)

    fabric = Fabric(accelerator="cpu")
    fabric.seed_everything(0)
    model = nn.Linear(1, 1)
    model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), lr=0.01))
    data = DataLoader(StatefulStream(6) if is_stream else range(6), collate_fn=collate)
    loader, other, validation = fabric.setup_dataloaders(data, DataLoader(range(6)), DataLoader(range(2)))
    state = {"model": model, "optimizer": optimizer, "loaders": [loader, other], "trained": []}
    fabric.resume(folder, state)
    try:
        for x, y in zip(loader, other, strict=False):
            reach("before validation", int(x))
            with torch.no_grad():
                list(validation)
            reach("forward", int(x))
            fabric.backward(model(x * torch.rand(1) + y).square().sum())
            if (int(x) + 1) % micro_batches == 0:
                optimizer.step()
                optimizer.zero_grad()
            reach("after step", int(x))
            state["trained"].append(int(x))
    except KeyboardInterrupt:
        fabric.checkpoint(folder, state, step=len(state["trained"]))
    return state["trained"], model.weight.item()


@pytest.mark.parametrize(("is_stream", "micro_batches"), [(False, 1), (True, 2)])
def test_a_resume_gives_the_undisturbed_run(tmp_path, is_stream, micro_batches):
    expected = train(tmp_path / "straight", is_stream, micro_batches)
    for place, number in itertools.product(PLACES, (0, 3)):
        folder = tmp_path / f"{place} {number}"
        trained, _ = train(folder, is_stream, micro_batches, (place, number))
        assert number < len(trained) <= number + micro_batches
        assert train(folder, is_stream, micro_batches) == expected, (place, number)


def test_a_second_ctrl_c_is_raised_at_once_and_so_is_one_after_the_loop(capfd):
    loader, seen = Fabric(accelerator="cpu").setup_dataloader(DataLoader(range(3))), []
    with pytest.raises(KeyboardInterrupt):
        for _ in loader:
            for press in range(2):
                signal.raise_signal(signal.SIGINT)
                seen.append(press)
    assert seen == [0] and "Press Ctrl-C again" in capfd.readouterr().err
    for look in (list, lambda loader: next(iter(loader))):
        look(loader)
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)


def test_a_loop_that_does_not_train_stops_at_its_next_batch():
    seen = []
    with pytest.raises(KeyboardInterrupt):
        for batch in Fabric(accelerator="cpu").setup_dataloader(DataLoader(range(3))):
            signal.raise_signal(signal.SIGINT)
            seen.append(int(batch))
    assert seen == [0]
