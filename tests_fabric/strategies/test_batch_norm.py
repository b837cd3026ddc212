"""Batch norm in training mode is that of one process on the global batch."""

import copy
import io
import logging
import pickle
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from fabric import Fabric
from fabric.errors import MismatchError, OutOfStepError, UsageError
from fabric.strategies import FSDPStrategy
from tests_fabric.helpers.cases import cases
from tests_fabric.helpers.costs import collectives, device_memory, host_waits
from tests_fabric.helpers.harness import Job, assert_close, assert_same, jobs, on_ranks, seeded, weights


class BatchNormAct2d(nn.BatchNorm2d):
    """As timm's, which has its own copy of torch's forward."""

    def __init__(self, channels):
        super().__init__(channels)
        self.drop, self.act = nn.Identity(), nn.SiLU(inplace=True)

    def forward(self, x):
        if self.training:
            self.num_batches_tracked.add_(1)
        x = F.batch_norm(
            x, self.running_mean, self.running_var, self.weight, self.bias, self.training, self.momentum, self.eps
        )
        return self.act(self.drop(x))


class SyncBatchNormAct(nn.SyncBatchNorm):
    """As timm's, which calls torch's forward."""

    def forward(self, x):
        return super().forward(x).tanh()


class PlainBatchNormAct(nn.BatchNorm2d):
    def forward(self, x):
        return super().forward(x).tanh()


class Checkpointed(nn.Sequential):
    def __init__(self, *layers, reentrant):
        super().__init__(*layers)
        self.reentrant = reentrant

    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=self.reentrant)


def conv():
    return nn.Conv2d(3, 3, 1, bias=False)


def every_kind(plain=False):
    """With `plain`, the same model without SyncBatchNorm, which cannot serve as a reference inside a job."""
    with seeded(0):
        lazy = nn.LazyBatchNorm2d()
        lazy(torch.randn(2, 3, 1, 1))
        layers = [
            nn.BatchNorm2d(3, momentum=None),
            BatchNormAct2d(3),
            nn.BatchNorm2d(3) if plain else nn.SyncBatchNorm(3),
            PlainBatchNormAct(3) if plain else SyncBatchNormAct(3),
            lazy,
            Checkpointed(nn.BatchNorm2d(3, affine=False), nn.Tanh(), reentrant=False),
            Checkpointed(BatchNormAct2d(3), reentrant=True),
            nn.BatchNorm2d(3, track_running_stats=False),
        ]
        blocks = [nn.Sequential(conv(), layer, nn.Softplus()) for layer in layers]
        return nn.Sequential(*blocks, nn.Flatten(), nn.BatchNorm1d(12), nn.Linear(12, 2)).double()


def small():
    with seeded(0):
        return nn.Sequential(conv(), nn.BatchNorm2d(3), nn.Tanh(), conv(), BatchNormAct2d(3))


def images(rows, dtype=torch.float32, side=2):
    """Each has another mean, so that a rank's statistics are far from the global ones."""
    noise = torch.randn(rows, 3, side, side, generator=torch.Generator().manual_seed(rows), dtype=dtype)
    return noise + torch.arange(rows).view(-1, 1, 1, 1)


def own_part(fabric, batch):
    return batch.tensor_split(fabric.data_world_size)[fabric.data_rank].to(fabric.device)


def loss_of(output):
    return (output.float() - 1).square().mean() if output.dtype != torch.float64 else (output - 1).square().mean()


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1)


def assert_trains_as(fabric, model, plain, batches, tolerance, loss=lambda model, x: loss_of(model(x))):
    """One step on the micro-batches, whose shards may be unequal."""
    model, optimizer = fabric.setup(model, sgd(model))
    share = fabric.strategy.comm.batch_share
    for batch in batches:
        (loss(plain, batch) * len(batch) / sum(map(len, batches))).backward()
        own = own_part(fabric, batch)
        share.set(len(own) * fabric.data_world_size / len(batch))  # as a loader does
        with fabric.no_backward_sync(model, enabled=batch is not batches[-1]):
            fabric.backward(loss(model, own) * len(batch) / sum(map(len, batches)))
    optimizer.step()
    sgd(plain).step()
    assert_close(weights(model), weights(plain), tolerance)


@on_ranks(["ddp2", "ddp3-gloo", "zero3", "fsdp3", "tp2x2"], precision="64-true")
def test_every_kind_of_layer_with_unequal_shards(fabric):
    batches = [images(7, torch.float64), images(4, torch.float64).contiguous(memory_format=torch.channels_last)]
    assert_trains_as(fabric, every_kind(), every_kind(plain=True), batches, 1e-6)


