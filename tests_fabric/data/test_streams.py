"""Streams, `in_step`, and the data sets and loaders of other libraries."""

import copy
import random
import types
import warnings

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

from fabric import Fabric
from fabric.errors import CheckpointError, MismatchError
from tests_fabric.helpers.cases import cases
from tests_fabric.helpers.harness import JOBS, assert_close, jobs, on_ranks, seeded, weights
from tests_fabric.helpers.loading import Noisy, Numbers, StatefulStream, Stream, flat, joined, one_pass, rows, unpadded

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:'set_vital' is deprecated")


def check_resume(fabric, folder, build, stops, **options):
    """Stop in the second epoch, go through a file, and see the rest of it and the third. Returns the second."""
    fabric.seed_everything(0)
    loader = fabric.setup_dataloader(build(), **options)
    unpadded(loader)
    fabric.save(folder / "start", {"loader": loader})
    second, third = unpadded(loader)[0], unpadded(loader)[0]
    for stop in stops:
        loader, again = (fabric.setup_dataloader(build(), **options) for _ in range(2))
        fabric.load(folder / "start", {"loader": loader})
        begun, _ = unpadded(loader, stop % (len(second) + 1))
        fabric.save(folder / "within", {"loader": loader})
        fabric.load(folder / "within", {"loader": again})
        assert (begun + unpadded(again)[0], unpadded(again)[0]) == (second, third), stop
    return second


