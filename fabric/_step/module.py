"""The set-up module: the user's own, seen through a forward that casts and synchronises.

It keeps no parameters, buffers, hooks or flags of its own. All of that is looked up on the original.
"""

import copy
import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from typing_extensions import override

from fabric import _precision
from fabric._core.tensors import torch_private
from fabric._core.tensors.torch_private import uncompiled
from fabric._parallel.grad_sync import GradSync
from fabric._step.gradients.registry import ModuleRecord
from fabric.errors import ConfigError, UsageError
from fabric.plugins.precision.precision import Precision

_LIGHTNINGS_ATTRIBUTES = ("_forward_module", "_original_module")


def original(module: nn.Module) -> nn.Module:
    """The user's module under any set-up and compilation."""
    module = uncompiled(module)
    return module.module if isinstance(module, FabricModule) else module


def record_of(module: Any, call: str) -> ModuleRecord:
    """The record of a set-up module, for a call that needs one."""
    module = uncompiled(module)
    if not isinstance(module, FabricModule):
        raise UsageError(f"{call} needs the model that fabric.setup() returned, but got a {type(module).__name__}.")
    return module._fabric_record


@contextmanager
def no_sync(record: ModuleRecord) -> Iterator[None]:
    """See `Fabric.no_backward_sync`. It also covers the set-up models that this one contains."""
    with ExitStack() as stack:
        for part in (record, *record.parts):
            stack.enter_context(part.grad_sync.no_sync())
        yield