def _train_resnet(fabric, plain):
    batches = [images(6, torch.float64, side=16)]
    assert_trains_as(fabric, copy.deepcopy(plain), plain, batches, 1e-6, lambda model, x: loss_of(model(x).logits))


@jobs(["ddp3", "fsdp2"])
def test_a_resnet(job):
    transformers = pytest.importorskip("transformers")
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8, 16], depths=[1, 2], num_labels=3)
    with seeded(0):
        plain = transformers.ResNetForImageClassification(config).double()
    job.run(_train_resnet, plain, precision="64-true")


@on_ranks(["ddp3"])
def test_weighted_micro_batches(fabric):
    model, plain, batches = small(), small(), [images(7), images(4)]
    model, optimizer = fabric.setup(model, sgd(model))
    for batch in batches:
        (loss_of(plain(batch)) * len(batch) / 11).backward()
        own = own_part(fabric, batch)
        with fabric.no_backward_sync(model, enabled=batch is not batches[-1]):
            fabric.backward(loss_of(model(own)), weight=len(own))
    optimizer.step()
    sgd(plain).step()
    assert_close(weights(model), weights(plain), 1e-4)


def _with_penalty(model, x):
    x = x.clone().requires_grad_()
    output = model(x)
    (slope,) = torch.autograd.grad(output.sin().sum(), x, create_graph=True)
    return loss_of(output) + slope.square().mean()


@on_ranks(["ddp3"])
def test_a_gradient_penalty(fabric):
    assert_trains_as(fabric, small(), small(), [images(7)], 1e-4, _with_penalty)


@on_ranks(["ddp2"])
def test_a_compiled_model_is_one_graph(fabric):
    model = torch.compile(small(), backend="aot_eager", fullgraph=True)
    assert_trains_as(fabric, model, small(), [images(5)], 1e-4)


def large_mean_and_channels_last(fabric):
    large = images(5) + 10_000
    layer, plain = fabric.setup(nn.BatchNorm2d(3)), nn.BatchNorm2d(3).double()
    output = layer(own_part(fabric, large).contiguous(memory_format=torch.channels_last))
    assert output.is_contiguous(memory_format=torch.channels_last)
    assert_close(output.double(), own_part(fabric, plain(large.double())), 2e-3)
    assert_close(layer.running_var.double(), plain.running_var, 1e-3)


def _step_on_two_samples(fabric, row):
    """Three ranks take one step, to which the last adds nothing."""
    share, model, plain = fabric.strategy.comm.batch_share, small(), small()
    model, optimizer = fabric.setup(model, sgd(model))
    own = images(2)[row : row + 1].to(fabric.device)
    share.set(1.5 if fabric.global_rank < 2 else 0)
    fabric.backward((model(own) - 1).square().sum() / 12)
    optimizer.step()
    share.set(None)
    loss_of(plain(images(2))).backward()
    sgd(plain).step()
    assert_close(weights(model), weights(plain), 1e-4)


def a_rank_has_no_sample(fabric):
    _step_on_two_samples(fabric, fabric.global_rank)


def a_rank_has_a_repeat(fabric):
    _step_on_two_samples(fabric, fabric.global_rank % 2)


def wrong_number_of_channels(fabric):
    layer = fabric.setup(nn.BatchNorm2d(3))
    with pytest.raises(RuntimeError, match="3 channels"):
        layer(torch.ones(2, 1, 2, 2, device=fabric.device))


def under_torch_func(fabric):
    untracked = fabric.setup(nn.BatchNorm1d(2, track_running_stats=False))
    with pytest.raises(UsageError, match="sync_batchnorm=False"):
        torch.func.grad(lambda x: untracked(x).sum())(torch.eye(2, device=fabric.device))


@cases(
    [
        large_mean_and_channels_last,
        a_rank_has_no_sample,
        a_rank_has_a_repeat,
        wrong_number_of_channels,
        under_torch_func,
    ]
)
@jobs(["ddp3"])
def test_hard_inputs(job, case):
    case.run(job)


def _in_bf16(fabric):
    batch, plain = images(6).bfloat16(), nn.BatchNorm2d(3)
    layer = fabric.setup(nn.BatchNorm2d(3))
    output, expected = layer(own_part(fabric, batch)), plain(batch)
    fabric.backward(loss_of(output))
    assert_close(output.bfloat16(), own_part(fabric, expected), 1e-2)
    assert_close(weights(layer), weights(plain))  # the statistics are not rounded to bf16


def _fsdp_in_bf16(**options):
    return FSDPStrategy(param_dtype=torch.bfloat16, **options)


def test_weights_that_fsdp_has_gathered_in_bf16():
    Job(_fsdp_in_bf16, 2).run(_in_bf16, precision="bf16-mixed")


@on_ranks(["ddp2"], precision="bf16-mixed")
def test_autocast(fabric):
    _in_bf16(fabric)


