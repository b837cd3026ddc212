"""The contract of the collectives, written once and run over every transport."""

import copy
import time
from collections import namedtuple
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch.distributed import ReduceOp

from fabric.errors import ConfigError, MismatchError, OutOfStepError
from tests_fabric.helpers.harness import JOBS, TRANSPORTS, assert_close, assert_same, jobs, on_gpus, on_ranks

SEVERAL = [name for name in TRANSPORTS if JOBS[name].ranks > 1]
SEVERAL_ON_CPU = [name for name in SEVERAL if JOBS[name].accelerator == "cpu"]
Pair = namedtuple("Pair", "first second")


@dataclass(frozen=True)
class Scores:
    loss: object
    count: object


def ranks_of(fabric):
    return torch.arange(fabric.world_size, dtype=torch.float32)


@on_ranks(TRANSPORTS)
def test_every_operation(fabric):
    values = ranks_of(fabric) + 2
    ops = {"sum": values.sum(), "mean": values.mean(), " AVG": values.mean(), "min": values.min(), "Max": values.max()}
    ops |= {
        "product": values.prod(),
        ReduceOp.SUM: values.sum(),
        ReduceOp.AVG: values.mean(),
        ReduceOp.MIN: values.min(),
    }
    for caller in (fabric, fabric.strategy):
        for size in (1, 400):  # the first travels with the check, and the second after it
            for op, expected in ops.items():
                result = caller.all_reduce(
                    torch.full((size,), fabric.global_rank + 2.0, device=fabric.device), reduce_op=op
                )
                assert_close(result, expected.expand(size))
        for op in ("summ", "median", ReduceOp.BAND):
            with pytest.raises(ValueError, match="reduce_op"):
                caller.all_reduce(1, reduce_op=op)


@on_ranks(TRANSPORTS)
def test_numbers_become_tensors(fabric):
    size, rank = fabric.world_size, fabric.global_rank
    assert fabric.all_reduce(rank + 1).item() == (size + 1) / 2  # the mean of 1 and 2 is not 1
    total = fabric.all_reduce(2**40 + rank, reduce_op="sum")
    assert (total.dtype, total.device, total.item()) == (torch.int64, fabric.device, size * 2**40 + sum(range(size)))
    assert fabric.all_reduce(True, reduce_op="sum").item() == size
    assert fabric.all_reduce(rank == 0, reduce_op="min").item() is (size == 1)
    assert fabric.all_reduce([np.float32(rank), None], reduce_op="max") == [size - 1, None]
    assert fabric.all_reduce(torch.tensor(60000, dtype=torch.float16, device=fabric.device)).item() == 60000


@on_ranks([*TRANSPORTS, "npu-ddp2"])
def test_python_floats_keep_all_their_digits(fabric):
    size, values = fabric.world_size, [16777217.0, 1800000003.5, 1e-50, np.float64(0.1)]
    device = fabric.device if fabric.accelerator.supports_float64 else torch.device("cpu")
    for beside in (torch.ones((), device=fabric.device), torch.ones(400, device=fabric.device)):
        *floats, tensor = fabric.all_reduce([*values, beside], reduce_op="max")
        assert [(value.item(), value.device) for value in floats] == [(value, device) for value in values]
        assert (tensor.dtype, tensor.device) == (torch.float32, fabric.device)
    assert fabric.all_reduce(2.0**40 + fabric.global_rank).item() == 2**40 + (size - 1) / 2
    assert fabric.all_gather(1e-50).reshape(-1).tolist() == [1e-50] * size
    assert [rows.reshape(-1).tolist() for rows in fabric.all_gather(values)] == [[value] * size for value in values]


@on_ranks(TRANSPORTS)
def test_the_input_receives_the_result_where_it_can(fabric):
    rank, mean = float(fabric.global_rank), ranks_of(fabric).mean()
    plain, strided = torch.full((2, 3), rank, device=fabric.device), torch.full((2, 3), rank, device=fabric.device).T
    counted, trained = (
        torch.tensor(int(rank), device=fabric.device),
        torch.tensor(rank, device=fabric.device, requires_grad=True),
    )
    for data in (plain, strided, counted, [counted, trained], torch.tensor(rank, device=fabric.device).expand(2)):
        for result in torch.utils._pytree.tree_leaves(fabric.all_reduce(data)):
            assert_close(result, mean.expand(result.shape))
            assert not result.requires_grad
    assert_close((plain, strided), (mean.expand(2, 3), mean.expand(3, 2)))
    assert counted.item() == trained.item() == rank
    fabric.all_reduce({"count": counted}, reduce_op="sum")
    assert counted.item() == ranks_of(fabric).sum()