class Generated(IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return iter(self.samples())


def augmented(labels):
    """Its noise comes from a generator that nothing seeds."""
    return Generated(lambda: ((np.random.default_rng().random(3), label) for label in labels))


@on_ranks(["ddp3"])
def test_a_stream_that_all_ranks_read_is_refused(fabric):
    fabric.seed_everything(0)
    objects = [types.SimpleNamespace(words={"a", str(n)}, x=torch.tensor([n]).bfloat16()) for n in range(4)]
    for loader in [
        DataLoader(Stream(range(6)), 2),
        DataLoader(Stream(range(6), shuffle=True), 2, num_workers=1),
        DataLoader(Stream({"text": str(n), "more": [n, (n,)]} for n in range(6)), 2),
        DataLoader(Stream(objects), 2, collate_fn=list),
        DataLoader(Generated(lambda: (torch.randn(2) + n for n in range(6))), None),
        DataLoader(augmented(range(8)), 4),
    ]:
        with pytest.raises(MismatchError, match="gave all ranks the same first batch.*split_stream=True"):
            next(iter(fabric.setup_dataloader(loader)))
    meant = fabric.setup_dataloader(DataLoader(Stream(range(6)), 2), use_distributed_sampler=False)
    assert flat(one_pass(meant)) == list(range(6))


@on_ranks(["ddp3"])
def test_a_stream_that_splits_itself_is_read_once_and_in_silence(fabric):
    def shuffled():
        for n in random.sample(range(18), 18)[fabric.global_rank :: 3]:
            yield {"n": n, "mask": torch.ones(2), "noise": np.random.rand() + random.random() + torch.rand(()).item()}

    fabric.seed_everything(0)
    warnings.simplefilter("error", UserWarning)
    warnings.filterwarnings("ignore", "This DataLoader will create")
    only_once = iter(range(fabric.global_rank, 9, 3))
    loader = fabric.setup_dataloader(DataLoader(Generated(lambda: only_once), 2))
    assert sorted(fabric.gather(flat(one_pass(loader)))) == list(range(9))
    for options in ({}, {"num_workers": 1}, {"num_workers": 1, "persistent_workers": True}):
        loader = fabric.setup_dataloader(DataLoader(Generated(shuffled), 2, **options))
        for _ in range(2):
            batches = list(loader)
            assert sorted(fabric.gather(flat(map(rows, batches)))) == list(range(18))
            assert len(set(fabric.gather(flat(batch["noise"].tolist() for batch in batches[1:])))) == 12


@pytest.mark.slow
@on_ranks(["ddp2"])
def test_one_rank_may_read_a_stream_alone(fabric):
    loader = fabric.setup_dataloader(DataLoader(Stream(range(4)), 2))
    if fabric.is_global_zero:
        assert one_pass(loader) == one_pass(loader) == [[0, 1], [2, 3]]
    fabric.barrier()
    if not fabric.is_global_zero:  # however late it comes
        with pytest.raises(MismatchError, match="split_stream"):
            one_pass(loader)


@on_ranks(["ddp3"])
def test_a_split_stream_must_be_the_same_on_all_ranks(fabric):
    order = random.Random(fabric.global_rank // 2).sample(range(40), 40)
    for stream in (Stream(order), augmented(order), Stream((n, torch.ones(2)) for n in order)):
        with pytest.raises(MismatchError, match="gave rank 2 other batches than rank 0"):
            next(iter(fabric.setup_dataloader(DataLoader(stream, 2), split_stream=True)))
    loader = fabric.setup_dataloader(DataLoader(augmented(range(9)), 1), split_stream=True)
    assert sorted(fabric.gather([label.item() for _, label in loader])) == list(range(9))


@on_ranks(["tp2x2"])
def test_tensor_partners_need_the_same_stream(fabric):
    by_data_rank = fabric.setup_dataloader(DataLoader(Stream(range(fabric.data_rank, 8, 2)), 2))
    assert flat(one_pass(by_data_rank)) == list(range(fabric.data_rank, 8, 2))
    for samples, message in [(range(fabric.global_rank, 8, 4), "fabric.data_rank"), (range(8), "split_stream")]:
        with pytest.raises(MismatchError, match=message):
            one_pass(fabric.setup_dataloader(DataLoader(Stream(samples), 2)))


def time_first(samples):
    """Its first dimension has nothing to do with the number of samples."""
    return torch.tensor(samples).expand(1 + int(samples[0]) % 4, -1)[..., None]


@on_ranks(["ddp2", "ddp3", "fsdp3"])
def test_a_split_streams_last_step_is_that_of_one_process(fabric):
    def trained(model, batches, backward, set_up=lambda optimizer: optimizer):
        optimizer = set_up(torch.optim.SGD(model.parameters(), lr=0.01))
        for batch in batches:
            optimizer.zero_grad()
            backward(model(batch).square().mean())
            optimizer.step()
        return weights(model)

    for count, workers in [(10, 0), (13, 1), (17, 0)]:
        samples = [float(n) for n in range(count)]
        with seeded(0):
            plain = torch.nn.Linear(1, 1)
        loader = DataLoader(Stream(samples), 3, collate_fn=time_first, num_workers=workers)
        model, loader = fabric.setup(copy.deepcopy(plain)), fabric.setup_dataloader(loader, split_stream=True)
        whole = DataLoader(samples, 3 * fabric.world_size, collate_fn=time_first)
        expected = trained(plain, whole, torch.Tensor.backward)
        assert_close(trained(model, loader, fabric.backward, fabric.setup_optimizers), expected)


class Remembering(IterableDataset):
    """Each pass goes on where the last one has stopped."""

    start = 0

    def __iter__(self):
        self.start += 4
        return iter(range(self.start - 4, self.start))


class ByEpoch(IterableDataset):
    def set_epoch(self, epoch):
        self.start = 10 * epoch

    def __iter__(self):
        return iter(range(self.start, self.start + 4))


def persistent(stream):
    return DataLoader(stream, 2, num_workers=1, persistent_workers=True)


def test_persistent_workers_keep_their_stream_and_a_resume_without_it_is_refused():
    fabric = Fabric(accelerator="cpu")
    loader, states = fabric.setup_dataloader(persistent(Remembering())), []
    seen = flat(one_pass(loader))
    states.append(loader.state_dict())
    for batch in loader:
        seen += rows(batch)
        states.append(loader.state_dict())
        if len(states) == 3:
            next(iter(loader))  # a peek gets workers of its own
    assert seen + flat(one_pass(loader)) == list(range(12))
    for state in states[:2]:
        again = fabric.setup_dataloader(persistent(Remembering()))
        again.load_state_dict(state)
        with pytest.raises(CheckpointError, match="what its persistent workers have read before"):
            one_pass(again)


@on_ranks(["single"])
def test_persistent_workers_follow_the_epoch_and_resume(fabric, tmp_path):
    assert check_resume(fabric, tmp_path, lambda: persistent(ByEpoch()), [1]) == [[10, 11], [12, 13]]

    # Each loader goes on with the other's epoch. Older versions saved three keys fewer, and had no persistent workers.
    stream, newer_keys = Stream(range(12), shuffle=True), ("own_draws", "persistent_workers", "first_batch")
    fresh, kept = fabric.setup_dataloaders(DataLoader(stream, 2, num_workers=1), persistent(stream))
    for first, second, left_out in [(fresh, kept, ()), (kept, fresh, ()), (fresh, kept, newer_keys)]:
        batches = iter(first)
        next(batches)
        second.load_state_dict({key: value for key, value in first.state_dict().items() if key not in left_out})
        assert one_pass(second) == one_pass(batches)


@jobs(["ddp2", "ddp3"])
@pytest.mark.parametrize("exact", [False, True])
def test_split_stream_deals_the_batches_out(job, exact):
    class Sized(Stream):
        def __len__(self):
            return 20

    def scenario(fabric):
        fabric.seed_everything(fabric.global_rank)
        loader = fabric.setup_dataloader(DataLoader(Sized(range(20), shuffle=True), 3), split_stream=True, exact=exact)
        batches, _ = unpadded(loader)
        assert len(loader) == len(batches)
        return batches

    (alone,), ranks = JOBS["single"].run(scenario), job.run(scenario)
    assert [list(filter(None, own)) for own in ranks] == [alone[rank :: job.ranks] for rank in range(job.ranks)]
    assert all(flat(ranks)) if exact else len(set(map(len, ranks))) == 1


@on_ranks(["single", "ddp3"])
def test_a_stream_goes_on_by_replay_or_by_its_own_state(fabric, tmp_path):
    for build, stops in [
        (lambda: DataLoader(Stream(range(20), shuffle=True), 3), [1, 2, -1]),
        (lambda: DataLoader(StatefulStream(20), 3), [1, 2, -1]),
        (lambda: DataLoader(StatefulStream(17), 3), [-1]),
        (lambda: DataLoader(StatefulStream(18), 3), [-1]),
        (lambda: DataLoader(StatefulStream(21), 3), [-1]),
    ]:
        second = check_resume(fabric, tmp_path, build, stops, split_stream=True)
        seen = sorted(fabric.gather(flat(second)))
        assert seen == list(range(len(seen))) and len(seen) >= 17


@on_ranks(["ddp2"])
def test_a_stream_that_splits_itself_goes_on_with_workers(fabric, tmp_path):
    def build():
        stream = Stream(range(fabric.global_rank, 20, 2), shuffle=True)
        return DataLoader(stream, 2, num_workers=2, persistent_workers=True)

    second = check_resume(fabric, tmp_path, build, [3], use_distributed_sampler=False)
    assert sorted(fabric.gather(flat(second))) == list(range(20))
    check_resume(fabric, tmp_path, lambda: DataLoader(build().dataset, 2), [1, 2, 3])


def test_a_stream_with_its_own_state_reads_nothing_twice():
    loader, again = Fabric(accelerator="cpu").setup_dataloaders(*(DataLoader(StatefulStream(9), 2) for _ in range(2)))
    again.load_state_dict(unpadded(loader, 2)[1])
    assert flat(one_pass(again)) == again.dataset.read == [4, 5, 6, 7, 8]


@pytest.mark.parametrize("build", [lambda: Stream(range(40), shuffle=True), lambda: StatefulStream(40)])
def test_a_split_stream_goes_on_with_other_ranks_and_batch_size(build):
    def scenario(fabric, size, steps=None, state=None):
        loader = fabric.setup_dataloader(DataLoader(build(), size), split_stream=True)
        if state:
            loader.load_state_dict(state)
        return unpadded(loader, steps)

    stopped = JOBS["ddp2"].run(scenario, 3, steps=2)
    resumed = JOBS["ddp3"].run(scenario, 4, state=stopped[0][1])
    assert sorted(flat(joined(own for own, _ in stopped + resumed))) == list(range(40))


def _set_up_twelve(fabric, data=None, size=2, **options):
    loader = DataLoader(data or Stream(range(12)), size, **options)
    return fabric.setup_dataloader(loader, use_distributed_sampler=False)


def _state_after_two_batches(fabric, **options):
    return unpadded(_set_up_twelve(fabric, **options), 2)[1]


def test_a_stream_cannot_go_on_with_another_number_of_ranks():
    state = JOBS["ddp2"].run(_state_after_two_batches)[0]
    with pytest.raises(CheckpointError, match="world_size=1.*world_size=2.*number of ranks"):
        _set_up_twelve(Fabric(accelerator="cpu")).load_state_dict(state)


@pytest.mark.parametrize(
    ("saved", "loaded", "words"),
    [
        pytest.param({}, {"size": 3}, "batch_size=3.*batch_size=2", id="batch size"),
        pytest.param({}, {"num_workers": 1}, "num_workers=1.*num_workers=0", id="workers"),
        pytest.param({}, {"data": Numbers(12)}, "that of a stream", id="stream to map-style"),
        pytest.param({"data": Numbers(12)}, {}, "that of a map-style", id="map-style to stream"),
    ],
)
def test_a_stream_cannot_go_on_with_another_loader(saved, loaded, words):
    fabric = Fabric(accelerator="cpu")
    state = _state_after_two_batches(fabric, **saved)
    with pytest.raises(CheckpointError, match=words):
        _set_up_twelve(fabric, **loaded).load_state_dict(state)


@on_ranks(["ddp2"])
def test_a_streams_workers_draw_their_first_batch_apart_only_if_asked(fabric):
    for workers in (False, True):
        fabric.seed_everything(0, workers=workers)
        loader = DataLoader(Stream(range(30), shuffle=True), 30, num_workers=1)
        first, second = fabric.gather(one_pass(fabric.setup_dataloader(loader, use_distributed_sampler=False)))
        assert (first != second) == workers


@on_ranks(["ddp3"])
@pytest.mark.parametrize("stop", ["within", "last batch", "after the loop"])
def test_in_step_resumes_with_all_ranks_in_one_epoch(fabric, stop, tmp_path):
    def run():
        fabric.seed_everything(fabric.global_rank)
        stream = Stream(range(6 + 4 * fabric.global_rank), shuffle=True)
        loader = fabric.setup_dataloader(DataLoader(stream, 2), use_distributed_sampler=False)
        state = {"loader": loader, "seen": []}
        resumed = fabric.resume(tmp_path, state)
        for epoch in range(loader.epoch, 3):
            for batch in fabric.in_step(loader):
                state["seen"].append([epoch, loader.epoch, fabric.gather(rows(batch))])
                if not resumed and len(state["seen"]) == {"within": 4, "last batch": 6}.get(stop):
                    fabric.checkpoint(tmp_path, state, step=1)
            assert loader.epoch == epoch + 1
            if not resumed and epoch == 1 and stop == "after the loop":
                fabric.checkpoint(tmp_path, state, step=1)
        return resumed, state["seen"]

    _, expected = run()
    assert len(expected) == 9
    assert run() == (1, expected)


def _stream_of(table):
    return table.to_iterable_dataset(num_shards=4)


def _own_share(fabric, table):
    from datasets.distributed import split_dataset_by_node

    return DataLoader(split_dataset_by_node(_stream_of(table), fabric.global_rank, fabric.world_size), 4)


# How to make the loader, where to stop, and the options of its set-up.
HUGGING_FACE_LOADERS = {
    "table": (lambda _, table: DataLoader(table, 5, shuffle=True), [2, -1], {}),
    "stream": (lambda _, table: DataLoader(_stream_of(table), 5), [1, 2, -1], {"split_stream": True}),
    "shuffled and mapped stream": (
        lambda _, table: DataLoader(_stream_of(table).shuffle(0, buffer_size=5).map(dict), 5),
        [1, 2],
        {"split_stream": True},
    ),
    "shuffled stream in a worker": (
        lambda _, table: DataLoader(_stream_of(table).shuffle(0, buffer_size=5), 5, num_workers=1),
        [2],
        {"split_stream": True},
    ),
    "split_dataset_by_node": (_own_share, [2, -1], {"use_distributed_sampler": False}),
}


def _resume_table(fabric, build, stops, options, table, folder):
    second = check_resume(fabric, folder, lambda: build(fabric, table), stops, **options)
    assert sorted(fabric.gather(flat(second))) == list(range(24))


@cases(HUGGING_FACE_LOADERS)
@jobs(["single", "ddp2"])
def test_hugging_face_datasets(job, case, tmp_path):
    table = pytest.importorskip("datasets").Dataset.from_dict({"n": list(range(24))}).with_format("torch")
    case.run(job, _resume_table, table, tmp_path)


def test_a_peek_in_a_loop_does_not_move_a_streams_saved_place():
    datasets = pytest.importorskip("datasets")
    table = datasets.Dataset.from_dict({"n": list(range(12))})
    fabric = Fabric(accelerator="cpu")
    loader, again = fabric.setup_dataloaders(*(DataLoader(table.to_iterable_dataset(), 2) for _ in range(2)))
    for step, _ in enumerate(loader):
        if step == 2:
            next(iter(loader))
            again.load_state_dict(loader.state_dict())
    assert flat(one_pass(again)) == list(range(6, 12))


@pytest.mark.slow
@jobs(["single", "ddp2"])
@pytest.mark.parametrize("workers", [0, 2])
def test_torchdatas_stateful_loader(job, workers, tmp_path):
    Stateful = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader

    def scenario(fabric):
        stops = [2] if workers else [1, 2, -1]
        data = Noisy(20) if workers else Numbers(20)
        second = check_resume(fabric, tmp_path, lambda: Stateful(data, 3, shuffle=True, num_workers=workers), stops)
        assert sorted(fabric.gather(torch.tensor(flat(second)).view(len(flat(second)), -1)[:, 0])) == list(range(20))
        options = {"split_stream": True}
        second = check_resume(
            fabric, tmp_path, lambda: Stateful(StatefulStream(20), 3, num_workers=workers), stops, **options
        )
        assert sorted(fabric.gather(flat(second))) == list(range(20))

    job.run(scenario)
