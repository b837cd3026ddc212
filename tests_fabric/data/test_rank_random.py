"""Data ranks draw their own numbers in a loop and in a forward, and the same numbers everywhere else."""

import gc
import itertools
import random
import sys
import threading

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset

from fabric import Fabric
from fabric._parallel.randomness.generators import Generators
from fabric.accelerators import CPUAccelerator
from fabric.errors import UsageError
from tests_fabric.helpers.cases import cases
from tests_fabric.helpers.costs import host_waits
from tests_fabric.helpers.harness import JOBS, assert_same, jobs, on_ranks, weights


def from_torch(fabric):
    return [torch.rand((), dtype=torch.float64).item(), torch.rand((), device=fabric.device).item()]


def from_all(fabric):
    return [random.random(), np.random.randn(), *from_torch(fabric)]


def assert_agree(fabric, values):
    assert all(theirs == values for theirs in fabric.gather([values]))


def assert_differ(fabric, values):
    everyones = fabric.gather(list(values))
    assert len(set(everyones)) == len(everyones)


def numbers(fabric, batches=3):
    return fabric.setup_dataloader(DataLoader(range(batches * fabric.world_size)))


class Noise(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(4))

    def forward(self, x):
        return (self.weight * x * torch.rand(4, device=x.device)).sin()

    def generate(self, x):
        return self(x)


class Jitter(torch.optim.SGD):
    """Draws in each step, as stochastic rounding does, and then `extra` numbers more."""

    extra = 0

    @torch.no_grad()
    def step(self, closure=None):
        self.from_closure = closure and closure()
        super().step()
        for parameter in self.param_groups[0]["params"]:
            self.drawn = torch.rand(parameter.shape, device=parameter.device)
            parameter.add_(self.drawn, alpha=0.01)
            torch.rand(self.extra, device=parameter.device)


class Transform:
    def __init__(self):
        self.generator = np.random.default_rng(0)


class Augmented(Dataset):
    """Only its last samples draw."""

    def __init__(self):
        self.transforms, self.generator = [Transform()], torch.Generator().manual_seed(0)

    def __len__(self):
        return 12

    def __getitem__(self, index):
        if index < 6:
            return np.zeros(5)
        held = self.transforms[0].generator.random(), torch.rand((), generator=self.generator).item()
        return np.array([random.random(), np.random.randn(), torch.rand(()).item(), *held])


class AugmentedStream(IterableDataset):
    def __iter__(self):
        return (np.array([random.random(), np.random.randn(), torch.rand(()).item()]) for _ in range(6))


def test_the_count_of_forks_changes_no_number():
    generators = Generators(CPUAccelerator(), torch.device("cpu"))
    for drawn_before in (0, 1, 623, 624, 625):
        torch.manual_seed(3)
        torch.rand(drawn_before)
        states = generators.get()
        expected = torch.rand(2000)
        for count in (0, 1, 2**24 - 1):
            generators.set(states.with_count(count))
            assert generators.get().count == count and torch.initial_seed() == 3
            assert torch.rand(2000).equal(expected)


@on_ranks(["ddp2", "ddp3", "cuda-ddp2"])
def test_loops(fabric):
    fabric.seed_everything(0)
    expected = from_all(fabric)
    fabric.seed_everything(0)
    loader, inner = numbers(fabric), numbers(fabric)
    drawn = []
    for _ in range(2):
        for _ in loader:
            drawn += from_torch(fabric)
            torch.rand(fabric.global_rank)
            for _ in inner:
                drawn += from_torch(fabric)
            drawn += from_torch(fabric)
    for _ in loader:
        drawn += from_torch(fabric)
        break
    with pytest.raises(KeyError):
        for _ in loader:
            raise KeyError
    endless = (batch for _ in itertools.count() for batch in loader)
    for _ in range(5):
        next(endless)
        drawn += from_torch(fabric)
    del endless
    if fabric.is_global_zero:
        drawn += [value for _ in inner for value in from_torch(fabric)]
    held = iter(loader)
    next(held)
    for _ in loader:
        drawn += from_torch(fabric)
    assert_differ(fabric, drawn)
    assert from_all(fabric) == expected


@pytest.mark.skipif(sys.version_info < (3, 11), reason="there, a generator holds the traceback itself")
@on_ranks(["ddp2"])
def test_a_loop_that_restarts_its_iterator_ends_when_its_function_returns(fabric):
    def train():
        batches = iter(loader)
        for _ in range(len(loader) + 2):
            try:
                next(batches)
            except StopIteration:
                batches = iter(loader)
                next(batches)

    fabric.seed_everything(0)
    loader = fabric.setup_dataloader(DataLoader(Subset(Augmented(), range(6, 12))))
    gc.disable()
    try:
        train()
        assert_agree(fabric, from_all(fabric))
    finally:
        gc.enable()


