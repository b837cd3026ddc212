"""The 8-bit optimizers of torchao and bitsandbytes."""

import pytest
import torch

from fabric import Fabric
from fabric.errors import CheckpointError, ConfigError
from tests_fabric.helpers.harness import JOBS, assert_close, assert_same, on_gpus, on_ranks
from tests_fabric.quantization.models import OPTIMIZERS, ao_optim, float_model, held_bytes, train, trained


def set_up(fabric, kind, seed=0):
    model = float_model(seed)
    model, optimizer = fabric.setup(model, kind(model.parameters(), lr=1e-3))
    return {"model": model, "optimizer": optimizer}


def kinds(fabric):
    torchao_only = on_gpus() or fabric.strategy.shards_model
    return [OPTIMIZERS["torchao"], ao_optim.AdamW4bit if torchao_only else OPTIMIZERS["bnb"]]


def check_resume(fabric, folder):
    for number, kind in enumerate(kinds(fabric)):
        first, second = set_up(fabric, kind), set_up(fabric, kind, seed=1)
        train(fabric, *first.values(), range(2))
        saving = fabric.checkpoint(folder / str(number), first, step=2, blocking=number == 1)
        train(fabric, *first.values(), range(2, 4))
        if saving:
            saving.result()
        fabric.resume(folder / str(number), second)
        train(fabric, *second.values(), range(2, 4))
        assert_same(trained(second["model"]), trained(first["model"]))
        assert state_bytes(second["optimizer"]) == state_bytes(first["optimizer"])


def state_bytes(optimizer):
    values = [value for state in optimizer.state.values() for value in state.values()]
    return sum(held_bytes(value) for value in values if isinstance(value, torch.Tensor))


@pytest.mark.slow
@on_ranks(["single", "zero3", "fsdp3", "fsdp2-full", "hybrid2x2"])
def test_resume_is_exact(fabric, tmp_path):
    check_resume(fabric, tmp_path)


@pytest.mark.slow
@on_ranks(["zero2", "fsdp2"], precision="bf16-true")
def test_resume_is_exact_in_bf16(fabric, tmp_path):
    check_resume(fabric, tmp_path)


@on_ranks(["zero2", "fsdp2"])
def test_steps_match_one_process_and_state_is_divided(fabric):
    for kind in kinds(fabric)[: 1 if on_gpus() or fabric.strategy.shards_model else 2]:
        torch.manual_seed(0)
        plain, model = (torch.nn.Sequential(*[torch.nn.Linear(128, 128) for _ in range(2)]) for _ in range(2))
        model.load_state_dict(plain.state_dict())
        plain_optimizer = kind(plain.parameters(), lr=1e-3, eps=1e-5)
        model, optimizer = fabric.setup(model, kind(model.parameters(), lr=1e-3, eps=1e-5))
        train(None, plain, plain_optimizer, range(3))
        train(fabric, model, optimizer, range(3))
        assert_close(trained(model), trained(plain), 1e-4)
        assert state_bytes(optimizer) < 0.6 * state_bytes(plain_optimizer)


def _first_moments(optimizer):
    moments = []
    for parameter in optimizer.param_groups[0]["params"]:
        if moment := optimizer.state.get(parameter):
            moment = moment["exp_avg"]
            if hasattr(moment, "to_local"):
                local = moment.to_local()
                local = local.dequantize() if hasattr(local, "codes") else local
                options = {"shape": moment.shape, "stride": moment.stride()}
                moment = type(moment).from_local(local, moment.device_mesh, moment.placements, **options).full_tensor()
            moments.append((moment.dequantize() if hasattr(moment, "codes") else moment).to("cpu", copy=True))
    return moments


def _continue(fabric, source, target):
    state, fresh = (set_up(fabric, OPTIMIZERS["torchao"]) for _ in range(2))
    train(fabric, *fresh.values(), [0])
    if source is not None:
        fabric.load(source, state)
    loaded = _first_moments(state["optimizer"])
    train(fabric, *state.values(), [0])
    assert state_bytes(state["optimizer"]) == state_bytes(fresh["optimizer"])
    fabric.save(target, state)
    return loaded, _first_moments(state["optimizer"])


@pytest.mark.slow
def test_torchao_state_moves_between_strategies(tmp_path):
    source, saved = None, []
    for number, name in enumerate(["single", "fsdp2", "fsdp3", "single"]):
        (loaded, stepped), *_ = JOBS[name].run(_continue, source, tmp_path / str(number))
        for after, before in zip(loaded, saved, strict=True):
            assert (after - before).norm() <= 0.03 * before.norm()
        source, saved = tmp_path / str(number), stepped


@pytest.mark.cpu_only("bitsandbytes has kernels of its own for GPUs")
@on_ranks(["zero2"], precision="bf16-true")
def test_state_that_exists_before_set_up_is_kept(fabric):
    for kind in kinds(fabric):
        model = float_model()
        optimizer = kind(model.parameters())
        train(None, model, optimizer, [0])
        model, optimizer = fabric.setup(model, optimizer)
        assert len(optimizer.state) < len(optimizer.param_groups[0]["params"])
        assert all(state.get("absmax1", torch.ones(1)).dtype == torch.float32 for state in optimizer.state.values())
        train(fabric, model, optimizer, [1])
        assert not fabric.diverged_parameters(model)


@on_ranks(["fsdp2"])
def test_bitsandbytes_is_refused_under_fsdp(fabric):
    with pytest.raises(ConfigError, match="cannot step sharded parameters. Use torchao.optim.AdamW8bit"):
        set_up(fabric, OPTIMIZERS["bnb"])


def test_state_of_another_shape_is_refused(tmp_path):
    fabric = Fabric(accelerator="cpu")
    state = set_up(fabric, OPTIMIZERS["torchao"])
    train(fabric, *state.values(), [0])
    fabric.save(tmp_path / "state", state)
    other = OPTIMIZERS["torchao"]([torch.nn.Parameter(torch.ones(3)) for _ in state["model"].parameters()])
    with pytest.raises(CheckpointError, match=r"has shape \[128\] there"):
        fabric.load(tmp_path / "state", {"optimizer": other})


@on_ranks(["cuda"])
def test_paged_state_is_loaded_onto_the_device_though_it_looks_like_the_cpus(fabric, tmp_path):
    bnb = pytest.importorskip("bitsandbytes")
    model = torch.nn.Linear(2, 2, bias=False)
    model, optimizer = fabric.setup(model, bnb.optim.PagedAdamW(model.parameters()))
    paged = {"state1": torch.ones(2, 2), "state2": torch.ones(2, 2)}  # as a step leaves a large parameter's
    for tensor in paged.values():
        tensor.is_paged = True
    optimizer.state[model.weight] = {"step": 1, **paged}
    fabric.save(tmp_path / "a", state := {"model": model, "optimizer": optimizer})
    fabric.load(tmp_path / "a", state)
    torch.testing.assert_close(optimizer.state[model.weight]["state1"], torch.ones(2, 2, device=fabric.device))