@on_ranks(TRANSPORTS)
def test_nested_data_is_matched_by_key(fabric):
    rank, total = fabric.global_rank, sum(range(fabric.world_size))
    items = [
        ("a", rank * 1.0),
        ("b", rank * 100.0),
        ("c", Scores(Pair(rank, [torch.full((2,), rank)]), torch.empty(0, 3))),
    ]
    data = dict(items[::-1] if rank % 2 else items)
    result = fabric.all_reduce(data, reduce_op="sum")
    assert list(result) == list(data)
    assert (result["a"], result["b"], result["c"].loss.first) == (total, 100 * total, total)
    assert (result["c"].loss.second[0].tolist(), result["c"].count.shape) == ([total, total], (0, 3))
    stacked = fabric.all_gather(dict(items[1::-1] if rank % 2 else items[:2]))
    assert_same(stacked["b"].reshape(-1), ranks_of(fabric).double() * 100)


@on_ranks(TRANSPORTS)
def test_large_tensors_give_every_rank_the_same_bits(fabric):
    parts = [torch.randn(700_001, generator=torch.Generator().manual_seed(rank)) for rank in range(fabric.world_size)]
    own = parts[fabric.global_rank].to(fabric.device)
    assert_same(fabric.all_gather(own).reshape(fabric.world_size, -1), torch.stack(parts))
    assert_same(fabric.broadcast(own.clone(), src=fabric.world_size - 1), parts[-1])
    total = fabric.all_reduce(own.clone(), reduce_op="sum")
    assert_close(total, sum(parts))
    assert_same(total, fabric.broadcast(total.clone()))
    assert fabric.gather([bytes([fabric.global_rank]) * (1_200_000 * fabric.global_rank)])[-1].count(
        fabric.world_size - 1
    ) == 1_200_000 * (fabric.world_size - 1)


@on_ranks(TRANSPORTS)
def test_broadcast(fabric):
    src = fabric.world_size - 1
    sent = {"text": "é" * 3000, "scores": Scores(torch.arange(6).view(2, 3).T, {1, 2}), "flag": torch.tensor(True)}
    for caller in (fabric, fabric.strategy):
        got = caller.broadcast(sent if fabric.global_rank == src else None, src=src)
        assert (got["text"], got["scores"].count, got["flag"].item()) == (sent["text"], {1, 2}, True)
        assert got["scores"].loss.device == fabric.device
        assert_same(got["scores"].loss, sent["scores"].loss)
    assert fabric.broadcast(fabric.global_rank) == 0
    with pytest.raises(ConfigError, match="src=9"):
        fabric.broadcast(1, src=9)


@on_ranks(TRANSPORTS)
def test_all_gather(fabric):
    size, rank = fabric.world_size, fabric.global_rank
    lead = (size,) if size > 1 else ()
    for caller in (fabric, fabric.strategy):
        assert_same(caller.all_gather(rank), torch.arange(size).view(lead))
        own = torch.full((2,), rank + 1.0, device=fabric.device, requires_grad=True)
        stacked = caller.all_gather(own)
        assert (stacked.shape, stacked.requires_grad, stacked.device) == ((*lead, 2), False, fabric.device)
        factors = (ranks_of(fabric) + 1)[:, None].to(fabric.device) * (rank + 1)
        (caller.all_gather(own, sync_grads=True) * factors).sum().backward()
        assert own.grad.tolist() == [(rank + 1) * sum(range(1, size + 1))] * 2
    with pytest.raises(ConfigError, match=r"data\['name'\] is a str.*gather"):
        fabric.all_gather({"name": "x"})