def _draws_of_an_epoch(fabric, loader):
    return [value for _ in loader for value in from_torch(fabric)]


def manual_seed_inside_the_loop(fabric):
    fabric.seed_everything(0)
    drawn = []
    for step, _ in enumerate(numbers(fabric)):
        drawn += from_torch(fabric)
        if step == 0 or fabric.is_global_zero:
            torch.manual_seed(step)
            assert torch.rand(2).equal(torch.rand(2, generator=torch.Generator().manual_seed(step)))
    assert_differ(fabric, drawn)
    assert_agree(fabric, from_all(fabric))


def seeded_validation_under_fork_rng(fabric):
    fabric.seed_everything(0)
    loader, validation = numbers(fabric), numbers(fabric, 1)
    drawn, scores = [], []
    for _ in loader:
        drawn += from_torch(fabric)
        with torch.random.fork_rng([] if fabric.device.type == "cpu" else [fabric.device]):
            torch.manual_seed(5)
            scores += [from_torch(fabric) for _ in validation]
    assert_differ(fabric, drawn + scores[0])
    assert scores == 3 * scores[:1]


def a_seed_before_each_epoch(fabric):
    fabric.seed_everything(0)
    loader, epochs = numbers(fabric), []
    for seed in (1, 1, 2):
        fabric.seed_everything(seed)
        epochs.append(_draws_of_an_epoch(fabric, loader))
    assert epochs[0] == epochs[1] != epochs[2]


def a_seed_for_each_rank(fabric):
    fabric.seed_everything(fabric.global_rank)
    expected = [value for _ in range(6) for value in from_torch(fabric)]
    fabric.seed_everything(fabric.global_rank)
    loader = numbers(fabric)
    assert _draws_of_an_epoch(fabric, loader) + _draws_of_an_epoch(fabric, loader) == expected
    with fabric.shared_rng():
        assert_agree(fabric, from_all(fabric))
    assert_differ(fabric, from_all(fabric))


@cases([manual_seed_inside_the_loop, seeded_validation_under_fork_rng, a_seed_before_each_epoch, a_seed_for_each_rank])
@jobs(["ddp3", "cuda-ddp2"])
def test_seeds_that_the_program_sets(job, case):
    case.run(job)


@on_ranks(["ddp3", "cuda-ddp2"])
def test_the_forward_the_step_and_shared_rng(fabric):
    fabric.seed_everything(0)
    model, x = Noise(), torch.ones(4, device=fabric.device)
    model, optimizer = fabric.setup(model, Jitter(model.parameters(), lr=0.1))
    optimizer.extra = 1000 * fabric.global_rank
    drawn = model(x).tolist() + model(x).tolist()
    if fabric.is_global_zero:
        with torch.no_grad():
            drawn += model(x).tolist() + model.generate(x).tolist()
    shared = from_all(fabric)
    for _ in numbers(fabric):
        fabric.backward(model(x).sum())
        optimizer.step(lambda: from_torch(fabric))
        optimizer.zero_grad()
        drawn += optimizer.from_closure + from_torch(fabric)
        shared += [*optimizer.drawn.tolist(), random.random(), np.random.rand()]
        for _ in range(2):
            with fabric.shared_rng(), torch.no_grad():
                shared += from_all(fabric) + model(x).tolist()
                torch.rand(fabric.global_rank)
        drawn += from_torch(fabric)
    with fabric.shared_rng(), torch.no_grad():
        shared += model(x).tolist()
    shared += from_all(fabric)
    assert_differ(fabric, drawn)
    assert_agree(fabric, shared)
    assert len(set(shared)) == len(shared)


@on_ranks(["ddp2"])
def test_recomputing_or_compiling_the_whole_model(fabric):
    model = fabric.setup(Noise())

    def gradients(forward):
        fabric.seed_everything(0)
        found = []
        for _ in itertools.chain(range(2), loader):
            x = torch.ones(4, device=fabric.device, requires_grad=True)
            with fabric.no_backward_sync(model):
                fabric.backward(forward(x).sum())
            found += x.grad.tolist()
        return found

    fabric.seed_everything(0)
    loader = numbers(fabric)
    expected = gradients(model)
    assert_differ(fabric, expected)
    for is_reentrant in (False, True):
        assert gradients(lambda x: checkpoint(model, x, use_reentrant=is_reentrant)) == expected  # noqa: B023
    assert_differ(fabric, gradients(torch.compile(model, backend="eager", fullgraph=True))[8:])


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@on_ranks(["ddp2", "ddp3"])
def test_augmentations(fabric):
    def read(dataset, workers, **options):
        fabric.seed_everything(0)
        loader = fabric.setup_dataloader(DataLoader(dataset, num_workers=workers), **options)
        if fabric.is_global_zero and not options:
            list(loader)
        drawn, in_body = [], []
        for batch in loader:
            drawn += batch[batch != 0].tolist()
            in_body += [random.gauss(0, 1), np.random.randn()]
        assert_agree(fabric, in_body)
        return drawn

    for workers in (0, 1):
        for dataset, options in (
            (Augmented(), {}),
            (AugmentedStream(), {"use_distributed_sampler": False}),
            (AugmentedStream(), {"split_stream": True}),
        ):
            drawn = read(dataset, workers, **options)
            if "use_distributed_sampler" in options:  # ranks that read for themselves begin a pass alike
                assert_agree(fabric, drawn[:3])
                drawn = drawn[3:]
            assert drawn
            assert_differ(fabric, drawn)