class FabricModule(nn.Module):
    """What `Fabric.setup` returns for a module. Attributes, methods and keys are those of the original."""

    module: Any
    _fabric_record: ModuleRecord
    _fabric_grad_sync: GradSync

    def __init__(
        self, record: ModuleRecord, entry: nn.Module, precision: Precision, device: torch.device, is_copy: bool = False
    ) -> None:
        """`entry` is the module or a compiled form of it. nn.Module's own constructor must not run."""
        vars(self).update(
            _fabric_entry=entry,
            _fabric_precision=precision,
            _fabric_wraps_forward=precision.wraps_forward,
            _fabric_convert_input=precision.input_converter(record.grad_sync.module),
            _fabric_device=device,
            _fabric_marked={"training_step"},
            _fabric_is_copy=is_copy,
            _fabric_converts_output=True,
        )
        self._fabric_follow(record)
        if not precision.mixed and precision.dtype.itemsize == 2:  # what a part returns goes into 16-bit layers
            for part in _set_up_parts(self.module):
                vars(part)["_fabric_converts_output"] = False

    def _fabric_follow(self, record: ModuleRecord) -> None:
        """Take the record of the module's latest set-up."""
        vars(self).update(
            module=record.grad_sync.module,
            _fabric_record=record,
            _fabric_grad_sync=record.grad_sync,
            _fabric_forward=record.wrap_forward(self._fabric_entry, "forward"),
        )

    @override
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Call the module in the chosen precision."""
        if self._fabric_wraps_forward or self._fabric_grad_sync.needs_init:
            return self._fabric_run_forward(self._fabric_forward, args, kwargs)
        return self._fabric_forward(*args, **kwargs)

    __call__ = forward  # the original runs its hooks itself

    @override
    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        """The original's, which also ends the sums of `backward(weight=...)`."""
        for record in (self._fabric_record, *self._fabric_record.parts):
            record.before_zero_grad(record.states)
        self.module.zero_grad(*args, **kwargs)

    def mark_forward_method(self, method: Callable[..., Any] | str) -> None:
        """Say that a method trains, so that gradients through it are synchronised as those of `forward` are.

        Example:
            ```python
            model.mark_forward_method("compute_loss")
            fabric.backward(model.compute_loss(batch))
            ```
        """
        name = method if isinstance(method, str) else method.__name__
        if name == "forward" or not inspect.ismethod(getattr(self.module, name, None)):
            raise ConfigError(
                f"{name!r} cannot be marked. Name a method of {type(self.module).__name__} other than forward."
            )
        self._fabric_marked.add(name)

    def _fabric_run_forward(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Run `forward` or a marked method."""
        grad_sync = self._fabric_grad_sync
        if grad_sync.needs_init:
            torch.compiler.disable(_check_initialized)(self.module)
            grad_sync.needs_init = False
        output = self._fabric_run_with_cast_inputs(function, args, kwargs)
        return self._fabric_precision.convert_output(output) if self._fabric_converts_output else output

    def _fabric_run_with_cast_inputs(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        precision = self._fabric_precision
        cast_args, cast_kwargs = self._fabric_convert_input((args, kwargs))
        if not torch.compiler.is_compiling() and cast_args is args and cast_kwargs is kwargs:
            with precision.forward_context():
                return function(*args, **kwargs)
        write_back = _precision.casting.WriteBack((args, kwargs), (cast_args, cast_kwargs))
        with precision.forward_context():
            output = function(*cast_args, **cast_kwargs)
        output = write_back.with_originals(output, precision.convert_method_output)
        write_back.apply()
        return output

    @override
    def __getattr__(self, name: str) -> Any:
        module = self.__dict__["module"]
        if name == "device" and not hasattr(module, name):
            return self._fabric_device
        if name == "dtype" and not hasattr(module, name):
            return next((p.dtype for p in module.parameters() if p.is_floating_point()), torch.get_default_dtype())
        if name in _LIGHTNINGS_ATTRIBUTES and not hasattr(module, name):
            from fabric._step.ddp_stand_in import forward_module

            return module if name == "_original_module" else forward_module(self)
        value = getattr(module, name)
        if name == "save_pretrained":  # the tensors that it is given are weights to write, not inputs of a forward
            return value
        if inspect.ismethod(value) and value.__self__ is module and _is_users_method(module, name):
            from fabric._step.module_methods import wrap_method

            return wrap_method(self, name, value)
        return value

    @override
    def __setattr__(self, name: str, value: Any) -> None:
        if name in _LIGHTNINGS_ATTRIBUTES and not hasattr(self.module, name):
            raise UsageError(f"model.{name} cannot be replaced. Compile or wrap the model before fabric.setup().")
        setattr(self.module, name, value)

    @override
    def __delattr__(self, name: str) -> None:
        delattr(self.module, name)

    @override
    def __dir__(self) -> list[str]:
        return [*dir(self.module), "module", "mark_forward_method"]

    @override
    def __repr__(self) -> str:
        return repr(self.module)

    def __bool__(self) -> bool:
        return bool(self.module)

    def __len__(self) -> int:
        return len(self.module)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.module)

    def __getitem__(self, key: Any) -> Any:
        return self.module[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        self.module[key] = value

    def __delitem__(self, key: Any) -> None:
        del self.module[key]

    def __deepcopy__(self, memo: dict[int, Any]) -> "FabricModule":
        """An independent model in the same precision, which takes no part in the job's gradients."""
        if torch_private.has_fsdp_units(self.module):
            raise UsageError(
                "A model under FSDP cannot be copied, since each rank holds only shards. For an EMA, make the copy "
                "before set-up, and pass it to fabric.setup_module() too: its shards then line up with the model's. "
                "Freeze it only after that, so that it gets the model's dtypes."
            )
        module = copy.deepcopy(self.module, memo)
        record = ModuleRecord(GradSync(module))
        record.with_own_numbers = self._fabric_record.with_own_numbers
        wrapper = FabricModule(record, module, self._fabric_precision, self._fabric_device, is_copy=True)
        wrapper._fabric_marked.update(self._fabric_marked)
        return wrapper

    @override
    def __reduce_ex__(self, protocol: Any) -> Any:
        return copy.copy, (self.module,)  # a pickle holds the original, and opens without fabric


def _set_up_parts(module: nn.Module) -> list[FabricModule]:
    """The set-up modules among a module's descendants."""
    children = [uncompiled(child) for owner in module.modules() for child in owner.children()]
    return [child for child in children if isinstance(child, FabricModule)]


def _check_initialized(module: nn.Module) -> None:
    from fabric._setup.materialize import check_initialized

    check_initialized(module)


def _is_users_method(module: object, name: str) -> bool:
    defined_in = getattr(getattr(type(module), name, None), "__module__", None) or ""
    return not defined_in.startswith(("torch.nn.modules", "torch.distributed"))


def _delegate(name: str) -> Callable[..., Any]:
    @functools.wraps(getattr(nn.Module, name))
    def method(self: FabricModule, *args: Any, **kwargs: Any) -> Any:
        result = getattr(self.module, name)(*args, **kwargs)
        return self if result is self.module else result

    return method


# nn.Module's own methods are found on the class before __getattr__ is asked, and the user may have overridden them.
for _name, _value in vars(nn.Module).items():
    _is_called_from_outside = not _name.startswith("_") or _name in torch_private.MODULE_METHODS_THAT_PARENTS_CALL
    if inspect.isfunction(_value) and _is_called_from_outside and _name not in ("forward", "zero_grad"):
        setattr(FabricModule, _name, _delegate(_name))
