"""Private random state continues its own sequence, and leaves no trace in that of the loop."""

import random
from unittest import mock

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset

from fabric import Fabric
from fabric._core.process import seeds
from fabric._core.process.private_random import PrivateRandom

ENTER = PrivateRandom.__enter__


def draw():
    """An odd number of normal draws leaves a spare one in Python's and NumPy's state."""
    return random.gauss(0, 1), random.random(), np.random.randn(), np.random.rand(400).sum(), torch.randn(1).item()


def interleaved():
    seeds.seed_host(1)
    private, drawn = PrivateRandom(7), []
    for _ in range(4):
        drawn.append(draw())
        with private:
            drawn.append(draw())
    return drawn


def test_both_sequences_are_those_of_their_seeds():
    drawn = interleaved()
    for seed, own in ((1, drawn[::2]), (7, drawn[1::2])):
        seeds.seed_host(seed)
        assert own == [draw() for _ in range(4)]


def test_numpys_state_is_read_only_after_a_draw_and_no_number_changes():
    draws = [np.random.rand, np.random.randn, lambda: np.random.rand(311).sum(), lambda: 0, lambda: 0]
    choose = random.Random(0).choice
    plan = [(choose(draws), choose(draws)) for _ in range(3000)]  # some end at each end of the Twister's 624 words
    seeds.seed_host(1)
    private, outside, inside = PrivateRandom(7), [], []
    for outer, inner in plan:
        outside.append(outer())
        with private:
            inside.append(inner())
    for seed, side, drawn in ((1, 0, outside), (7, 1, inside)):
        seeds.seed_host(seed)
        assert drawn == [pair[side]() for pair in plan]

    np.random.seed(0)
    private = PrivateRandom(7)
    with mock.patch.object(np.random, "get_state", wraps=np.random.get_state) as get_state:
        for _ in range(10):
            with private:
                pass
    assert get_state.call_count == 2


def test_another_bit_generator_is_left_undisturbed():
    private, usual = PrivateRandom(7), np.random.get_bit_generator()
    np.random.set_bit_generator(np.random.PCG64(3))
    try:
        with private:
            draw()
        assert np.random.rand() == np.random.RandomState(np.random.PCG64(3)).rand()
    finally:
        np.random.set_bit_generator(usual)


class Noise(IterableDataset):
    def __iter__(self):
        return (draw() for _ in range(25))


def test_a_replay_swaps_the_random_state_for_its_first_batch_and_once_for_the_rest():
    first, second = (Fabric(accelerator="cpu").setup_dataloader(DataLoader(Noise(), 2, collate_fn=list)) for _ in "ab")
    batches = iter(first)
    for _ in range(10):
        next(batches)
    second.load_state_dict(first.state_dict())
    with mock.patch.object(PrivateRandom, "__enter__", autospec=True, side_effect=ENTER) as enter:
        replayed = iter(second)
        rest = [next(replayed)]
    assert enter.call_count == 2
    assert rest + list(replayed) == list(batches) and len(rest[0]) == 2
