"""A run that is stopped and resumed, again and again and in new processes, is bit for bit the run that was not."""

import random
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from benchmarks import resume as benchmark
from fabric._data.reading.to_device import on_device
from fabric.errors import UsageError
from fabric.strategies import SlowMoStrategy
from tests_fabric.helpers.harness import (
    JOBS,
    Job,
    assert_close,
    assert_same,
    jobs,
    on_gpus,
    on_ranks,
    share,
    tiny_lm,
    weights,
    whole,
)
from tests_fabric.helpers.harness import token_batches as batches

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


class Augmented(Dataset):
    """Token rows that torch, NumPy and Python each disturb. Python's draw also varies how many targets count."""

    def __init__(self, size):
        self.rows = torch.randint(11, (size, 2, 5), generator=torch.Generator().manual_seed(size))

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        tokens, targets = self.rows[index].clone()
        tokens[0], tokens[1] = torch.randint(11, ()), int(abs(np.random.randn()) * 4) % 11
        targets[random.randint(1, 5) :] = -100
        return tokens, targets


@dataclass(frozen=True)
class Case:
    job: str
    precision: str = "32-true"
    workers: int = 0
    persistent: bool = False
    accumulate: int = 2
    weighted: bool = False
    no_sync: bool = True

    def __str__(self):
        flags = [name for name in ("persistent", "weighted", "no_sync") if getattr(self, name)]
        return "-".join([self.job, self.precision, f"{self.workers}workers", f"{self.accumulate}micro", *flags])


# An epoch has six batches. A number stops inside the loop, after that many batches; "resumed" before any.
EVERYWHERE = [4, 7, "resumed", 12, "after epoch 2"]
MID_STEP_AND_LAST_BATCH = [5, 12]
EPOCHS = 4


def loss_of(model, tokens, targets):
    return nn.functional.cross_entropy(model(tokens).flatten(0, 1).float(), targets.flatten())


def optimizer_state(optimizer):
    return {
        index: {name: whole(value) for name, value in state.items()}
        for index, state in optimizer.state_dict()["state"].items()
    }


