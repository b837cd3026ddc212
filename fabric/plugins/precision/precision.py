"""A precision: which dtype parameters have, and which one `forward` computes in."""

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from typing_extensions import override

from fabric import _precision
from fabric._core.config.optional import require
from fabric._core.config.settings import PRECISIONS, PrecisionName, choose
from fabric._core.tensors.shards import is_sharded
from fabric._core.tensors.tree import map_tensors
from fabric.errors import ConfigError, UsageError

_PRECISION_INPUT: TypeAlias = PrecisionName
_DTYPES = {"32": torch.float32, "64": torch.float64, "16": torch.float16, "bf16": torch.bfloat16, "fp8": torch.bfloat16}
_FORWARD_HOOKS = ("convert_input", "convert_output", "forward_context")
_EXACT_ARGUMENTS = ("timestep", "timesteps", "labels", "input_points", "input_boxes")
"""The keyword arguments that transformers and diffusers take in fp32, whatever the model's dtype."""
_UNSUPPORTED_HOOKS = {
    "pre_backward": "Put that code before fabric.backward().",
    "backward": "Put that code around fabric.backward(), which scales the loss itself in fp16.",
    "post_backward": "Put that code after fabric.backward().",
    "optimizer_step": "Use optimizer.register_step_pre_hook() or register_step_post_hook().",
    "unscale_gradients": "fabric unscales gradients itself, once, before they are clipped or stepped.",
    "main_params": "fabric clips the optimizer's own parameters.",
    "state_dict": "Put that state in the dict that you pass to fabric.save().",
    "load_state_dict": "Put that state in the dict that you pass to fabric.load().",
    "teardown": "Put that code at the end of your script.",
}


