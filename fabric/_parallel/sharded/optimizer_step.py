"""The step of an optimizer whose parameters are DTensors."""

import traceback
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch.distributed.tensor.experimental import implicit_replication
from torch.optim import Optimizer
from typing_extensions import override

from fabric._core.tensors import shards, torch_private
from fabric._parallel.optimizers.step import OptimizerStep, optimizers_in, parameters_of
from fabric._parallel.sharded import local_shards
from fabric._parallel.sharded.full_parameters import STAND_INS
from fabric._parallel.sharded.state_dicts import refuse_pickling_shards
from fabric._parallel.unwrap import is_defined_in
from fabric._quantization import optimizer_state
from fabric.errors import ConfigError, FabricError, UsageError


class DTensorStep(OptimizerStep):
    """Each rank steps its own shards."""

    def __init__(self, optimizer: Optimizer) -> None:
        super().__init__(optimizer)
        self._is_mixing = False
        # transformers and others have an Adafactor of their own, which would fail deep inside DTensor.
        is_adafactor = any(kind.__name__ == "Adafactor" for kind in type(optimizer).__mro__)
        if is_adafactor or isinstance(optimizer, torch.optim.LBFGS):
            raise ConfigError(
                f"{type(optimizer).__name__} keeps statistics of whole parameters, and here a rank holds only a part "
                "of each. Use an element-wise optimizer such as AdamW, or strategy 'ddp' (Adafactor: 'ddp_sharded')."
            )
        if any(parameter in STAND_INS for parameter in parameters_of(optimizer)):
            raise ConfigError(
                "This optimizer has parameters from inside fabric.full_parameters(), which are temporary copies, so it "
                "would not train the model. Build it from model.parameters() after the block."
            )
        self._is_bitsandbytes = any(map(optimizer_state.is_bitsandbytes, optimizers_in(optimizer)))
        self._is_element_wise = local_shards.is_element_wise(type(optimizer))
        self._check_kernels()

    def _check_kernels(self) -> None:
        if self._is_bitsandbytes and any(map(shards.is_sharded, parameters_of(self.optimizer))):
            raise ConfigError(
                f"bitsandbytes' {type(self.optimizer).__name__} cannot step sharded parameters. Use "
                "torchao.optim.AdamW8bit, which can, or strategy 'ddp' or 'ddp_sharded'."
            )

    @contextmanager
    def _mixing_tensors(self) -> Iterator[None]:
        """One fused call may get plain tensors beside sharded ones. torch's context for that cannot be nested."""
        was_mixing, self._is_mixing = self._is_mixing, True
        try:
            with nullcontext() if was_mixing else implicit_replication():
                yield
        except (AssertionError, RuntimeError) as error:
            if _is_from_dtensor(error) and self._mixes_meshes():
                raise UsageError(
                    f"{type(self.optimizer).__name__} has combined values of parameters that are not sharded alike, "
                    "as a norm of all gradients does. Call .full_tensor() on the scalars that it takes from DTensors, "
                    f"use an optimizer for each kind of parameter, or use strategy='ddp'. torch's error was: {error}"
                ) from error
            raise
        finally:
            self._is_mixing = was_mixing

    def _mixes_meshes(self) -> bool:
        return len({getattr(parameter, "device_mesh", None) for parameter in parameters_of(self.optimizer)}) > 1

    @override
    def on_state_dict(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        refuse_pickling_shards(state_dict)
        return state_dict

    @override
    def running_own_code(self) -> AbstractContextManager[Any]:
        return self._mixing_tensors()

    @override
    @contextmanager
    def updating(self) -> Iterator[None]:
        self._check_kernels()  # again, since the model may have been set up after the optimizer
        if optimizer_state.quantizes_state(self.optimizer):
            optimizer_state.create_bfloat16_shards(self.optimizer)
        with self._mixing_tensors():
            yield

    @override
    def with_local_tensors(self) -> AbstractContextManager[Any]:
        if self._is_element_wise and not torch.compiler.is_compiling() and not _has_global_hooks():
            return local_shards.on_local_shards(self.optimizer)
        return nullcontext()


def _has_global_hooks() -> bool:
    """Such a hook runs inside the step, and would take a rank's shards for the whole parameters."""
    return not all(is_defined_in(hook, ("fabric.",)) for hook in torch_private.global_step_hooks())


def _is_from_dtensor(error: Exception) -> bool:
    """Its errors have no class of their own, and some have no text."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    is_raised_there = frame.f_globals["__name__"].startswith("torch.distributed.tensor")
    return not isinstance(error, FabricError) and (is_raised_there or "DTensor" in str(error))
