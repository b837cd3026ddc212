"""`BitsandbytesPrecision` and `fp8-mixed`, against each library used by hand."""

import copy
from unittest import mock

import pytest
import torch
from torch import nn

from fabric import Fabric
from fabric._core.config import optional
from fabric.errors import ConfigError
from fabric.plugins import BitsandbytesPrecision
from fabric.strategies import DDPStrategy, FSDPStrategy, ZeROStrategy
from tests_fabric.helpers.constructors import as_if_built_empty
from tests_fabric.helpers.harness import assert_close, assert_same, on_ranks
from tests_fabric.quantization.models import WIDTH, batch, bnb, float_model, output, train, trained

pytestmark = pytest.mark.cpu_only("the simulator has neither bitsandbytes' kernels nor float8 ones")


def launch(strategy, ranks, plugin, function, *args):
    Fabric(accelerator="cpu", devices=ranks, strategy=strategy(start_method="fork"), plugins=plugin).launch(
        function, *args
    )


def by_hand(mode):
    model = float_model()
    for block in model:
        if mode == "int8":
            layer = bnb.nn.Linear8bitLt(WIDTH, WIDTH, has_fp16_weights=False, threshold=6.0)
        else:
            layer = bnb.nn.Linear4bit(WIDTH, WIDTH, quant_type=mode[:3], compress_statistics=mode.endswith("dq"))
        layer.load_state_dict(block.base.state_dict())
        block.base = layer
    return model.to("cpu")


@pytest.mark.parametrize("mode", ["nf4", "nf4-dq", "fp4", "fp4-dq", "int8"])
def test_frozen_layers_are_quantized_as_by_hand(mode):
    fabric = Fabric(accelerator="cpu", plugins=BitsandbytesPrecision(mode, torch.float32))
    model, plain = float_model(), by_hand(mode)
    model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), lr=0.1))
    assert type(model[0].base) is type(plain[0].base) and type(model[0].up) is nn.Linear
    train(fabric, model, optimizer, range(2))
    train(None, plain, torch.optim.SGD(plain.parameters(), lr=0.1), range(2))
    assert_same(model.state_dict(), plain.state_dict())
    assert_same(output(copy.deepcopy(model)), output(plain))


def test_which_layers_are_quantized():
    layers = {name: nn.Linear(64, 64) for name in ("body", "head", "head_2", "tied")}
    model = nn.ModuleDict(layers | {"embed": nn.Embedding(64, 64), "attention": nn.MultiheadAttention(64, 2)})
    model.tied.weight = model.embed.weight
    fabric = Fabric(accelerator="cpu", plugins=BitsandbytesPrecision("nf4", ignore_modules={"head", "typo"}))
    with pytest.raises(ConfigError, match="ignore_modules has 'typo'"):
        fabric.setup(model)
    fabric = Fabric(accelerator="cpu", plugins=BitsandbytesPrecision("nf4", ignore_modules={"head"}))
    model = fabric.setup(model)
    assert isinstance(fabric.setup(nn.Sequential(nn.Linear(64, 64)))[0], bnb.nn.Linear4bit)  # it need not have a head
    assert [name for name, layer in model.named_modules() if isinstance(layer, bnb.nn.Linear4bit)] == ["body"]
    assert (model.body.weight.dtype, model.body.weight.quant_state.absmax.dtype) == (torch.uint8, torch.float32)
    assert model.head.weight.dtype == model.body.bias.dtype == torch.bfloat16


def _resume(fabric, folder):
    def set_up(seed):
        model = float_model(seed).requires_grad_(True)
        model, optimizer = fabric.setup(model, torch.optim.AdamW(model.parameters()))
        return {"model": model, "optimizer": optimizer}

    first, second = set_up(0), set_up(1)
    before = trained(first["model"])
    train(fabric, *first.values(), range(2))
    fabric.checkpoint(folder, first, step=2)
    output(second["model"].eval())
    fabric.resume(folder, second)
    assert_same(output(second["model"]), output(first["model"].eval()))
    for state in (first, second):
        train(fabric, state["model"].train(), state["optimizer"], range(2, 4))
    assert_same(trained(second["model"]), trained(first["model"]))
    assert not any(torch.equal(value, before[name]) for name, value in trained(first["model"]).items())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("strategy", "mode"),
    [(FSDPStrategy, "nf4-dq"), (FSDPStrategy, "int8"), (ZeROStrategy, "fp4"), (DDPStrategy, "int8-training")],
)
def test_bitsandbytes_resumes_exactly(strategy, mode, tmp_path):
    ignored = {f"{block}.{name}" for block in "01" for name in ("down", "up")}
    launch(strategy, 3, BitsandbytesPrecision(mode, ignore_modules=ignored), _resume, tmp_path)


