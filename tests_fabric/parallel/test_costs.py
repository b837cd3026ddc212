"""What a step costs on GPUs, counted beside torch's parts used by hand."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode

from fabric.errors import UsageError
from fabric.strategies import DDPStrategy, FSDPStrategy, ZeROStrategy
from tests_fabric.helpers import by_hand, mesh_by_hand
from tests_fabric.helpers.costs import collectives, host_waits
from tests_fabric.helpers.harness import GLOO, Job, on_ranks, weights, whole

ON_CPU_AND_GPUS = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])


@pytest.mark.cuda
@pytest.mark.parametrize("setting", by_hand.SETTINGS, ids=str)
def test_memory_traffic_and_waits_are_those_of_torch_by_hand(setting):
    results = setting.measure()
    assert by_hand.ratio(results, "training_peak") <= 1.05
    assert by_hand.ratio(results, "evaluation_peak") <= 1.05
    assert by_hand.ratio(results, "bytes_sent") <= 1.01
    assert [ours.waits for _, ours in results] == [[]] * setting.ranks


@pytest.mark.cuda
@pytest.mark.parametrize("mesh", mesh_by_hand.MESHES)
def test_a_mesh_costs_what_one_built_by_hand_does(mesh):
    peak, bytes_sent, activations, waits = mesh_by_hand.measure(mesh)
    assert peak <= 1.05 and bytes_sent <= 1.05 and waits == []
    assert activations <= 0.30 or mesh != "context=4"


class _Progress(TorchDispatchMode):
    """Notes how many collectives were made before each matrix product of a backward pass."""

    def __init__(self, calls):
        super().__init__()
        self.calls, self.sent_before = calls, []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten.mm.default:
            self.sent_before.append(len(self.calls))
        return func(*args, **(kwargs or {}))


def _bucket_schedule(fabric, compiled):
    """For stock DDP and then fabric, and for each step: the bytes sent before each matrix product, and in all."""
    schedules = []
    for stock in (True, False):
        torch.compiler.reset()
        layers = nn.Sequential(*(nn.Linear(384, 384) for _ in range(12))).to(fabric.device)
        model = torch.compile(layers, backend="aot_eager") if compiled else layers
        model = DistributedDataParallel(model, bucket_cap_mb=1) if stock else fabric.setup(model)
        steps = []
        for _ in range(3):
            loss = model(torch.ones(2, 384, device=fabric.device)).sum()
            with collectives() as calls, _Progress(calls) as progress:
                loss.backward() if stock else fabric.backward(loss)
            steps.append([sum(call.nbytes for call in calls[:count]) for count in (*progress.sent_before, len(calls))])
        schedules.append(steps)
    return schedules


@ON_CPU_AND_GPUS
@pytest.mark.parametrize(("strategy", "compiled"), [(DDPStrategy, False), (ZeROStrategy, False), (DDPStrategy, True)])
def test_buckets_leave_as_early_as_stock_ddps_from_the_first_step(device, strategy, compiled):
    job = Job(partial(strategy, bucket_cap_mb=1), 2, device, env=GLOO)
    stock, ours = job.run(_bucket_schedule, compiled)[0]
    *_, before_the_last_product, in_all = stock[-1]
    assert len(set(stock[-1])) > 4 and before_the_last_product > 0.75 * in_all
    assert ours == [stock[-1]] * 3


class _Casts(TorchDispatchMode):
    """Counts the 16-bit copies of whole square weights that are alive at once."""

    def __init__(self):
        super().__init__()
        self.storages, self.most = [], 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func is torch.ops.aten._to_copy.default and result.shape == (32, 32) and result.element_size() == 2:
            self.storages.append(StorageWeakRef(result.untyped_storage()))
        self.most = max(self.most, sum(not storage.expired() for storage in self.storages))
        return result


class _Mixer(nn.Module):
    """Uses its three weights in three ways. One layer turns autocast off, which needs its weight in fp32."""

    def __init__(self):
        super().__init__()
        self.trained, self.frozen = nn.Linear(32, 32), nn.Linear(32, 32).requires_grad_(False)
        self.bare, self.exact = nn.Parameter(torch.randn(32, 32) / 8), nn.Linear(32, 1)

    def forward(self, x):
        x = self.frozen(self.trained(x).tanh()) @ self.bare.T
        with torch.autocast(x.device.type, enabled=False):
            return x + self.exact(x.float())


def _mixed_precision_step(fabric):
    torch.manual_seed(0)
    model = nn.Sequential(*(_Mixer() for _ in range(6))).to(fabric.strategy.precision.dtype).float()  # as gathered
    model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), lr=1e-3))
    data = torch.ones(3, 32, device=fabric.device)
    with _Casts() as training:
        fabric.backward(model(data).square().mean() * 1e-3)
    with _Casts() as evaluation, torch.no_grad():
        model(data)
    optimizer.step()
    assert not optimizer.step_was_skipped
    return training.most, evaluation.most, [whole(p.grad) for p in model.parameters() if p.requires_grad]


@ON_CPU_AND_GPUS
@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed"])
def test_fsdp_holds_one_blocks_16_bit_weights_and_computes_as_ddp_does(device, precision):
    ddp, fsdp = (
        Job(strategy, 2, device).run(_mixed_precision_step, precision=precision)[0]
        for strategy in (DDPStrategy, FSDPStrategy)
    )
    assert ddp[0] >= 18 and fsdp[0] <= 3 and fsdp[1] <= 3
    limits = torch.finfo(by_hand.DTYPES[precision])
    smallest = limits.tiny * limits.eps / 2**16  # that fp16 holds under the loss scale
    for found, expected in zip(fsdp[2], ddp[2], strict=True):  # FSDP rounds the gradient of the fp32 layer too, once
        torch.testing.assert_close(found, expected, rtol=limits.eps, atol=smallest)


def _traffic(fabric):
    model = fabric.setup(nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)))
    with collectives() as calls:
        fabric.backward(model(torch.ones(2, 8, device=fabric.device)).sum())
    assert whole(model[0].weight.grad).dtype == model[0].weight.dtype == torch.float32
    return {name: sum(c.nbytes for c in calls if c.name == name) for name in ("all_gather", "reduce_scatter")}


@pytest.mark.cuda
def test_fsdp_gathers_in_16_bits_and_reduces_in_fp32():
    def traffic(**options):
        return Job(partial(FSDPStrategy, **options), 2, "cuda").run(_traffic, precision="bf16-mixed")[0]

    gathered, reduced = traffic(param_dtype=torch.float32).values()
    assert list(traffic().values()) == [gathered / 2, reduced]
    assert list(traffic(reduce_dtype=torch.bfloat16).values()) == [gathered / 2, reduced / 2]


def _offload_waits_by_hand(fabric, layers):
    """The waits of a backward pass alone."""
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(layers)))
    for module in (*model, model):
        fully_shard(module, mesh=fabric.strategy.device_mesh, offload_policy=CPUOffloadPolicy())
    data = torch.ones(2, 4, device=fabric.device)
    for _ in range(2):
        model.zero_grad()
        with host_waits() as waits:
            model(data).sum().backward()
    return waits


def _offload_waits(fabric):
    """For a small and a large model: how many more waits a whole step has than a backward pass by hand."""
    counts = []
    for layers in (2, 8):
        model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(layers)))
        model, optimizer = fabric.setup(model, torch.optim.AdamW(model.parameters()))
        data = torch.ones(2, 4, device=fabric.device)
        for _ in range(2):
            with host_waits() as waits:
                fabric.backward(model(data).sum() * 1e-3, weight=2)
                fabric.clip_gradients(model, optimizer, max_norm=1)
                optimizer.step()
                optimizer.zero_grad()
        counts.append(len(waits) - len(_offload_waits_by_hand(fabric, layers)))
    if fabric.strategy.precision.scales_loss:  # the shards have no hooks, and the pass must be noticed all the same
        with pytest.raises(UsageError, match="skips the loss scale"):
            model(data).sum().backward()
    return counts


@pytest.mark.cuda
@pytest.mark.parametrize(("precision", "allowed"), [("32-true", 2), ("16-mixed", 6)])
def test_cpu_offload_adds_few_waits_to_those_of_fully_shard(precision, allowed):
    """Clipping copies the norms to the device and the factor back. fp16 adds four waits for its overflow check."""
    job = Job(partial(FSDPStrategy, cpu_offload=True), 2, "cuda")
    for small, large in job.run(_offload_waits, precision=precision):
        assert small == large <= allowed


@pytest.mark.parametrize("precision", ["16-mixed", "16-true"])
@on_ranks(["cuda", "cuda-zero2", "cuda-fsdp3"])
def test_a_fused_optimizer_skips_an_overflow_without_waiting(fabric, precision):
    model = fabric.setup(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)))
    optimizer = fabric.setup_optimizers(torch.optim.AdamW(model.parameters(), lr=0.01, fused=True))
    data = torch.ones(2, 4, device=fabric.device)
    for factor, skipped in ((1e9, True), (1e-3, False), (1e9, True), (1e-3, False)):
        before = weights(model)
        with host_waits() as waits:
            optimizer.zero_grad()
            fabric.backward(model(data).mean() * (factor if fabric.is_global_zero else 1e-3), weight=3)
            fabric.clip_gradients(model, optimizer, max_norm=1)
            optimizer.step()
        assert waits == [] and optimizer.step_was_skipped == skipped
        assert all(torch.equal(value, before[name]) == skipped for name, value in weights(model).items())
    assert {state["step"].item() for state in optimizer.state.values()} == {2}


@on_ranks(["cuda"], precision="16-mixed")
def test_fused_sgd_starts_its_momentum_with_the_first_step_that_is_taken(fabric):
    model = fabric.setup(nn.Linear(1, 1, bias=False))
    optimizer = fabric.setup_optimizers(torch.optim.SGD(model.parameters(), momentum=0.9, fused=True))
    for factor in (1e9, 2**-4):
        optimizer.zero_grad()
        fabric.backward(model(torch.ones(1, device=fabric.device)).sum() * factor)
        optimizer.step()
    assert optimizer.state[model.weight]["momentum_buffer"].item() == 2**-4
