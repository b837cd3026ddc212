"""Set-up draws no random weights that a load then replaces, and whatever else comes first gets the drawn values."""

import copy
import pickle
from unittest import mock

import pytest
import torch
from torch import nn
from torch.distributed.tensor import DTensor

from fabric._setup.replay import Fill
from fabric.errors import CheckpointError
from tests_fabric.helpers.constructors import values_of
from tests_fabric.helpers.harness import assert_close, assert_same, on_ranks, weights, whole


def _layers():
    return nn.Sequential(nn.Linear(5, 7, bias=False), nn.Linear(7, 4, bias=False))


def _set_up(fabric, seed=0):
    """A model that was built empty, its optimizer, and the values that its constructor has asked for."""
    torch.manual_seed(seed)
    with fabric.init_module(empty_init=True):
        model = _layers()
    initial = values_of(model)
    return *fabric.setup(model, torch.optim.Adam(model.parameters())), initial


@on_ranks(["fsdp2", "fsdp3"])
def test_only_what_is_not_loaded_is_drawn(fabric, tmp_path):
    model, optimizer, _ = _set_up(fabric, seed=1)
    fabric.backward(model(batch := torch.ones(2, 5, device=fabric.device)).sum())
    optimizer.step()
    trained = weights(model)
    fabric.checkpoint(tmp_path / "run", {"model": model, "optimizer": optimizer}, step=1)
    fabric.save_pretrained(tmp_path / "export", model)

    def without_first(key):
        return None if key == "0.weight" else key

    for load, kept in [
        (lambda model, optimizer: fabric.resume(tmp_path / "run", {"model": model, "optimizer": optimizer}), []),
        (lambda model, _: fabric.load_raw(tmp_path / "export", model), []),
        (
            lambda model, _: fabric.load_raw(tmp_path / "export", model, strict=False, rename=without_first),
            ["0.weight"],
        ),
    ]:
        model, optimizer, initial = _set_up(fabric)
        assert DTensor not in map(type, model.parameters())
        with mock.patch.object(Fill, "read_into", autospec=True, side_effect=Fill.read_into) as draw:
            load(model, optimizer)
            model(batch)
        assert [call.args[0].shape for call in draw.call_args_list] == [trained[key].shape for key in kept]
        assert_same(weights(model), trained | {key: initial[key] for key in kept})

    model, _, initial = _set_up(fabric)
    with pytest.raises(CheckpointError, match="missing keys"):
        fabric.load_raw(tmp_path / "export", model, rename=without_first)
    assert_same(weights(model), initial)


@on_ranks(["fsdp3"])
def test_whatever_uses_a_weight_first_gets_its_initial_values(fabric, tmp_path):
    def in_inference_mode(weight):
        with torch.inference_mode():
            return weight.clone()

    uses = [
        lambda weight: weight.data,
        lambda weight: weight.detach().mul_(2) / 2,
        lambda weight: DTensor.from_local(weight.to_local(), weight.device_mesh, weight.placements, **like(weight)),
        copy.deepcopy,
        lambda weight: pickle.loads(pickle.dumps(weight)),
        in_inference_mode,
    ]

    def like(weight):
        return {"shape": weight.shape, "stride": weight.stride()}

    for use in uses:
        model, _, initial = _set_up(fabric)
        weight = model.module[0].weight
        assert type(weight) is not DTensor
        assert_same(whole(used := use(weight)), initial["0.weight"])
        assert type(weight) is type(used) is DTensor

    with fabric.init_module(empty_init=True):
        wrong = _layers()
    wrong[0].weight.data.uniform_(1, 0)
    with pytest.raises(RuntimeError, match="uniform_ expects"):
        fabric.setup(wrong)

    plain, batch = _layers(), torch.ones(2, 5)
    plain.load_state_dict(initial)
    for call in (lambda model: model, lambda model: model.module, lambda model: torch.compile(model, backend="eager")):
        assert_close(call(_set_up(fabric)[0])(batch.to(fabric.device)), plain(batch))
    assert_close(_set_up(fabric)[0].module[0](batch.to(fabric.device)), plain[0](batch))
    assert_same(fabric.broadcast(fabric.full_state_dict(_set_up(fabric)[0])), initial)
    model = _set_up(fabric)[0]
    with fabric.full_parameters(model):
        assert_same(model.module[1].weight.detach(), initial["1.weight"])
    fabric.save(tmp_path / "saved", {"model": _set_up(fabric)[0]})
    assert_same(fabric.load(tmp_path / "saved")["model"], initial)