@on_ranks(TRANSPORTS)
def test_gather(fabric):
    size, rank = fabric.world_size, fabric.global_rank
    ranks = list(range(size))
    rows = torch.full((rank, 2), rank) if rank else torch.empty(0)
    data = {"rows": rows, "list": [rank] * rank, "name": f"r{rank}", "pair": (torch.tensor(rank * 1.0), rank)}
    got = fabric.gather(dict(reversed(data.items())) if rank % 2 else data)
    assert got["rows"].tolist() == [[r, r] for r in ranks for _ in range(r)]
    assert got["rows"].device == fabric.device
    assert (got["list"], got["name"]) == ([r for r in ranks for _ in range(r)], [f"r{r}" for r in ranks])
    assert (got["pair"][0].tolist(), got["pair"][1]) == (ranks, ranks)
    assert fabric.gather(None) == [None] * size


@on_ranks(TRANSPORTS)
def test_gradients_flow_through_gather(fabric):
    size, rank = fabric.world_size, fabric.global_rank
    # The last rank has no rows, and only the first has a gradient for the scalar.
    length = rank + 1 if rank < size - 1 or size == 1 else 0
    rows = torch.ones(length, 2, device=fabric.device, requires_grad=length > 0)
    scalar = torch.tensor(2.0, device=fabric.device, requires_grad=rank == 0)
    got = fabric.gather({"rows": rows, "more": (scalar, [scalar * 3]), "labels": torch.ones(1)})
    assert not got["labels"].requires_grad
    ((got["rows"].sum() + got["more"][0].sum() + got["more"][1][0]) * (rank + 1)).backward()
    total = sum(range(1, size + 1))
    assert not length or rows.grad.tolist() == [[total] * 2] * length
    assert rank or scalar.grad.item() == 4 * total
    with torch.no_grad():
        assert not fabric.gather([scalar])[0].requires_grad


@on_ranks(TRANSPORTS)
def test_gather_pads_the_other_axes(fabric):
    size, rank = fabric.world_size, fabric.global_rank
    got = fabric.gather({"tokens": torch.full((1, rank + 1), rank)}, pad_value=-100)["tokens"]
    assert got.tolist() == [[r] * (r + 1) + [-100] * (size - r - 1) for r in range(size)]
    own = torch.ones(1, rank + 1, size - rank, device=fabric.device, requires_grad=True)
    fabric.gather(own, pad_value=0).sum().backward()
    assert_same(own.grad, torch.full(own.shape, float(size)))
    with pytest.raises(ConfigError, match="pad_value='0'"):
        fabric.gather(own, pad_value="0")


@on_ranks(SEVERAL)
def test_batch_norm_uses_the_global_batch(fabric):
    batch = torch.arange(4.0 * fabric.world_size).view(-1, 2).sqrt().requires_grad_()
    plain, rows = torch.nn.BatchNorm1d(2), slice(2 * fabric.global_rank, 2 * fabric.global_rank + 2)
    layer, own = fabric.setup(copy.deepcopy(plain)), batch[rows].detach().to(fabric.device).requires_grad_()
    output, expected = layer(own), plain(batch)
    (gradient,), (expected_gradient,) = (
        torch.autograd.grad(y.exp().sum(), x) for y, x in ((output, own), (expected, batch))
    )
    assert_close((output, gradient), (expected[rows], expected_gradient[rows]), 1e-4)
    assert_close(layer.state_dict(), plain.state_dict())


@on_ranks(SEVERAL)
def test_gather_names_what_it_cannot_join(fabric):
    with pytest.raises(MismatchError, match=r"(?s)data\['x'\].*rank 1: torch.float32 of shape \[1, 2\].*pad_value"):
        fabric.gather({"x": torch.zeros(1, 1 + fabric.global_rank)})
    with pytest.raises(MismatchError, match="keys"):
        fabric.gather({fabric.global_rank: 1})


@pytest.mark.cpu_only("on a device the error comes later, which the next test covers")
@on_ranks(SEVERAL_ON_CPU)
def test_unequal_data_is_an_error_on_every_rank(fabric):
    odd = fabric.global_rank == 1
    cases = [
        (torch.zeros(3, 2) if odd else torch.zeros(2, 3), r"rank 1 \(.*contract.py:\d+\): data is .* \[3, 2\]"),
        (torch.zeros(5000 if odd else 2), r"\[5000\]"),
        (torch.zeros(2, dtype=torch.int32 if odd else torch.float32), "int32"),
        ({"accuracy" if odd else "loss": 1.0}, "accuracy"),
    ]
    for data, message in cases:
        for call in (fabric.all_reduce, fabric.all_gather):
            with pytest.raises(MismatchError, match=f"(?s){message}.*gather"):
                call(data)
    with pytest.raises(MismatchError, match=r"fabric.gather\(\).*exact=False"):
        fabric.all_gather(torch.zeros(1 + odd))
    with pytest.raises(MismatchError, match="reduce_op='max'"):
        fabric.all_reduce(1, reduce_op="max" if odd else "sum")
    assert fabric.all_reduce(1, reduce_op="sum") == fabric.world_size  # and the job can go on


