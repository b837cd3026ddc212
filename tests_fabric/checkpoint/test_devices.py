"""After a load, tensors are on their devices, and neither a save nor a load needs more device memory than training."""

import collections
import copy
import dataclasses
import itertools
import types

import pytest
import torch
from torch import nn

from fabric.errors import CheckpointError
from tests_fabric.helpers.checkpoints import alone
from tests_fabric.helpers.costs import device_memory
from tests_fabric.helpers.harness import JOBS, assert_same, on_ranks, whole


class Holder:
    """Keeps what it is given, as most hand-written EMAs and metrics do."""

    def __init__(self, value):
        self.value = value

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state.pop("value")


class Copier(Holder):
    def load_state_dict(self, state):
        for own, saved in zip(self.value, state["value"], strict=True):
            own.copy_(saved)


class Metric(nn.Module):
    def __init__(self, device, seen):
        super().__init__()
        self.register_buffer("bank", torch.ones(len(seen), device=device))
        self.seen = seen

    def get_extra_state(self):
        return self.seen

    def _load_from_state_dict(self, state, prefix, *args):
        self.bank, self.seen = state[prefix + "bank"], state[prefix + "_extra_state"]


@dataclasses.dataclass
class Pair:
    first: object
    second: object


def _peaks(fabric, folder):
    model = fabric.setup_module(nn.Sequential(*[nn.Linear(128, 128) for _ in range(8)]))
    optimizer = fabric.setup_optimizers(torch.optim.AdamW(model.parameters(), fused=True))
    state = {"model": model, "optimizer": optimizer}
    for kind in (Holder, Copier):
        state[kind.__name__] = kind([parameter.detach().clone() for parameter in model.parameters()])
    expected = list(map(whole, model.parameters()))
    for _ in range(3):
        with device_memory() as training:
            fabric.backward(model(torch.ones(2, 128, device=fabric.device)).sum())
            optimizer.step()
            optimizer.zero_grad()
    calls = {
        "save": lambda: fabric.save(folder / "a", state),
        "background save": lambda: fabric.save(folder / "b", state, blocking=False).result(),
        "load": lambda: fabric.load(folder / "b", state),
    }
    for name, call in calls.items():
        with device_memory() as used:
            call()
        assert used.peak <= training.peak, name
    assert used.growth <= 2 * 128 * 128 * 4  # a load holds no second copy of anything large
    for name in ("Holder", "Copier"):
        assert {tensor.device for tensor in state[name].value} == {fabric.device}
        assert_same(list(map(whole, state[name].value)), expected)


@pytest.mark.cuda
@pytest.mark.parametrize("name", ["cuda-zero3", "cuda-ddp2", "cuda-fsdp3", "cuda-fsdp2-full"])
def test_saves_and_loads_stay_below_the_training_peak(name, tmp_path):
    if torch.cuda.device_count() < JOBS[name].ranks:
        pytest.skip("too few GPUs")
    JOBS[name].run(_peaks, tmp_path)


def only_cpu(storage, location):
    assert location == "cpu"
    return storage


CONTAINERS = {
    "list": (lambda a, b: [a, b], list),
    "dict": (lambda a, b: {"a": a, "b": b}, lambda held: list(held.values())),
    "tuple": (lambda a, b: (a, b), list),
    "deque": (lambda a, b: collections.deque([a, b], maxlen=5), list),
    "dataclass": (Pair, lambda held: [held.first, held.second]),
    "namespace": (lambda a, b: types.SimpleNamespace(a=a, b=b), lambda held: [held.a, held.b]),
    "set": (lambda a, b: [{a}, b], lambda held: [*held[0], held[1]]),
}


@on_ranks(["cuda", "npu", "cuda-fsdp2"])
def test_tensors_return_to_where_they_were_saved(fabric, tmp_path):
    on_device, on_cpu = torch.ones(2, device=fabric.device), torch.zeros(3)
    saved = {name: build(on_device, on_cpu) for name, (build, _) in CONTAINERS.items()}
    saved |= {f"held {name}": Holder(value) for name, value in saved.items()}
    saved["metric"] = Metric(fabric.device, [on_device])
    for blocking, empty in itertools.product([True, False], [lambda: None, list, dict]):
        fabric.save(path := tmp_path / "a", saved, blocking=blocking)
        state = {name: empty() for name in CONTAINERS} | {f"held {name}": Holder(empty()) for name in CONTAINERS}
        state["metric"] = Metric(fabric.device, [])
        assert fabric.load(path, state, weights_only=False) == {}
        for name, (_, unpack) in CONTAINERS.items():
            for held in (state[name], state[f"held {name}"].value):
                torch.testing.assert_close(unpack(held), [on_device, on_cpu])
        assert state["metric"].bank.device == state["metric"].seen[0].device == fabric.device

        file = next(path.glob("values*")) if path.is_dir() else path
        assert list(torch.load(file, map_location=only_cpu, weights_only=False)) == list(saved)
        fabric.barrier()


@on_ranks(["cuda", "npu"])
def test_tensors_follow_the_live_ones_if_the_checkpoint_is_from_a_cpu(fabric, tmp_path):
    alone().save(tmp_path / "a", {"held": Holder([torch.ones(2), torch.ones(2)])})
    fabric.load(tmp_path / "a", state := {"held": Holder([torch.zeros(2, device=fabric.device)])})
    torch.testing.assert_close(state["held"].value, [torch.ones(2, device=fabric.device)] * 2)


@on_ranks(["cuda", "npu"])
def test_a_failed_load_puts_objects_back_on_their_devices(fabric, tmp_path):
    ones = torch.ones(2, device=fabric.device)
    fabric.save(tmp_path / "a", {"good": Holder([ones]), "bad": Holder([ones])})
    state = {"good": Holder([ones * 2]), "bad": Copier([])}
    with pytest.raises(CheckpointError, match=r"state\['bad'\]"):
        fabric.load(tmp_path / "a", state)
    torch.testing.assert_close(state["good"].value, [ones * 2])


OPTIMIZERS = {
    "default": lambda parameters, device: torch.optim.AdamW(parameters),
    "fused": lambda parameters, device: torch.optim.AdamW(parameters, torch.tensor(0.1, device=device), fused=True),
    "nadam": lambda parameters, device: torch.optim.NAdam(parameters),
}


@pytest.mark.parametrize(("name", "load_first"), list(itertools.product(OPTIMIZERS, [False, True])))
@on_ranks(["cuda"])
def test_optimizer_state_returns_to_its_devices(fabric, name, load_first, tmp_path):
    def build(path=None):
        model = nn.Linear(2, 2)
        state = {"model": model, "optimizer": OPTIMIZERS[name](model.parameters(), fabric.device)}
        state["ema"] = Holder([parameter.detach().clone() for parameter in model.parameters()])
        if path and load_first:
            fabric.load(path, state)
        state["model"], state["optimizer"] = fabric.setup(model, state["optimizer"])
        if path and not load_first:
            fabric.load(path, state)
        return state

    def tensors(state):
        saved = state["optimizer"].state_dict()
        return saved["state"], saved["param_groups"][0]["lr"], state["ema"].value

    state = build()
    state["ema"].value = fabric.to_device(state["ema"].value)
    fabric.backward(state["model"](torch.ones(2, device=fabric.device)).sum())
    state["optimizer"].step()
    fabric.save(tmp_path / "a", state)
    assert list(torch.load(tmp_path / "a", weights_only=True)) == [*state, "__fabric__"]
    expected = copy.deepcopy(tensors(state))
    torch.testing.assert_close(tensors(build(tmp_path / "a")), expected)