def _from_empty(fabric, path, mode):
    def empty(seed):
        with fabric.init_module(empty_init=True):
            return float_model(seed)

    expected = output(by_hand(mode))
    initial = fabric.setup(as_if_built_empty(float_model))
    assert_close(output(fabric.setup(empty(seed=0))), output(initial))
    early = empty(seed=1)
    fabric.load_raw(path, early)
    assert_close(output(fabric.setup(early)), expected)
    with torch.device("meta"):
        on_meta = float_model()
    for model in map(fabric.setup, (empty(seed=1), on_meta)):
        assert output(model).isfinite().all()
        fabric.load_raw(path, model)
        assert model[0].base.weight.to_local().nbytes <= WIDTH * WIDTH // (2 if mode == "int8" else 4)
        assert_close(output(model), expected)


@pytest.mark.parametrize("mode", ["nf4-dq", "int8"])
def test_from_an_empty_model(mode, tmp_path):
    torch.save(float_model().state_dict(), tmp_path / "weights.pt")
    launch(FSDPStrategy, 2, BitsandbytesPrecision(mode, torch.float32), _from_empty, tmp_path / "weights.pt", mode)


def _qlora(fabric, folder, tokens, expected):
    from peft import LoraConfig, get_peft_model
    from transformers import AutoConfig, AutoModelForCausalLM

    with fabric.init_module(empty_init=True):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))
        model = get_peft_model(model, LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM"))
    model = fabric.setup(model)
    fabric.load_raw(folder, model)
    optimizer = fabric.setup_optimizers(torch.optim.AdamW(model.parameters(), lr=1e-2))
    losses = []
    for _ in range(3):
        loss = model(tokens, labels=tokens).loss
        fabric.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    assert_close(losses[0], expected)
    assert losses[2] < losses[0]


@pytest.mark.slow
def test_qlora_starts_from_the_loss_of_transformers_own_quantization(tmp_path):
    transformers, _ = pytest.importorskip("transformers"), pytest.importorskip("peft")
    pytest.importorskip("accelerate")
    sizes = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 80, "num_attention_heads": 2}
    config = transformers.LlamaConfig(num_hidden_layers=2, initializer_range=0.2, **sizes)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    options = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=options, device_map="cpu")
    tokens = torch.randint(64, (2, 8))
    expected = theirs.train()(tokens, labels=tokens).loss.detach()
    # Such a model refuses its own `to(dtype)`.
    assert Fabric(accelerator="cpu", precision="bf16-true").setup(theirs).lm_head.weight.dtype == torch.bfloat16
    plugin = BitsandbytesPrecision("nf4", torch.float32, ignore_modules={"lm_head"})
    launch(FSDPStrategy, 3, plugin, _qlora, tmp_path, tokens, expected)


@on_ranks(["fsdp2"], precision="fp8-mixed")
def test_fp8_from_an_empty_model(fabric):
    with fabric.init_module(empty_init=True):
        model = float_model()
    assert_same(output(fabric.setup(model)), output(fabric.setup(as_if_built_empty(float_model))))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nf3"], "mode='nf3' is not known"),
        (["nf4", torch.float64], "dtype=torch.float64 is not valid"),
        (["nf4", None, "lm_head"], "Give a set of names"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ConfigError, match=message):
        BitsandbytesPrecision(*arguments)


def test_a_missing_library_gives_the_install_line():
    with mock.patch.multiple(optional, installed_version=lambda _: None, is_installed=lambda _: False):
        with pytest.raises(ModuleNotFoundError, match=r"pip install 'torch-fabric\[bitsandbytes\]'"):
            BitsandbytesPrecision("nf4")
        with pytest.raises(ModuleNotFoundError, match=r"pip install 'torch-fabric\[torchao\]'"):
            Fabric(accelerator="cpu", precision="fp8-mixed")


def test_fp8_is_torchaos_layers_under_bf16_autocast(caplog):
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    fabric = Fabric(accelerator="cpu", precision="fp8-mixed")
    model, plain = fabric.setup(float_model().requires_grad_(True)), float_model().requires_grad_(True)
    config = Float8LinearConfig(emulate=True)
    convert_to_float8_training(plain, module_filter_fn=lambda _, name: name.endswith("base"), config=config)
    assert [type(layer) for layer in model[0].children()] == [type(layer) for layer in plain[0].children()]
    x = batch(0)[0]
    fabric.backward(model(x).sum())
    with torch.autocast("cpu", torch.bfloat16):
        expected = plain(x).float()
    expected.sum().backward()
    assert_same([p.grad for p in model.parameters()], [p.grad for p in plain.parameters()])
    assert not torch.equal(output(model), output(Fabric(accelerator="cpu", precision="bf16").setup(float_model())))
    fabric.setup(nn.Linear(10, 16))
    assert "multiples of 16" in caplog.text


@pytest.mark.slow
@on_ranks(["ddp3", "fsdp3"], precision="fp8-mixed")
def test_fp8_resumes_exactly(fabric, tmp_path):
    _resume(fabric, tmp_path)
