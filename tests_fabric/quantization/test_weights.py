"""Models that torchao or bitsandbytes has quantized, against the same models in plain PyTorch."""

import re
import warnings
from functools import partial

import pytest
import torch
from torch import nn

from fabric import Fabric
from fabric.errors import CheckpointError, ConfigError
from fabric.strategies import FSDPStrategy, ModelParallelStrategy
from tests_fabric.helpers.cases import cases
from tests_fabric.helpers.constructors import as_if_built_empty
from tests_fabric.helpers.harness import JOBS, Job, assert_close, assert_same, jobs, on_gpus, on_ranks
from tests_fabric.quantization.models import (
    BITSANDBYTES,
    FORMATS,
    TORCHAO,
    WIDTH,
    ao,
    bnb,
    float_model,
    held_bytes,
    output,
    quantize,
    quantized_model,
    train,
    trained,
)

CPU_ONLY = pytest.mark.cpu_only("bitsandbytes has kernels of its own for GPUs")


def formats():
    return TORCHAO if on_gpus() else FORMATS


def set_up(fabric, form, seed=0, optimizer=torch.optim.AdamW, **options):
    model = quantized_model(form, seed, **options)
    model, optimizer = fabric.setup(model, optimizer(model.parameters(), lr=0.05))
    return {"model": model, "optimizer": optimizer}


@on_ranks(["single", "ddp3", "zero2", "fsdp3"])
def test_training_matches_one_process(fabric):
    for form in formats():
        plain = quantized_model(form).to("cpu")
        train(None, plain, torch.optim.SGD(plain.parameters(), lr=0.05), range(2))
        state = set_up(fabric, form, seed=fabric.global_rank, optimizer=torch.optim.SGD)  # rank 0's scales must win
        assert_close(output(state["model"]), output(quantized_model(form).to("cpu")))
        output(state["model"].eval())
        train(fabric, state["model"].train(), state["optimizer"], range(2))
        assert_close(trained(state["model"]), trained(plain))
        assert_close(output(state["model"]), output(plain))


@pytest.mark.slow
@on_ranks(["single", "ddp3", "fsdp3", "fsdp2-full"])
def test_resume_is_exact(fabric, tmp_path):
    warnings.filterwarnings("error", ".*(weights_only|diverged)")
    for number, form in enumerate(formats()):
        first, second = set_up(fabric, form), set_up(fabric, form, seed=1)
        train(fabric, *first.values(), [0])
        train(fabric, *second.values(), [5])  # a forward changes where bitsandbytes keeps its scales
        if saving := fabric.checkpoint(tmp_path / form, first, step=1, blocking=number % 2 == 0):
            saving.result()
        assert fabric.resume(tmp_path / form, second) == 1
        for state in (first, second):
            train(fabric, *state.values(), [1])
        assert_same(trained(second["model"]), trained(first["model"]))
        assert_same(output(second["model"]), output(first["model"]))

        third = set_up(fabric, form, seed=2)["model"]
        third.load_state_dict(first["model"].state_dict())
        assert_same(output(third), output(first["model"]))


def _load_and_save(fabric, source, target):
    for form in formats():
        model = fabric.setup(quantized_model(form, seed=0 if source is None else 1))
        if source is not None:
            fabric.load(source / form, {"model": model})
        assert_close(output(model), output(quantized_model(form).to("cpu")))
        fabric.save(target / form, {"model": model})


@pytest.mark.slow
def test_a_checkpoint_loads_under_another_strategy(tmp_path):
    source = None
    for number, name in enumerate(["single", "fsdp3", "fsdp2", "single"]):
        JOBS[name].run(_load_and_save, source, tmp_path / str(number))
        source = tmp_path / str(number)


@on_ranks(["fsdp3"])
def test_fsdp_shards_values_and_scales(fabric):
    for form in formats():
        full = quantized_model(form).to("cpu")[0].base.state_dict()
        model = fabric.setup(quantized_model(form))
        output(model)
        large = sum(map(held_bytes, full.values()))
        assert sum(map(held_bytes, model[0].base.parameters())) <= 0.35 * large
        assert all(hasattr(parameter, "placements") for parameter in model.parameters())