@on_ranks(["ddp2", "slowmo2"])
def test_each_ranks_own_statistics_and_what_set_up_says(fabric):
    is_exempt, own = fabric.strategy.replicas_differ, own_part(fabric, images(4))
    original = small()
    with mock.patch.object(logging.getLogger("fabric"), "info") as info:
        outputs = [fabric.setup_module(original)(own), fabric.setup_module(original)(own)]
        outputs.append(fabric.setup_module(original, sync_batchnorm=False)(own))
    local, whole = small().to(fabric.device)(own), own_part(fabric, small()(images(4)))
    assert_close(outputs, [local] * 3 if is_exempt else [whole, whole, local])
    lines = [call.args[0] for call in info.call_args_list]
    said = ["own statistics (the strategy"] if is_exempt else ["global batch", "own statistics (sync_batchnorm=False)"]
    said = said if fabric.is_global_zero else []
    assert all(words in line for words, line in zip(said, lines, strict=True))


def test_one_process_leaves_the_layers_alone():
    model = Fabric(accelerator="cpu", devices=1).setup(every_kind())
    assert [vars(part).keys() for part in model.modules()] == [vars(part).keys() for part in every_kind().modules()]


def _copy_on_one_rank(fabric):
    model, batch = fabric.setup(small()), images(4).to(fabric.device)
    if fabric.is_global_zero:
        file = io.BytesIO()
        torch.save(model, file)
        file.seek(0)
        assert b"fabric._" not in pickle.dumps(model)
        exported = torch.export.export(model.module, (batch,)).module()
        for twin in (copy.deepcopy(model), torch.load(file, weights_only=False), exported):
            assert_close(twin(batch), small()(batch.cpu()))
        model.eval()(batch)
        assert_close(torch.jit.script(model[1])(batch), model[1](batch))
    return model


@jobs(["ddp2"])
def test_copies_are_plain_modules(job):
    model, _ = job.run(_copy_on_one_rank)
    assert vars(model[4]).keys() == vars(small()[4]).keys()


@pytest.mark.cpu_only("it launches by itself")
@pytest.mark.parametrize("strategy", ["ddp_fork", FSDPStrategy(start_method="fork")], ids=["ddp", "fsdp"])
def test_what_launch_returns_is_a_plain_module(strategy):
    model = Fabric(accelerator="cpu", devices=2, strategy=strategy).launch(lambda fabric: fabric.setup(small()))
    assert "forward" not in vars(model[1]) and "__getstate__" not in vars(model[4])
    assert_same(model(images(4)), small()(images(4)))


def _train_alone(fabric):
    model = fabric.setup(small())
    if fabric.is_global_zero:
        model(images(2).to(fabric.device))
    fabric.barrier()


@jobs(["ddp2", "ddp2-gloo", "tp2x2"])
def test_a_lone_rank_in_training_mode_is_an_error(job):
    with pytest.raises(OutOfStepError, match=r"rank 0: (batch norm|forward)") as caught:
        job.run(_train_alone)
    assert job.ranks > 2 or "model.eval()" in str(caught.value)


@pytest.mark.cpu_only("on a device, the checks that read a value or another rank's message come later or not at all")
@on_ranks(["ddp2"])
def test_refusals(fabric):
    heads = fabric.setup(nn.ModuleList([nn.BatchNorm1d(2), nn.BatchNorm1d(2)]))
    with pytest.raises(MismatchError, match=r"(?s)layer '0'.*layer '1'.*sync_batchnorm=False"):
        heads[fabric.global_rank](torch.eye(2))
    with pytest.raises(ValueError, match="more than 1 value"):
        heads[0](torch.ones(fabric.global_rank, 2))
    with pytest.raises(UsageError, match=r"Join.*sync_batchnorm=False"):
        fabric.setup(small())._forward_module.join()


@on_ranks(["cuda-ddp2"])
def test_costs_beside_torchs_sync_batch_norm(fabric):
    def stack(kind):
        return nn.Sequential(*(kind(3, momentum=None) for _ in range(4))).requires_grad_(False).to(fabric.device)

    batch = own_part(fabric, images(8, side=32)).requires_grad_()
    ours, torchs = fabric.setup(stack(nn.BatchNorm2d)), stack(nn.SyncBatchNorm)
    with host_waits() as waits, collectives() as calls, device_memory() as memory:
        ours(batch).sum().backward()
    assert [call.name for call in calls if call.device_type == "cuda"] == ["all_gather"] * 4 + ["all_reduce"] * 4
    assert [wait for wait in waits if "/fabric/" in wait] == []
    batch.grad = None
    with device_memory() as torchs_memory:
        torchs(batch).sum().backward()
    assert memory.growth <= 1.05 * torchs_memory.growth