@on_ranks(["ddp2"])
def test_a_thread_that_reads_ahead_leaves_the_generators_alone(fabric):
    fabric.seed_everything(0)
    batches, before = iter(numbers(fabric)), torch.get_rng_state()
    reader = threading.Thread(target=next, args=(batches,))
    reader.start()
    reader.join()
    assert torch.get_rng_state().equal(before)


@on_ranks(["single"])
def test_one_process_draws_what_plain_torch_does(fabric):
    def run(model, optimizer, loader):
        fabric.seed_everything(0)
        drawn = []
        for _ in loader:
            with fabric.shared_rng():
                drawn += model(torch.ones(4, device=fabric.device)).tolist()
            optimizer.step()
            drawn += from_all(fabric)
        return drawn

    plain, model = Noise().to(fabric.device), Noise()
    expected = run(plain, Jitter(plain.parameters()), range(3))
    assert run(*fabric.setup(model, Jitter(model.parameters())), numbers(fabric)) == expected


def _train(fabric, folder, start=None, by_rank=False):
    fabric.seed_everything(fabric.global_rank if by_rank else 0)
    model = Noise()
    model, optimizer = fabric.setup(model, (torch.optim.SGD if by_rank else Jitter)(model.parameters(), lr=0.1))
    loader = fabric.setup_dataloader(DataLoader(Augmented(), shuffle=True))
    state = {"model": model, "optimizer": optimizer, "loader": loader}
    if start:
        fabric.load(folder / start, state)
    drawn = []
    for epoch in range(loader.epoch, 2):
        for step, batch in enumerate(loader):
            noise = torch.rand(4, device=fabric.device)
            fabric.backward(model(noise + batch.sum().float() + random.random()).sum())
            optimizer.step()
            optimizer.zero_grad()
            drawn += noise.tolist() + from_torch(fabric)
            if epoch == 1 and step == 0:
                with pytest.raises(UsageError, match="Save after the block"), fabric.shared_rng():
                    fabric.save(folder / "refused", state)
            if not start and epoch == 0 and step in (1, len(loader) - 1):
                fabric.save(folder / ("inside" if step == 1 else "last"), state)
        if not start and epoch == 0:
            fabric.save(folder / "between", state)
    assert_differ(fabric, drawn)
    (assert_differ if by_rank else assert_agree)(fabric, from_all(fabric))
    return weights(model)


def _resume_everywhere(fabric, folder):
    for by_rank in (True, False):
        expected = _train(fabric, folder, by_rank=by_rank)
        for start in ("inside", "last", "between"):
            assert_same(_train(fabric, folder, start, by_rank), expected)


@jobs(["ddp2", "cuda-ddp2"])
def test_resume(job, tmp_path):
    job.run(_resume_everywhere, tmp_path)
    JOBS["ddp3"].run(_train, tmp_path, "inside")


@on_ranks(["cuda-ddp2"])
def test_the_host_does_not_wait_for_the_device(fabric):
    fabric.seed_everything(0)
    model, x = Noise(), torch.ones(4, device=fabric.device)
    model, optimizer = fabric.setup(model, Jitter(model.parameters()))
    loader = numbers(fabric)

    def step():
        fabric.backward(model(x).sum())
        optimizer.step()

    step()
    step()  # DDP has rebuilt its buckets
    with host_waits() as waits:
        step()
        for _ in loader:
            step()
            with fabric.shared_rng():
                torch.rand((), device=fabric.device)
    assert waits == [], waits


def _first_numbers(fabric):
    return fabric.gather([[random.random(), np.random.rand(), torch.rand(()).item()]])


@pytest.mark.cpu_only("a process that has used a GPU cannot fork ranks")
@pytest.mark.parametrize("start_method", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_launched_ranks_follow_the_latest_seed(start_method):
    Fabric.seed_everything(0)
    torch.manual_seed(1)
    np.random.seed(2)
    ranks = Fabric(accelerator="cpu", devices=2, strategy=f"ddp_{start_method}").launch(_first_numbers)
    assert ranks == 2 * _first_numbers(Fabric(accelerator="cpu"))
