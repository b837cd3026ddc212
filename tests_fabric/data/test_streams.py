"""Streams, `in_step`, and the data sets and loaders of other libraries."""

import warnings

import pytest
import torch
from torch.utils.data import DataLoader

from fabric import Fabric
from fabric.errors import CheckpointError
from tests_fabric.helpers.harness import JOBS, jobs, on_ranks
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


@on_ranks(["ddp2"])
def test_a_stream_is_left_whole_with_a_warning(fabric):
    with pytest.warns(UserWarning, match="Stream is a stream.*same data.*split_stream=True"):
        loader = fabric.setup_dataloader(DataLoader(Stream(range(6)), 2))
    assert flat(one_pass(loader)) == list(range(6))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        fabric.setup_dataloader(DataLoader(Stream(range(6)), 2), use_distributed_sampler=False)
        fabric.setup_dataloader(DataLoader(Stream(range(6)), 2), split_stream=True)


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


def test_a_stream_that_cannot_go_on_says_so():
    def set_up(fabric, data=None, size=2, **options):
        loader = DataLoader(data or Stream(range(12)), size, **options)
        return fabric.setup_dataloader(loader, use_distributed_sampler=False)

    fabric = Fabric(accelerator="cpu")
    two_ranks = JOBS["ddp2"].run(lambda fabric: unpadded(set_up(fabric), 2)[1])[0]
    one_rank, indexed = unpadded(set_up(fabric), 2)[1], unpadded(set_up(fabric, Numbers(12)), 2)[1]
    for state, options, words in [
        (two_ranks, {}, "world_size=1.*world_size=2.*number of ranks"),
        (one_rank, {"size": 3}, "batch_size=3.*batch_size=2"),
        (one_rank, {"num_workers": 1}, "num_workers=1.*num_workers=0"),
        (one_rank, {"data": Numbers(12)}, "that of a stream"),
        (indexed, {}, "that of a map-style"),
    ]:
        with pytest.raises(CheckpointError, match=words):
            set_up(fabric, **options).load_state_dict(state)


@on_ranks(["ddp2"])
def test_a_streams_workers_draw_apart(fabric):
    for workers in (False, True):
        fabric.seed_everything(0, workers=workers)
        loader = DataLoader(Stream(range(30), shuffle=True), 30, num_workers=1)
        first, second = fabric.gather(one_pass(fabric.setup_dataloader(loader, use_distributed_sampler=False)))
        assert first != second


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


@jobs(["single", "ddp2"])
def test_hugging_face_datasets(job, tmp_path):
    datasets = pytest.importorskip("datasets")
    table = datasets.Dataset.from_dict({"n": list(range(24))}).with_format("torch")

    def scenario(fabric):
        def stream():
            return table.to_iterable_dataset(num_shards=4)

        def own_share():
            from datasets.distributed import split_dataset_by_node

            share = split_dataset_by_node(stream(), fabric.global_rank, fabric.world_size)
            return DataLoader(share, 4)

        for build, stops, options in [
            (lambda: DataLoader(table, 5, shuffle=True), [2, -1], {}),
            (lambda: DataLoader(stream(), 5), [1, 2, -1], {"split_stream": True}),
            (lambda: DataLoader(stream().shuffle(0, buffer_size=5).map(dict), 5), [1, 2], {"split_stream": True}),
            (lambda: DataLoader(stream().shuffle(0, buffer_size=5), 5, num_workers=1), [2], {"split_stream": True}),
            (own_share, [2, -1], {"use_distributed_sampler": False}),
        ]:
            second = check_resume(fabric, tmp_path, build, stops, **options)
            assert sorted(fabric.gather(flat(second))) == list(range(24))

    job.run(scenario)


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
