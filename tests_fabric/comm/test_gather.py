"""`gather` in training and in a score: as `torch.cat` in one process, with each sample once."""

import copy
import sys

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from fabric.errors import MismatchError, OutOfStepError
from tests_fabric.helpers.gpt import mesh_job
from tests_fabric.helpers.harness import Block, assert_close, jobs, on_ranks, seeded, weights


def pairs(rows):
    return torch.randn(2, rows, 4, generator=torch.Generator().manual_seed(rows))


def encoder():
    with seeded(0):
        return nn.Sequential(nn.Linear(4, 4), Block(4))


def contrastive_loss(queries, documents, first=0):
    return F.cross_entropy(queries @ documents.T, first + torch.arange(len(queries), device=queries.device))


def stepped(model, loss):
    loss.backward()
    torch.optim.SGD(model.parameters(), lr=1).step()
    return weights(model)


def with_sgd(fabric, model):
    return fabric.setup(model, torch.optim.SGD(model.parameters(), lr=1))


@on_ranks(["single", "ddp2", "ddp3-gloo", "zero3", "fsdp3", "tp2x2", "cuda-ddp3", "cuda-fsdp2"])
def test_a_contrastive_loss_takes_the_step_of_one_process(fabric):
    queries, documents = pairs(7)
    plain = encoder()
    expected = stepped(plain, contrastive_loss(plain(queries), plain(documents)))
    own = torch.arange(7).tensor_split(fabric.data_world_size)[fabric.data_rank]
    queries, documents = fabric.to_device((queries[own], documents[own]))

    model, optimizer = with_sgd(fabric, encoder())
    loss = contrastive_loss(model(queries), fabric.gather(model(documents)), int(own[0]))
    logged = fabric.gather(loss)  # it has a graph, through which no backward pass comes
    fabric.backward(loss, weight=len(own))
    optimizer.step()
    assert_close(weights(model), expected)
    assert logged.shape == (fabric.data_world_size,)

    model, optimizer = with_sgd(fabric, encoder())
    for is_last in (False, True):  # every rank computes the whole loss
        with fabric.no_backward_sync(model, enabled=not is_last):
            fabric.backward(contrastive_loss(*fabric.gather((model(queries), model(documents)))) / 2)
    optimizer.step()
    assert_close(weights(model), expected)


def _train_on_pairs(fabric, plain, queries, documents):
    def embed(model, tokens):
        return 4 * F.normalize(model(tokens).last_hidden_state.mean(1), dim=-1)

    model, optimizer = with_sgd(fabric, copy.deepcopy(plain))
    own = torch.arange(6).chunk(fabric.world_size)[fabric.global_rank]
    negatives = fabric.gather(embed(model, documents[own].to(fabric.device)))
    fabric.backward(contrastive_loss(embed(model, queries[own].to(fabric.device)), negatives, int(own[0])))
    optimizer.step()
    assert_close(weights(model), stepped(plain, contrastive_loss(embed(plain, queries), embed(plain, documents))), 1e-4)


@jobs(["ddp2", "fsdp3"])
def test_minilm_with_gathered_negatives(job):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 20, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2}
    config = transformers.BertConfig(num_attention_heads=2, **sizes)
    with seeded(0):
        plain = transformers.BertModel(config, add_pooling_layer=False).eval()
        queries, documents = torch.randint(20, (2, 6, 5))
    job.run(_train_on_pairs, plain, queries, documents)


@on_ranks(["ddp3"])
def test_the_rows_of_a_batch_of_repeats_are_left_out(fabric):
    rank, share = fabric.global_rank, fabric.strategy.comm.batch_share
    queries, documents = pairs(2)
    share.set(1.5 if rank < 2 else 0)
    ids = torch.tensor([rank % 2])
    got = fabric.gather({"ids": ids, "texts": [f"text {rank}"], "earlier": torch.zeros(3), "total": torch.tensor(1)})
    assert (got["ids"].tolist(), got["texts"]) == ([0, 1], ["text 0", "text 1"])
    assert (len(got["earlier"]), len(got["total"]), fabric.gather([rank])) == (9, 3, [0, 1, 2])

    plain, (model, optimizer) = encoder(), with_sgd(fabric, encoder())
    own_queries, own_documents = fabric.to_device((queries[ids], documents[ids]))
    fabric.backward(contrastive_loss(model(own_queries), fabric.gather(model(own_documents)), rank))
    with torch.no_grad():
        assert fabric.gather(ids).tolist() == [0, 1]
    optimizer.step()
    assert_close(weights(model), stepped(plain, contrastive_loss(plain(queries), plain(documents))))