class Precision:
    """One of the named precisions, for `Fabric(plugins=...)`.

    A subclass may override `convert_module`, `convert_input`, `convert_output`, `forward_context`,
    `tensor_init_context` and `module_init_context`. Its `precision` still decides whether the loss is scaled.

    Args:
        precision: A name that `Fabric(precision=...)` accepts. By default the class's, which here is `"32-true"`.
        cast_inputs: Whether to cast the floating-point inputs of `forward` to the dtype that it computes in. By default
            a true precision does, and a mixed one leaves that to autocast.

    Example:
        ```python
        fabric = Fabric(plugins=Precision("bf16-true", cast_inputs=False))
        ```
    """

    # These are defaults of the class, so that a subclass need not call this constructor.
    precision: str = "32-true"
    cast_inputs: bool | None = None
    device_type: str | None = None
    """The type of device that `forward` runs on. The Fabric sets it."""
    sets_default_dtype: bool = True
    """False where several ranks are threads of one process, which would see each other's default dtype."""
    shrinks_model: bool = False
    """True if a model may fit on the device only once it is converted, and so must be built on the CPU."""

    def __init__(self, precision: PrecisionName | None = None, *, cast_inputs: bool | None = None) -> None:
        self.precision = choose("precision", self.precision if precision is None else precision, PRECISIONS)
        self.cast_inputs = cast_inputs
        if self.precision == "fp8-mixed":
            require("torchao", "precision='fp8-mixed'")

    @override
    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Precision) or type(other) is not type(self):
            return NotImplemented
        return (self.precision, self.cast_inputs) == (other.precision, other.cast_inputs)

    @override
    def __hash__(self) -> int:
        return hash((self.precision, self.cast_inputs))

    @override
    def __repr__(self) -> str:
        option = "" if self.cast_inputs is None else f", cast_inputs={self.cast_inputs}"
        return f"{type(self).__name__}(precision={self.precision!r}{option})"

    @property
    def dtype(self) -> torch.dtype:
        """The dtype that `forward` computes in. Under `fp8-mixed`, that is outside the products of linear layers."""
        return _DTYPES[self.precision.split("-")[0]]

    @cached_property
    def _desired_input_dtype(self) -> torch.dtype:
        """Lightning's name for `dtype`. A subclass may assign its own."""
        return self.dtype

    @property
    def mixed(self) -> bool:
        """Whether trainable weights are fp32, while `forward` runs under autocast."""
        return self.precision.endswith("mixed")

    @property
    def scales_loss(self) -> bool:
        """Whether gradients would underflow without a loss scale."""
        return self.dtype == torch.float16

    @property
    def wraps_forward(self) -> bool:
        """Whether there is anything to do around `forward`. Plain `32-true` leaves it alone."""
        overridden = any(getattr(type(self), hook) is not getattr(Precision, hook) for hook in _FORWARD_HOOKS)
        return overridden or self._casts

    @property
    def _casts(self) -> bool:
        return self.precision != "32-true"

    def check_hooks(self) -> None:
        """Raise if a subclass has one of Lightning's hooks that fabric would never call."""
        for hook, fix in _UNSUPPORTED_HOOKS.items():
            if hasattr(self, hook):
                raise ConfigError(f"{type(self).__name__}.{hook} would never be called. Remove it. {fix}")

    def convert_module(self, module: nn.Module) -> nn.Module:
        """Called at set-up, before the model is sharded. Gives its parameters and buffers their dtypes.

        A mixed precision makes trainable 16-bit weights fp32. A true one is `module.to(dtype)`, except that a model of
        transformers or diffusers gets the dtypes of its `from_pretrained(dtype=...)`. Quantized weights keep theirs.
        """
        if self.precision == "fp8-mixed":
            _precision.float8.convert_linear_layers(module, self.device_type or "cpu")
        if self.mixed:
            _precision.weight_dtypes.convert_trainable(module)
        elif self._casts:
            _precision.weight_dtypes.convert_all(module, self.dtype, self._library_dtypes(module))
        return module

    def _library_dtypes(self, module: nn.Module) -> dict[Tensor, torch.dtype]:
        models = _precision.weight_dtypes.library_models(module)
        if not models:
            return {}
        return _precision.library_dtypes.other_dtypes(models, self.dtype, self.tensor_init_context)

    def widen_before_load(self, module: nn.Module, rounded: Collection[Tensor]) -> None:
        """Of the 16-bit tensors that are about to get fp32 values, convert now those that set-up would make fp32."""
        if not rounded or not self._casts or any(map(is_sharded, rounded)):
            return
        if self.mixed:
            _precision.weight_dtypes.widen_for_load(module, rounded)
        else:
            dtypes = self._library_dtypes(module)
            _precision.weight_dtypes.convert_tensors(
                module, {tensor: dtypes[tensor] for tensor in rounded if tensor in dtypes}
            )

    def check_stepped(self, parameters: Iterable[Tensor]) -> None:
        """Raise if a step in mixed precision would update a 16-bit weight, as one that was frozen at set-up is."""
        if type(self).convert_module is not Precision.convert_module:  # a subclass chooses the dtypes itself
            return
        for parameter in parameters:
            if (
                parameter.itemsize == 2
                and parameter.grad is not None
                and _precision.weight_dtypes.is_trained_in_16_bits(parameter)
            ):
                raise UsageError(
                    f"The optimizer trains a {parameter.dtype} parameter of shape {list(parameter.shape)}, which would "
                    f"round most updates away. precision={self.precision!r} makes fp32 only what is trainable at "
                    "set-up. Call .float() before fabric.setup() on the layers that you unfreeze later."
                )

    @property
    def _casts_inputs(self) -> bool:
        return self._casts and (not self.mixed if self.cast_inputs is None else self.cast_inputs)

    def convert_input(self, data: Any) -> Any:
        """Called with `(args, kwargs)` of `forward`. A true precision casts floating-point tensors to its dtype."""
        if not self._casts_inputs:
            return data
        return _precision.casting.cast_tensors(lambda tensor: _cast_float(tensor, self.dtype), data)

    def input_converter(self, module: nn.Module) -> Callable[[Any], Any]:
        """`convert_input`, or what takes its place for a module that has a model of transformers or diffusers in it."""
        is_default = self.cast_inputs is None and type(self).convert_input is Precision.convert_input
        casts_to_16_bits = self._casts_inputs and self.dtype.itemsize == 2
        if is_default and casts_to_16_bits and _precision.weight_dtypes.library_models(module):
            return self._convert_library_input
        return self.convert_input

    def _convert_library_input(self, data: Any) -> Any:
        """These libraries take features in the model's dtype, but time steps, labels and coordinates in fp32.

        Features have at least two dimensions. Time steps and labels mostly have one value for each sample.
        """
        args, kwargs = data
        others = {name: value for name, value in kwargs.items() if name not in _EXACT_ARGUMENTS}
        args, others = _precision.casting.cast_tensors(
            lambda t: _cast_float(t, self.dtype) if t.dim() > 1 else t, (args, others)
        )
        return args, {**kwargs, **others}

    def convert_output(self, data: Any) -> Any:
        """Called with the output of `forward`. Widens floating-point tensors to torch's default dtype."""
        if not self._casts:
            return data
        return map_tensors(_widened, data)

    def convert_method_output(self, data: Any) -> Any:
        """`convert_output` for an unmarked method, which casts only tensors of this precision's own dtype."""
        if not self._casts:
            return data
        return map_tensors(lambda tensor: _widened(tensor) if tensor.dtype == self.dtype else tensor, data)

    def forward_context(self) -> AbstractContextManager[Any]:
        """The context that `forward` runs in, and that `fabric.autocast()` returns.

        A true precision changes nothing here: torch's default dtype is the whole process's, and other threads use it.
        """
        if self.mixed:
            return torch.autocast(self.device_type or "cpu", self.dtype)
        if not self._casts or torch.compiler.is_compiling():
            return nullcontext()
        return _precision.casting.explaining_dtype_errors(
            f"Under precision={self.precision!r} the weights are {self.dtype}, but the tensors that forward makes have "
            "torch's default dtype. Give them that of the weights, as in torch.zeros(..., dtype=x.dtype). If "
            "you cannot change that code, call the model in `with fabric.init_tensor():`, which sets the default."
        )

    def tensor_init_context(self) -> AbstractContextManager[Any]:
        """The context of `fabric.init_tensor()`, in which new tensors get the dtype of a true precision."""
        if self._casts and not self.mixed and self.sets_default_dtype:
            return _default_dtype(self.dtype)
        return nullcontext()

    def module_init_context(self) -> AbstractContextManager[Any]:
        """The context of `fabric.init_module()`."""
        return self.tensor_init_context()


def _cast_float(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """A parameter is left alone: a method that returns one must return the one that is trained."""
    if tensor.is_floating_point() and not isinstance(tensor, nn.Parameter):
        return tensor.to(dtype)
    return tensor


def _widened(tensor: Tensor) -> Tensor:
    dtype = torch.get_default_dtype()
    return _cast_float(tensor, dtype) if tensor.dtype.itemsize < dtype.itemsize else tensor


@contextmanager
def _default_dtype(dtype: torch.dtype) -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)