@on_ranks(["single", "fsdp2"])
def test_float_weights_are_quantized_as_they_load(fabric, tmp_path):
    fabric.save(tmp_path / "floats", {"model": float_model()})
    for form in formats():
        model = fabric.setup(quantized_model(form, seed=1))
        output(model)
        fabric.load(tmp_path / "floats", {"model": model})
        assert_close(output(model), output(quantized_model(form).to("cpu")))


@CPU_ONLY
@pytest.mark.parametrize("form", FORMATS)
def test_loading_before_set_up(form, tmp_path):
    fabric = Fabric(accelerator="cpu")
    saved = fabric.setup(quantized_model(form))
    fabric.save(tmp_path / "model", {"model": saved})
    with torch.device("meta"):
        empty = quantized_model(form)
    for model in (quantized_model(form, seed=1), empty):
        fabric.load(tmp_path / "model", {"model": model})
        assert_same(output(fabric.setup(model)), output(saved))


@pytest.mark.slow
@on_ranks(["single", "fsdp2"])
def test_quantizing_a_model_that_has_no_values_yet(fabric, tmp_path):
    fabric.save(tmp_path / "floats", {"model": float_model()})
    for form in formats():
        expected = output(quantized_model(form).to("cpu"))
        if form in TORCHAO:
            with fabric.init_module(empty_init=True):
                inside, after = quantized_model(form), float_model()
            initial = output(quantize(as_if_built_empty(float_model), form)) if fabric.world_size > 1 else expected
            assert_close(output(fabric.setup(inside)), initial)
            assert_close(output(fabric.setup(quantize(after, form))), initial)
        elif fabric.world_size > 1:
            with pytest.raises(ConfigError, match="Pass empty_init=False"), fabric.init_module(empty_init=True):
                quantized_model(form)
        with torch.device("meta"):
            on_meta = quantized_model(form)
        on_meta = fabric.setup(on_meta)
        fabric.load(tmp_path / "floats", {"model": on_meta})
        assert_close(output(on_meta), expected)


@pytest.mark.slow
@on_ranks(["fsdp2"])
def test_load_state_dict_reaches_the_shards_of_a_gathered_layer(fabric):
    for form in formats():
        model, plain = fabric.setup(quantized_model(form, seed=1)[0]), quantized_model(form).to("cpu")[0]
        model(torch.ones(1, WIDTH, device=fabric.device))  # with no backward pass, the root stays gathered
        model.load_state_dict(plain.state_dict())
        assert_close(output(model), output(plain))


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["bf16-true", "bf16-mixed"])
@on_ranks(["single", "fsdp2"])
def test_a_precision_leaves_weights_and_scales_alone(fabric, precision, tmp_path):
    for form in formats():
        state = set_up(fabric, form)
        train(fabric, *state.values(), [0])
        assert state["model"][0].base.bias.dtype == state["model"][0].up.weight.dtype
        fabric.save(tmp_path / form, state)
        saved = _base_weight(fabric.load(tmp_path / form)["model"])
        assert_same(saved, _base_weight(quantized_model(form).to("cpu").state_dict()))


def _base_weight(state_dict):
    entries = {key: value for key, value in state_dict.items() if re.match(r"0\.base\.(?!bias)", key)}
    if hasattr(weight := entries.get("0.base.weight"), "__tensor_flatten__"):
        return {f"0.base.weight.{name}": getattr(weight, name) for name in weight.__tensor_flatten__()[0]}
    return entries


def _with_param_dtype(fabric):
    for form, options in [("torchao-int8", {}), ("bnb-nf4", {"quant_storage": torch.float32})]:
        model = fabric.setup(quantized_model(form, **options))
        plain = quantized_model(form, **options).to("cpu")
        for parameter in trained_parameters(plain):
            parameter.data = parameter.data.bfloat16()
        x = torch.ones(2, WIDTH, dtype=torch.bfloat16)
        with torch.no_grad():
            assert_same(model(x), plain(x))


def trained_parameters(model):
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


@CPU_ONLY
def test_param_dtype_leaves_them_alone_too():
    Job(partial(FSDPStrategy, param_dtype=torch.bfloat16), 2).run(_with_param_dtype)