@on_ranks(["ddp2"])
def test_plain_records_run_no_python_code_each(fabric):
    def python_calls(count):
        records, events = [{"id": index, "text": "a"} for index in range(count)], []
        sys.setprofile(lambda _, event, __: events.append(event))
        gathered = fabric.gather(records)
        sys.setprofile(None)
        assert gathered == 2 * records
        return events.count("call")

    python_calls(1)
    assert python_calls(10_000) < 2000


def _count(fabric):
    part, partners = fabric.data_rank, fabric.world_size // fabric.data_world_size
    samples = torch.arange(2 + part) + 10 * part
    expected = [0, 1, 10, 11, 12]
    got = fabric.gather({"ids": samples, "list": samples.tolist(), "count": len(samples)})
    assert (got["ids"].tolist(), got["list"], got["count"]) == (expected, expected, [2, 3])
    assert fabric.gather(samples, group=fabric.data_group).tolist() == expected
    assert fabric.all_reduce({"seen": len(samples), "half": 0.5}, reduce_op="sum") == {"seen": 5, "half": 1}
    assert fabric.all_reduce(torch.ones(999), reduce_op="sum").tolist() == [2] * 999
    assert (fabric.all_reduce(len(samples), reduce_op="product"), fabric.all_reduce(len(samples))) == (6, 2.5)
    assert fabric.all_reduce(fabric.global_rank, reduce_op="max") == 3
    assert fabric.gather([fabric.global_rank], group=dist.group.WORLD) == [0, 1, 2, 3]
    assert fabric.all_reduce(1, group=dist.group.WORLD, reduce_op="sum") == 2 * partners
    with pytest.raises(MismatchError, match=r"tensor partners.*WORLD"):
        fabric.gather(torch.ones(1 + fabric.global_rank, requires_grad=True))


def test_tensor_partners_count_once():
    mesh_job("shard=2,tensor=2").run(_count)


def _count_positions(fabric):
    with fabric.context_parallel(torch.arange(6)[None]) as positions:
        pass
    assert fabric.gather(positions.flatten()).tolist() == list(range(6))
    assert fabric.all_reduce(positions.numel(), reduce_op="sum") == 6
    assert fabric.gather(["sample"], group=fabric.data_group) == ["sample"]


def test_context_partners_all_count_since_they_compute_different_positions():
    mesh_job("context=2,tensor=2").run(_count_positions)


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(()))
        self.body = nn.Linear(4, 4)

    def forward(self, x):
        return self.body(x)


@on_ranks(["ddp3-flat"])
def test_the_ranks_agree_on_their_calls_whichever_gradient_comes_first(fabric):
    model, optimizer = with_sgd(fabric, Heads())
    loss = fabric.gather(model(torch.ones(2, 4, device=fabric.device))).sum()
    fabric.backward(loss * model.scale if fabric.global_rank else loss)
    optimizer.step()
    assert len(set(fabric.gather(fabric.strategy.comm.watchdog.current.number))) == 1
    assert model.scale != 1


def _only_some_use_the_result(fabric):
    own = torch.ones(2, device=fabric.device, requires_grad=True)
    gathered = fabric.gather(own)
    (own if fabric.global_rank else gathered).sum().backward()
    fabric.barrier()


@jobs(["ddp2", "cuda-ddp2"])
def test_a_backward_pass_on_one_rank_alone_is_an_error(job):
    with pytest.raises(OutOfStepError, match=r"(?s)rank 0: backward.*rank 1: barrier"):
        job.run(_only_some_use_the_result)
