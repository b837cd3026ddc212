"""What only XLA has to show: few compilations, real shards, its own generator, and checkpoints that leave it."""

import pytest
import torch
import torch_xla
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset
from torch_xla.debug import metrics

from fabric import Fabric
from fabric.strategies import XLAFSDPStrategy, XLAStrategy
from tests_fabric.helpers import checkpoints
from tests_fabric.helpers.harness import (
    JOBS,
    Block,
    Job,
    assert_close,
    assert_same,
    jobs,
    lm_loss,
    on_ranks,
    python,
    share,
    tiny_lm,
    token_batches,
    weights,
)
from tests_fabric.xla.runtime import in_fork


def fsdp(**options):
    return Job(lambda: XLAFSDPStrategy(**options), 1, "xla", [0, 1, 2, 3], runtime="xla")


def rows(count):
    return TensorDataset(*token_batches(1, rows=count)[0])


def compilations():
    return (metrics.metric_data("CompileTime") or [0])[0]


def values_per_device(tensor):
    return [shard.data.numel() for shard in torch_xla.distributed.spmd.XLAShardedTensor(tensor).local_shards]


class Recorder(list):
    def log_metrics(self, metrics, step):
        self.append((step, metrics["loss"]))


def _count_compilations(strategy, precision, weighted):
    logged, counts, losses = Recorder(), [], []
    fabric = Fabric(accelerator="xla", strategy=strategy, precision=precision, loggers=[logged])
    model = tiny_lm(dropout=0.1)
    model, optimizer = fabric.setup(model, torch.optim.AdamW(model.parameters(), lr=0.01))
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 20)
    loader = fabric.setup_dataloader(DataLoader(rows(20), 4, shuffle=True))
    for _ in range(2):
        for batch in loader:
            optimizer.zero_grad()
            loss = lm_loss(model, *batch)
            fabric.backward(loss, weight=len(counts) + 2 if weighted else None)
            fabric.clip_gradients(model, optimizer, max_norm=0.5)
            optimizer.step()
            scheduler.step()
            fabric.log("loss", fabric.all_reduce(loss), step=len(counts))
            losses.append(loss.detach())
            counts.append(compilations())
    fallbacks = [name for name in metrics.counter_names() if name.startswith("aten::")]
    assert 0 < len(logged) < len(losses)  # late, but without being asked for
    assert logged == [(step, loss.item()) for step, loss in enumerate(losses)][: len(logged)]
    return counts, fallbacks


@pytest.mark.parametrize(
    ("strategy", "precision", "weighted"),
    [("auto", "32-true", False), ("auto", "bf16-mixed", True), ("xla_fsdp", "bf16-true", False)],
)
def test_nothing_compiles_after_the_third_step_or_leaves_the_device(strategy, precision, weighted):
    devices = 4 if strategy == "xla_fsdp" else 1
    counts, fallbacks = in_fork(_count_compilations, strategy, precision, weighted, devices=devices)
    assert 0 < counts[2] == counts[-1], counts
    assert fallbacks == []


@on_ranks(["xla"])
def test_a_loop_that_never_cuts_the_graph_compiles_at_every_step(fabric):
    """The control for the test above."""
    total, counts = torch.ones(2, device=fabric.device), []
    for _ in range(5):
        total = total.sin()
        total.sum().item()
        counts.append(compilations())
    assert len(set(counts)) == 5


def _first_weights(fabric):
    model = fabric.setup(nn.Embedding.from_pretrained(torch.full((1, 1), fabric.global_rank + 1.0)))
    return model.weight.item()


@pytest.mark.parametrize(("sync", "expected"), [(True, [1, 1, 1, 1]), (False, [1, 2, 3, 4])])
def test_sync_module_states(sync, expected):
    job = Job(lambda **options: XLAStrategy(sync_module_states=sync, **options), 4, "xla", runtime="xla")
    assert job.run(_first_weights) == expected


@on_ranks(["xla4"])
def test_replicas_share_each_batch_and_reduce_once_a_step(fabric):
    model = nn.Linear(1, 1)
    model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), lr=0.1))
    loader = fabric.setup_dataloader(DataLoader(torch.arange(16.0)[:, None], 2, shuffle=True))
    transport, calls, seen = fabric.strategy.comm.transport, [], []
    transport.average = lambda tensor, real=transport.average: calls.append(real(tensor))
    for number, batch in enumerate(loader, 1):
        assert not calls
        with fabric.no_backward_sync(model, enabled=number < len(loader)):
            fabric.backward(model(batch).sum())
        seen += batch.cpu().flatten().tolist()
    fabric.clip_gradients(model, optimizer, max_norm=1)
    if fabric.is_global_zero:  # this rank alone waits for its device, while the others wait for it
        fabric.accelerator.to_host_async(model.weight.grad)(True)
    fabric.barrier()
    optimizer.step()
    assert len(calls) == 1
    assert sorted(fabric.gather(seen)) == list(range(16))


