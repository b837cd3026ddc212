"""The precision that quantizes a model's linear layers with bitsandbytes."""

from collections import Counter
from collections.abc import Collection
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn
from typing_extensions import override

from fabric._core.config.optional import installed_version, require
from fabric._core.config.settings import PrecisionName, choose
from fabric._core.tensors.quantized import is_bitsandbytes, is_wrapper
from fabric._core.tensors.torch_private import child_slots, parameter_slots
from fabric._precision.layer_classes import change_class
from fabric._quantization.empty_weights import keep_source
from fabric.errors import ConfigError
from fabric.plugins.precision.precision import Precision

_BITSANDBYTES_AVAILABLE = installed_version("bitsandbytes") is not None
_MODES = ("nf4", "nf4-dq", "fp4", "fp4-dq", "int8", "int8-training")
_TRUE_PRECISIONS: dict[torch.dtype, PrecisionName] = {
    torch.float32: "32-true",
    torch.bfloat16: "bf16-true",
    torch.float16: "16-true",
}


class BitsandbytesPrecision(Precision):
    """Quantizes a model's `nn.Linear` layers at set-up, and runs the rest in the true precision of `dtype`.

    If some linear layers are frozen, as beside LoRA adapters, only those are quantized. Otherwise all are, and their
    weights become frozen. These are left as they are: a subclass of `nn.Linear`, a layer whose weight is tied to
    another, the layers of peft's adapters, and those that transformers does not quantize either, such as T5's `wo`.
    Floating-point weights that are loaded after set-up are quantized as they are read.

    Args:
        mode: `"nf4"` or `"fp4"` for 4 bits; `"nf4-dq"` or `"fp4-dq"`, which quantize the scales too; `"int8"`; or
            `"int8-training"`, which keeps and trains floating-point weights, and quantizes them in each forward.
        dtype: The dtype to compute in. By default bfloat16 for 4 bits, and float16 for 8.
        ignore_modules: Leave alone the layers whose names begin with one of these. In a peft model, the names of its
            base model count too.

    Example:
        ```python
        fabric = Fabric(plugins=BitsandbytesPrecision("nf4-dq", torch.bfloat16, ignore_modules={"lm_head"}))
        ```
    """

    shrinks_model = True

    def __init__(
        self, mode: str, dtype: torch.dtype | None = None, ignore_modules: Collection[str] | None = None
    ) -> None:
        self.mode = choose("mode", mode, _MODES)
        if dtype is None:
            dtype = torch.float16 if self.mode.startswith("int8") else torch.bfloat16
        if dtype not in _TRUE_PRECISIONS:
            raise ConfigError(f"dtype={dtype!r} is not valid. Give one of {', '.join(map(str, _TRUE_PRECISIONS))}.")
        if isinstance(ignore_modules, str) or not all(isinstance(name, str) for name in ignore_modules or ()):
            raise ConfigError(f"ignore_modules={ignore_modules!r} is not valid. Give a set of names: {{'lm_head'}}.")
        require("bitsandbytes", "BitsandbytesPrecision")
        super().__init__(_TRUE_PRECISIONS[dtype])
        self.ignore_modules = set(ignore_modules or ())
        self._matched: set[str] = set()
        """Those of `ignore_modules` that a model has had. Another model of the same job may lack them."""
        self._before_first_forward: list[nn.Module] = []

    @override
    def __eq__(self, other: object) -> bool:
        if not isinstance(other, BitsandbytesPrecision) or type(other) is not type(self):
            return NotImplemented
        return (self.mode, self.dtype, self.ignore_modules) == (other.mode, other.dtype, other.ignore_modules)

    @override
    def __hash__(self) -> int:
        return hash((self.mode, self.dtype))

    @override
    def __repr__(self) -> str:
        ignored = f", ignore_modules={sorted(self.ignore_modules)}" if self.ignore_modules else ""
        return f"{type(self).__name__}({self.mode!r}, {self.dtype}{ignored})"

    @override
    def convert_module(self, module: nn.Module) -> nn.Module:
        """Gives the model its dtype, and its linear layers bitsandbytes' classes. Set-up then packs their weights."""
        module = super().convert_module(module)
        for layer in self._layers_to_quantize(module):
            self._convert_linear(layer)
        if not any(is_bitsandbytes(layer, "Linear4bit", "Linear8bitLt") for layer in module.modules()):
            raise ConfigError(
                f"{self!r} can quantize no layer of {type(module).__name__}. It takes only a plain nn.Linear that is "
                "not tied or ignored. For others, such as GPT-2's Conv1D, use transformers' quantization_config."
            )
        self._before_first_forward.append(module)
        return module

    @override
    def forward_context(self) -> AbstractContextManager[Any]:
        """The first one also adapts bitsandbytes' `StableEmbedding`, which litgpt puts into a model after set-up."""
        while not torch.compiler.is_compiling() and self._before_first_forward:
            for layer in self._before_first_forward.pop().modules():
                if is_bitsandbytes(layer, "StableEmbedding"):
                    layer.get_submodule("norm").register_forward_pre_hook(_cast_to_weight_dtype)
        return super().forward_context()

    def _layers_to_quantize(self, module: Any) -> list[nn.Linear]:
        linear = [layer for layer in module.modules() if isinstance(layer, nn.Linear)]
        if not linear:
            raise ConfigError(f"{self!r} has nothing to quantize: {type(module).__name__} has no nn.Linear.")
        owners = Counter(parameter for layer in module.modules() for parameter in layer.parameters(recurse=False))
        of_adapters = _layers_of_adapters(module)
        ignored = self._ignored(module) | of_adapters | _kept_by_transformers(module)
        frozen = [layer for layer in linear if not layer.weight.requires_grad]
        return [
            layer
            for layer in (frozen if frozen or of_adapters else linear)
            if type(layer) is nn.Linear
            and not is_wrapper(layer.weight)
            and owners[layer.weight] == 1
            and layer not in ignored
        ]

    def _ignored(self, module: Any) -> set[nn.Module]:
        named = list(module.named_modules(remove_duplicate=False))
        if hasattr(module, "get_base_model"):
            named += module.get_base_model().named_modules(remove_duplicate=False)
        ignored: set[nn.Module] = set()
        for prefix in sorted(self.ignore_modules):
            matches = {layer for name, layer in named if name.startswith(prefix)}
            if not matches and prefix not in self._matched:
                raise ConfigError(
                    f"ignore_modules has {prefix!r}, but no name in {type(module).__name__} begins with that. Correct "
                    "or remove it. If it is meant for another model, set that one up first."
                )
            self._matched.add(prefix)
            ignored |= matches
        return ignored

    def _convert_linear(self, layer: nn.Linear) -> None:
        from bitsandbytes.nn import Int8Params, Linear4bit, Linear8bitLt, Params4bit

        sizes, values = (layer.in_features, layer.out_features), layer.weight.data.to(self.dtype)
        trains = self.mode == "int8-training"
        if type(layer.weight) is not nn.Parameter:  # it was built empty, and its values are computed on demand
            if trains:
                raise ConfigError("mode='int8-training' cannot be sharded, or built empty. Use strategy='ddp'.")
            keep_source(layer, layer.weight)
            values = torch.empty(values.shape, dtype=self.dtype, device="meta")
        if self.mode.startswith("int8"):
            change_class(layer, Linear8bitLt(*sizes, has_fp16_weights=trains, threshold=6.0, device="meta"))
            weight = Int8Params(values, requires_grad=trains and layer.weight.requires_grad, has_fp16_weights=trains)
        else:
            options: dict[str, Any] = {"quant_type": self.mode[:3], "compress_statistics": self.mode.endswith("-dq")}
            change_class(layer, Linear4bit(*sizes, compute_dtype=self.dtype, device="meta", **options))
            weight = Params4bit(values, requires_grad=False, module=layer, **options)
        parameter_slots(layer)["weight"] = weight


def _cast_to_weight_dtype(norm: Any, args: tuple[Tensor]) -> Tensor:
    """A `StableEmbedding` gives its norm an input in torch's default dtype, which 16-bit weights cannot take."""
    return args[0].to(norm.weight.dtype)


def _layers_of_adapters(module: nn.Module) -> set[nn.Module]:
    """What peft's wrappers have added. Even a frozen one casts its input to its weight's dtype, so none is packed."""
    found: set[nn.Module] = set()
    for wrapper in module.modules():
        children = child_slots(wrapper)
        for name in children.keys() & {"base_layer", "original_module"}:
            found |= set(wrapper.modules()) - set(wrapper.get_submodule(name).modules())
    return found


def _kept_by_transformers(module: nn.Module) -> set[nn.Module]:
    """The layers that a model of transformers names as unfit for low precision."""
    kept: set[nn.Module] = set()
    for model in module.modules():
        for part in getattr(model, "_keep_in_fp32_modules", None) or ():
            kept |= {layer for name, layer in model.named_modules() if f".{part}." in f".{name}."}
    return kept