def language_model(fabric, folder, case, run, stop):
    """Returns what was logged and, if it ran to the end, the weights and the optimizer's state."""
    rank, ranks = fabric.strategy.data_rank, fabric.strategy.data_world_size
    fabric.seed_everything(10 * run + rank)  # so a resumed run has nothing from its seed
    model = tiny_lm(seed=10 * run + rank, dropout=0.2)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 20)
    model, optimizer = fabric.setup(model, optimizer)
    workers = {"num_workers": case.workers, "persistent_workers": case.persistent}
    loader = fabric.setup_dataloader(DataLoader(Augmented(34), 6 // ranks, shuffle=True, **workers))
    held_out = fabric.setup_dataloader(DataLoader(Augmented(7), 4), exact=True)
    state = {"model": model, "optimizer": optimizer, "extra": {"scheduler": scheduler, "loader": loader}, "batches": 0}
    assert fabric.resume(folder, state) == (run - 1 if run else None)
    log = []

    def stops(here):
        if here == stop:
            fabric.checkpoint(folder, state, step=run)
        return here == stop

    if stops("resumed"):
        return log, None
    for epoch in range(loader.epoch, EPOCHS):
        for tokens, targets in loader:
            assert tokens.device == fabric.device
            if state["batches"] % case.accumulate == 0:
                optimizer.zero_grad()
            state["batches"] += 1
            steps = state["batches"] % case.accumulate == 0
            with fabric.no_backward_sync(model, enabled=case.no_sync and not steps):
                loss = loss_of(model, tokens, targets)
                fabric.backward(loss, weight=(targets >= 0).sum() if case.weighted else None)
            log.append({"loss": loss.detach().cpu(), "tokens": tokens.cpu()})
            if steps:
                norm = fabric.clip_gradients(model, optimizer, max_norm=1.0)
                optimizer.step()
                scheduler.step()
                log.append({"norm": norm.cpu().nan_to_num(-1), "skipped": optimizer.step_was_skipped})
            if stops(state["batches"]):
                return log, None
        with torch.no_grad():
            log.append({"epoch": epoch, "held out": [loss_of(model, *batch).cpu() for batch in held_out]})
        if stops(f"after epoch {epoch}"):
            return log, None
    return log, (weights(model), optimizer_state(optimizer))


def assert_resumes(job, scenario, folder, stops, precision=None, **options):
    """Returns the log of rank 0."""
    run = partial(job.run, scenario, precision=precision, **options)
    expected = run(folder / "straight", run=0, stop=None)
    parts = [run(folder / "stopped", run=number, stop=stop) for number, stop in enumerate([*stops, None])]
    for rank, (log, final) in enumerate(expected):
        assert all(part[rank][1] is None for part in parts[:-1]) and final is not None
        assert_same([entry for part in parts for entry in part[rank][0]], log)
        assert_same(parts[-1][rank][1], final)
    return expected[0][0]


def check(case, folder, stops):
    log = assert_resumes(JOBS[case.job], language_model, folder, stops, case.precision, case=case)
    skipped = [entry["skipped"] for entry in log if "skipped" in entry]
    assert any(skipped) == case.precision.startswith("16")  # so the loss scale has moved, and must have been saved
    assert not all(skipped[:-2])


def slow(*cases):
    return [pytest.param(case, marks=pytest.mark.slow) for case in cases]


@pytest.mark.parametrize(
    "case",
    [
        Case("single"),
        Case("single", "16-mixed", workers=2, persistent=True, weighted=True),
        Case("single", "16-true", accumulate=3),
        Case("ddp2", "16-true", workers=2, weighted=True),
        Case("ddp3-gloo"),
        Case("ddp3", "16-mixed", weighted=True, no_sync=False),
        *slow(
            Case("single", workers=2, accumulate=5, weighted=True),
            Case("ddp2", workers=2, persistent=True, accumulate=1),
            Case("ddp2-gloo", "16-mixed"),
            Case("ddp3-gloo", "16-true", workers=2, persistent=True, no_sync=False),
            Case("ddp3-flat", "bf16-mixed", accumulate=5, weighted=True),
        ),
    ],
    ids=str,
)
def test_stopped_anywhere(case, tmp_path):
    check(case, tmp_path, EVERYWHERE)


STRATEGIES = [
    Case("zero3", weighted=True),
    Case("fsdp3", weighted=True),
    Case("fsdp2-full", "16-mixed"),
    Case("tp2x2", weighted=True),
    Case(
        "slowmo2", weighted=True
    ),  # its period is six batches, so the first stop is within one and the second at its end
    *slow(
        Case("zero2", "16-true"),
        Case("fsdp2", "16-true", workers=2, weighted=True),
        Case("hybrid2x2", weighted=True),
        Case("tp2", "16-mixed"),
        Case("tp2x2-fsdp", no_sync=False),
        Case("slowmo2", "16-mixed"),
        Case("slowmo2-joined"),
    ),
]


@pytest.mark.parametrize("case", STRATEGIES, ids=str)
def test_under_each_strategy(case, tmp_path):
    check(case, tmp_path, MID_STEP_AND_LAST_BATCH)


@pytest.mark.cuda
@pytest.mark.parametrize(
    "case",
    [Case("cuda", workers=2), Case("cuda", "16-mixed", workers=2, persistent=True, weighted=True), Case("cuda")],
    ids=str,
)
def test_on_cuda_a_batch_that_was_sent_ahead_is_not_lost(case, tmp_path, monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        assert_resumes(JOBS[case.job], language_model, tmp_path, EVERYWHERE, case.precision, case=case)
    finally:
        torch.use_deterministic_algorithms(False)


def test_a_batch_that_was_sent_ahead_is_not_lost():
    """The read-ahead that a GPU gets, with a copy to the device that only takes notes."""

    def build(fabric, workers):
        loader = fabric.setup_dataloader(DataLoader(range(5), num_workers=workers))
        reads_ahead = loader._source.can_read_ahead
        vars(loader)["_to_device"] = partial(on_device, start_copy=start_copy, can_read_ahead=reads_ahead)
        return loader

    def start_copy(batch):
        sent.append(batch.item())
        return lambda: batch

    for workers in (0, 1):
        sent = []
        loader, again = JOBS["single"].run(lambda fabric, n: [build(fabric, n), build(fabric, n)], workers)[0]
        for batch in loader:
            if batch == 2:
                break
        assert sent == list(range(3 + workers))
        again.load_state_dict(loader.state_dict())
        assert [batch.item() for batch in again] == [3, 4]


def gan(fabric, folder, run, stop):
    """Stops after half-steps: an odd number lies between the two optimizers' steps."""
    fabric.seed_everything(10 * run + fabric.global_rank)
    maker = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 2))
    judge = nn.Sequential(nn.Linear(2, 8), nn.Dropout(0.2), nn.ReLU(), nn.Linear(8, 1))
    pairs = [fabric.setup(net, torch.optim.Adam(net.parameters(), lr=0.01)) for net in (judge, maker)]
    (judge, _), (maker, _) = pairs
    points = torch.randn(48, 2, generator=torch.Generator().manual_seed(0))
    loader = fabric.setup_dataloader(DataLoader(points, 4, shuffle=True))
    state = {"pairs": pairs, "loader": loader, "turns": 0}
    fabric.resume(folder, state)
    log = []
    for _ in range(loader.epoch, 3):
        for real in loader:
            net, optimizer = pairs[state["turns"] % 2]
            fake = maker(torch.randn(4, 3, device=fabric.device))
            optimizer.zero_grad()
            if net is judge:
                scores = judge(torch.cat([fake.detach(), real]))
                loss = nn.functional.softplus(torch.cat([scores[:4], -scores[4:]])).mean()
            else:
                loss = nn.functional.softplus(-judge(fake)).mean()
            fabric.backward(4 * loss)
            log.append([loss.detach(), fabric.clip_gradients(net, optimizer, max_norm=5).nan_to_num(-1)])
            optimizer.step()
            state["turns"] += 1
            if state["turns"] == stop:
                fabric.checkpoint(folder, state, step=run)
                return log, None
    return log, [(weights(net), optimizer_state(optimizer)) for net, optimizer in pairs]


@pytest.mark.parametrize(
    ("job", "precision"),
    [("single", "32-true"), ("single", "16-mixed"), ("ddp3-gloo", "16-mixed"), ("zero2", "32-true")],
)
def test_a_gan_with_two_optimizers(job, precision, tmp_path):
    assert_resumes(JOBS[job], gan, tmp_path, [3, 6], precision)


def accumulate(fabric, path, numbers):
    """One weighted step over three micro-batches, of which this run takes `numbers`."""
    model = tiny_lm()
    model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), lr=0.5))
    state = {"model": model, "optimizer": optimizer}
    if 0 not in numbers:
        fabric.load(path, state)
    for number in numbers:
        tokens, targets = batches(3)[number]
        tokens, targets = share(fabric, (tokens, targets.masked_fill(targets < 3 * number + 2, -100)))
        with fabric.no_backward_sync(model, enabled=number < 2):
            fabric.backward(loss_of(model, tokens, targets), weight=(targets >= 0).sum())
    if 2 in numbers:
        optimizer.step()
        return weights(model)
    fabric.save(path, state)