class Faulty(Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return 1 / (5 - index)


@on_ranks(["xla"])
def test_the_loader(fabric):
    users = DataLoader(rows(12), 2)
    loader = fabric.setup_dataloader(users)
    assert (loader.dataset, loader.batch_sampler, len(loader)) == (users.dataset, users.batch_sampler, 6)
    with pytest.raises(ValueError, match="already"):
        fabric.setup_dataloader(loader)
    for number, (tokens, _) in enumerate(loader, 1):
        assert (tokens.device, loader.state_dict()["position"]) == (fabric.device, 2 * number)
    with pytest.raises(ZeroDivisionError):
        list(fabric.setup_dataloader(DataLoader(Faulty())))


@on_ranks(["xla"])
def test_seeds_reach_the_device_and_cuts_do_not_move_its_generator(fabric):
    def draws(cut):
        first = torch.rand(3, device=fabric.device)
        cut()
        return first.cpu(), torch.rand(3, device=fabric.device).cpu()

    fabric.seed_everything(5)
    expected = draws(lambda: None)
    fabric.seed_everything(5)
    assert_same(draws(fabric.accelerator.end_step), expected)
    fabric.seed_everything(6)
    assert not torch.equal(draws(lambda: None)[0], expected[0])
    torch.manual_seed(5)
    fabric.setup(nn.Identity())
    assert_same(draws(lambda: None), expected)


def _with_dropout(fabric, folder, seed, stop):
    fabric.seed_everything(seed)
    model = tiny_lm(seed, dropout=0.3)
    model, optimizer = fabric.setup(model, torch.optim.AdamW(model.parameters(), lr=0.01))
    loader = fabric.setup_dataloader(DataLoader(rows(12), 4, shuffle=True))
    state = {"model": model, "optimizer": optimizer, "loader": loader, "step": 0}
    fabric.resume(folder, state)
    for _ in range(loader.epoch, 2):
        for batch in loader:
            optimizer.zero_grad()
            fabric.backward(lm_loss(model, *batch))
            optimizer.step()
            state["step"] += 1
            if state["step"] == stop:
                return fabric.checkpoint(folder, state, step=stop, blocking=False).result()
    return weights(model)


@jobs(["xla", "xla-fsdp"])
def test_resume_is_bit_identical(job, tmp_path):
    expected = job.run(_with_dropout, tmp_path / "straight", seed=0, stop=None)
    assert job.run(_with_dropout, tmp_path / "stopped", seed=0, stop=2) == [None]
    assert_same(job.run(_with_dropout, tmp_path / "stopped", seed=1, stop=None), expected)


def _one_leg(fabric, source, target, until):
    state = checkpoints.new_state(fabric, seed=9 if source else 0)
    if source:
        fabric.load(source, state)
    checkpoints.train(fabric, state, until)
    fabric.save(target, state, blocking=False).result()
    return weights(state["model"])


@pytest.mark.parametrize("job", [JOBS["xla"], JOBS["xla4"], fsdp()], ids=["one", "replicas", "fsdp"])
def test_a_checkpoint_goes_from_the_cpu_to_xla_and_back(job, tmp_path):
    first, second = tmp_path / "cpu.ckpt", tmp_path / "xla.ckpt"
    in_fork(JOBS["single"].run, _one_leg, None, first, 1)
    job.run(_one_leg, first, second, 3)
    (found,) = in_fork(JOBS["single"].run, _one_leg, second, tmp_path / "last.ckpt", 5)
    assert_close(found, in_fork(lambda: weights(checkpoints.train(None, checkpoints.plain_state(), 5)["model"])))
    assert second.is_dir() == (job.devices is not None)
    code = (
        "import sys, fabric; sys.modules['torch_xla'] = None; print(fabric.Fabric(accelerator='cpu').load(sys.argv[1]))"
    )
    loaded = python("-c", code, second)
    assert "'step': 3" in loaded.stdout, loaded.stderr


@on_ranks(["xla-fsdp"])
def test_weights_state_and_batches_are_really_sharded(fabric, tmp_path):
    def check(state):
        fabric.accelerator.wait(fabric.device)
        for parameter, moments in state["optimizer"].state.items():
            longest = max(parameter.shape)
            quarter = parameter.numel() // longest * -(-longest // 4)
            for tensor in (parameter, moments["exp_avg"], moments["exp_avg_sq"]):
                assert values_per_device(tensor) == [quarter] * 4
        assert len(state["optimizer"].state) == 9

    state = checkpoints.train(fabric, checkpoints.new_state(fabric), 2)
    check(state)
    assert len(fabric.strategy.local_shards(state["model"].embed.weight.detach())) == 4
    fabric.save(tmp_path / "sharded", state)
    loaded = checkpoints.new_state(fabric, seed=9)
    fabric.load(tmp_path / "sharded", loaded)
    check(loaded)
    for tokens, _ in fabric.setup_dataloader(DataLoader(rows(8), 8)):
        assert values_per_device(tokens) == [10] * 4


def _recomputed(fabric, path):
    (batch,), plain, calls = token_batches(1), tiny_lm(), []
    with fabric.init_module(empty_init=True):
        model = tiny_lm(seed=9)
    for either in (plain, model):
        either.embed.requires_grad_(False)  # so the first block's input needs no gradient, though its weights do
    model.blocks[0].up.register_forward_hook(lambda *_: calls.append(None))
    model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), lr=0.1))
    torch.save(plain.state_dict(), path)
    fabric.load_raw(path, model)
    fabric.backward(lm_loss(model, *share(fabric, batch)))
    optimizer.step()
    lm_loss(plain, *batch).backward()
    torch.optim.SGD(plain.parameters(), lr=0.1).step()
    assert len(calls) == 2
    fabric.save(path, {"model": model})
    assert_close(torch.load(path)["model"], weights(plain))


def test_policies_an_empty_model_and_a_full_checkpoint(tmp_path):
    job = fsdp(auto_wrap_policy={Block}, activation_checkpointing_policy={Block}, state_dict_type="full")
    job.run(_recomputed, tmp_path / "weights.pt")


@on_ranks(["xla", "xla4"])
def test_models_built_on_the_device_or_on_meta(fabric):
    with fabric.init_module():
        built = nn.Linear(2, 2)
    assert built.weight.device == fabric.device
    for model in (built, nn.Linear(2, 2, device="meta")):
        outputs = fabric.gather(fabric.setup(model)(torch.ones(1, 2, device=fabric.device))).cpu()
        assert outputs.isfinite().all() and outputs.all() and (outputs == outputs[0]).all()