def _reduce_unequal_shapes_and_save(fabric, path):
    fabric.all_reduce(torch.zeros((3, 2) if fabric.global_rank else (2, 3), device=fabric.device))
    fabric.save(path, {"step": 1})


@jobs([name for name in SEVERAL if on_gpus() or name not in SEVERAL_ON_CPU])
def test_unequal_device_tensors_are_found_before_a_checkpoint(job, tmp_path):
    with pytest.raises(MismatchError, match=r"\[3, 2\]"):
        job.run(_reduce_unequal_shapes_and_save, tmp_path / "never.ckpt")
    assert not list(tmp_path.iterdir())


@pytest.mark.cpu_only("on a device the error may end the job, which the next test covers")
@on_ranks(SEVERAL_ON_CPU)
def test_different_calls_are_named(fabric):
    with pytest.raises(OutOfStepError, match=r"(?s)rank 0: barrier +\S*contract.py:\d+.*rank 1: all_reduce"):
        fabric.all_reduce(1.0) if fabric.global_rank else fabric.barrier()


@jobs(["cuda-ddp2", "cuda-ddp3"])
def test_different_calls_on_gpus_end_the_job_and_are_named(job):
    with pytest.raises(OutOfStepError, match=r"(?s)rank 0: barrier +\S*contract.py:\d+.*rank 1: all_reduce"):
        job.run(lambda fabric: fabric.all_reduce(1.0) if fabric.global_rank else fabric.barrier())


@on_ranks(TRANSPORTS)
def test_barrier_and_rank_zero_first(fabric, tmp_path):
    time.sleep(0.05 * fabric.global_rank)
    (tmp_path / f"arrived{fabric.global_rank}").touch()
    fabric.barrier("all have arrived")
    assert len(list(tmp_path.glob("arrived*"))) == fabric.world_size
    for local in (False, True):
        with fabric.rank_zero_first(local):
            if fabric.is_global_zero:
                time.sleep(0.1)
                (tmp_path / f"ready{local}").touch()
            assert (tmp_path / f"ready{local}").exists()
    with pytest.raises(KeyError, match="download"), fabric.rank_zero_first():
        assert fabric.is_global_zero
        raise KeyError("download")


@on_ranks(TRANSPORTS)
def test_in_step_ends_with_the_shortest(fabric):
    assert list(fabric.in_step(range(5 - fabric.global_rank))) == list(range(6 - fabric.world_size))
    assert list(fabric.in_step([None] * fabric.global_rank)) == []


@on_ranks(["ddp3", "ddp3-gloo"])
def test_subgroups(fabric):
    group = torch.distributed.new_group([0, 2])
    if fabric.global_rank != 1:
        assert fabric.all_reduce(fabric.global_rank, group=group, reduce_op="sum") == 2
        assert fabric.all_reduce(torch.ones(999), group=group, reduce_op="sum").tolist() == [2] * 999
        assert fabric.all_gather(fabric.global_rank, group=group).tolist() == [0, 2]
    assert fabric.all_reduce(1, reduce_op="sum") == 3


@pytest.mark.cpu_only("it reads gloo's events in the profiler")
@on_ranks(["ddp2-gloo"])
def test_a_dict_goes_over_the_wire_in_one_call_per_dtype(fabric):
    def calls(size):
        data = {n: torch.full((size,), fabric.global_rank + (1 if n % 2 else 1.0)) for n in range(20)}
        with torch.profiler.profile() as profile:
            fabric.all_reduce(data, reduce_op="sum")
        return sorted(event.name for event in profile.events() if event.name.startswith("gloo:"))

    assert calls(1) == ["gloo:all_gather", "gloo:all_reduce"]  # so little travels inside the check's own messages
    assert calls(1000) == ["gloo:all_reduce"] * 3  # the check, and one for each dtype