@pytest.mark.parametrize(
    ("first", "then"), [("ddp3", "single"), ("ddp2", "fsdp2"), ("fsdp2", "ddp3"), ("tp2x2", "zero2")]
)
def test_a_step_begun_on_some_ranks_is_finished_on_others(first, then, tmp_path):
    model = tiny_lm()
    tokens = torch.cat([tokens for tokens, _ in batches(3)])
    targets = torch.cat([y.masked_fill(y < 3 * number + 2, -100) for number, (_, y) in enumerate(batches(3))])
    loss_of(model, tokens, targets).backward()
    torch.optim.SGD(model.parameters(), lr=0.5).step()
    JOBS[first].run(accumulate, tmp_path / "half", [0, 1])
    for result in JOBS[then].run(accumulate, tmp_path / "half", [2]):
        assert_close(result, weights(model))


@on_ranks(["fsdp2-unsharded"])
def test_gradients_that_are_held_back_are_not_silently_dropped(fabric, tmp_path):
    with pytest.raises(UsageError, match="Save after an optimizer step"):
        accumulate(fabric, tmp_path / "half", [0])


@jobs(["single", "ddp2"])
def test_after_slowmo_other_sizes_start_from_the_average(job, tmp_path):
    def scenario(fabric, steps):
        model = tiny_lm()
        model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.9))
        state = {"model": model, "optimizer": optimizer}
        fabric.resume(tmp_path, state)
        for batch in batches(steps):
            optimizer.zero_grad()
            fabric.backward(loss_of(model, *share(fabric, batch)))
            optimizer.step()
        if steps:
            fabric.checkpoint(tmp_path, state, step=steps)
        return weights(model)

    group = 1 if on_gpus() else None  # by default, a machine's GPUs average at every step
    slowmo = Job(partial(SlowMoStrategy, period=3, nprocs_per_node=group), 3)
    apart = slowmo.run(scenario, 4)
    assert not torch.equal(apart[0]["embed.weight"], apart[1]["embed.weight"])
    average = {name: torch.stack([own[name] for own in apart]).mean(0) for name in apart[0]}
    for result in (job if job.ranks == 1 else replace(slowmo, ranks=job.ranks)).run(scenario, 0):
        assert_close(result, average, 1e-6)


def test_resuming_deep_reads_no_skipped_sample():
    _, reads = benchmark.resume(samples=200_000, position=150_016, batch_size=32)
    assert reads == 32


@pytest.mark.slow
def test_the_benchmark_reads_one_batch_of_ten_million_samples():
    assert dict(benchmark.measure())["Skipped samples that were read"] == "0"