@pytest.mark.slow
@on_ranks(["single", "fsdp2"])
def test_a_filter_keeps_a_weight_with_its_scales(fabric, tmp_path):
    for form in formats():
        first, second = (fabric.setup(quantized_model(form, seed)) for seed in (0, 1))
        own = output(second)
        for step, keep in enumerate([lambda name, _: "absmax" in name, lambda name, _: name.endswith(("t", "bias"))]):
            fabric.checkpoint(tmp_path / form, {"model": first}, step=step, filter={"model": keep})
            fabric.resume(tmp_path / form, {"model": second})
            assert_same(output(second), output(first) if step else own)


@CPU_ONLY
@pytest.mark.parametrize("strict", [True, False])
def test_what_does_not_fit_is_refused_and_changes_nothing(tmp_path, strict):
    fabric = Fabric(accelerator="cpu")

    def refused(state_dict, model, message):
        torch.save(state_dict, tmp_path / "weights.pt")
        model = fabric.setup(model)
        before = output(model)
        with pytest.raises(CheckpointError, match=message):
            fabric.load_raw(tmp_path / "weights.pt", model, strict=strict)
        assert_same(output(model), before)

    def saved(form, **options):
        return quantized_model(form, seed=1, **options).to("cpu").state_dict()

    for form in BITSANDBYTES:
        without_scales = {key: value for key, value in saved(form).items() if not key.endswith(("absmax", "SCB"))}
        refused(without_scales, quantized_model(form), "only with all of its scales")
    refused(saved("bnb-fp4-dq"), quantized_model("bnb-nf4"), "only with all of its scales")
    refused(saved("bnb-nf4-dq"), quantized_model("bnb-nf4"), "'weight.absmax' is torch.uint8")
    refused(saved("bnb-nf4", quant_storage=torch.bfloat16), quantized_model("bnb-nf4"), "quant_storage")
    refused(saved("bnb-int8"), float_model(), "not quantized here")
    refused(saved("torchao-nf4"), quantized_model("torchao-int8"), "saved as a NF4Tensor")
    refused(saved("torchao-int8", granularity=ao.PerGroup(32)), quantized_model("torchao-int8"), "'weight.scale'")


def _tied():
    model = quantized_model("torchao-int8")
    model[1].base.weight = model[0].base.weight
    return model


UNSHARDABLE = {
    "tied weights": (_tied, "tied"),
    "trainable 8-bit layer": (lambda: nn.Sequential(bnb.nn.Linear8bitLt(8, 8)), "trains in 8 bits"),
    "4-bit embedding": (lambda: nn.Sequential(bnb.nn.Embedding4bit(4, 64)), "only linear layers"),
}


def _refused_at_set_up(fabric, build, reason):
    model = build()
    with pytest.raises(ConfigError, match=f"{reason}.*Use strategy='ddp'"):
        fabric.setup(model)


@CPU_ONLY
@cases(UNSHARDABLE)
@jobs(["fsdp2"])
def test_what_fsdp_cannot_shard_is_refused_at_set_up(job, case):
    case.run(job, _refused_at_set_up)


def _set_up_and_return(fabric):
    models = [fabric.setup(quantized_model(form)) for form in FORMATS]
    for model in models:
        output(model)
        for block in model:
            vars(block.base).pop("extra_repr", None)  # which `quantize_` has added, and which cannot be pickled
    return models


@CPU_ONLY
@pytest.mark.slow
def test_a_sharded_model_comes_back_from_launch_unsharded():
    fabric = Fabric(accelerator="cpu", devices=2, strategy=FSDPStrategy(start_method="fork"))
    for form, model in zip(FORMATS, fabric.launch(_set_up_and_return), strict=True):
        plain = quantized_model(form).to("cpu")
        assert type(model[0].base) is type(plain[0].base) and list(model.state_dict()) == list(plain.state_dict())
        assert_same(output(model), output(plain))


def _shard_by_hand(model, mesh):
    from torch.distributed.fsdp import fully_shard

    return fully_shard(model, mesh=mesh["data_parallel"])


def _set_up_is_refused(fabric):
    with pytest.raises(ConfigError, match="'0.base' has been sharded without its scales"):
        fabric.setup(quantize(float_model(), "bnb-nf4"))


@CPU_ONLY
def test_sharding_by_hand_is_refused():
    Job(partial(ModelParallelStrategy, _shard_by_hand, 2, 1), 2).run(_set_up_is_refused)
